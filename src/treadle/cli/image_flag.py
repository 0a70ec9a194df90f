"""`--image`, whose paths and URLs the user has typed, so that they may lead anywhere."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.api.llm_engine import LLMEngine
from treadle.errors import InvalidRequestError
from treadle.images.picture import Picture

ImageFlag = Annotated[
    list[str] | None, typer.Option("--image", metavar="PATH", help="An image's file or URL; repeatable.")
]
_URL_STARTS = ("data:", "file:", "http:", "https:")


def check_files_exist(addresses: list[str]) -> None:
    """For before the model is loaded. Nothing is read, since a pipe can be read only once."""
    for address in addresses:
        path = Path(os.path.expanduser(address))  # noqa: PTH111
        if not address.lower().startswith(_URL_STARTS) and (path.is_dir() or not path.exists()):
            raise InvalidRequestError(f"--image {address} is not a file")


def read_images(engine: LLMEngine, addresses: list[str]) -> list[Picture]:
    return [engine.front_end.images.read_typed(address) for address in addresses]


def user_message(text: str, pictures: list[Picture]) -> dict[str, Any]:
    """The images come first, as they did in training."""
    parts = [*({"type": "image", "image": picture} for picture in pictures), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if pictures else text}
