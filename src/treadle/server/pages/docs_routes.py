"""/docs and its files, which are open to all. What they show comes from /openapi.json, which needs the key."""

from importlib import resources

from fastapi import APIRouter
from fastapi.responses import Response

from treadle.server.pages.files import file_in


def docs_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    own = resources.files("treadle.server.pages") / "docs"

    @router.get("/docs")
    async def page() -> Response:
        return file_in(own, "index.html")

    @router.get("/static/docs/{name}")
    async def own_file(name: str) -> Response:
        return file_in(own, name)

    # These are large, so they are read off the event loop.
    @router.get("/static/swagger/{name}")
    def viewer_file(name: str) -> Response:
        return file_in(resources.files("fastapi_swagger.resources"), name)

    return router
