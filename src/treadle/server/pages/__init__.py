"""The pages that a browser finds on the server."""
