"""What /openapi.json says beyond the shapes that FastAPI reads off the routes."""
