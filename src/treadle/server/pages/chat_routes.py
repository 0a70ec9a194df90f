"""The chat page's files, which are open to all, and the route that renders its answers, which needs the key."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import BaseModel, Field

from treadle.server.errors import ApiError

MAX_MARKDOWN_CHARACTERS = 1 << 18

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Even if markup got into an answer, it could run nothing and fetch nothing from elsewhere.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # A browser must not mix the modules of two releases.
    "Cache-Control": "no-cache",
}


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)


def _render(text: str) -> str:
    # A server that nobody chats with need not import Pygments.
    from treadle.server.pages.markdown import to_html

    return to_html(text)


def chat_page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = {file.name: file for file in (resources.files("treadle.server.pages") / "chat").iterdir()}
    # Rendering holds the GIL, so more threads would only take it from the engine more often.
    renderer = ThreadPoolExecutor(1, "treadle-markdown")

    @router.get("/")
    async def page() -> Response:
        return await file("index.html")

    @router.get("/static/chat/{name}")
    async def file(name: str) -> Response:
        media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
        if name not in files or not media_type:
            raise ApiError(404, "the chat page has no such file")
        return Response(files[name].read_bytes(), headers=_HEADERS, media_type=media_type)

    @router.post("/chat/markdown")
    async def markdown(request: MarkdownRequest) -> dict[str, str]:
        return {"html": await asyncio.wrap_future(renderer.submit(_render, request.text))}

    return router
