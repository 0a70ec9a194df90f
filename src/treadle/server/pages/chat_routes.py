"""The chat page's files, which are open to all, and the route that renders its answers, which needs the key."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import BaseModel, Field

from treadle.server.pages.files import file_in

MAX_MARKDOWN_CHARACTERS = 1 << 18


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)


def _render(text: str) -> str:
    # A server that nobody chats with need not import Pygments.
    from treadle.server.pages.markdown import to_html

    return to_html(text)


def chat_page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    folder = resources.files("treadle.server.pages") / "chat"
    # Rendering holds the GIL, so more threads would only take it from the engine more often.
    renderer = ThreadPoolExecutor(1, "treadle-markdown")

    @router.get("/")
    async def page() -> Response:
        return file_in(folder, "index.html")

    @router.get("/static/chat/{name}")
    async def file(name: str) -> Response:
        return file_in(folder, name)

    @router.post("/chat/markdown")
    async def markdown(request: MarkdownRequest) -> dict[str, str]:
        return {"html": await asyncio.wrap_future(renderer.submit(_render, request.text))}

    return router
