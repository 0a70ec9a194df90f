"""Knows the shapes in which clients put an image into a message."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_TYPES = ("image", "image_url", "image_pil", "input_image", "output_image", "computer_screenshot")
# The fields that hold an address or an object, and those that hold a file's content.
_ADDRESS_FIELDS = ("image_url", "image_pil", "image", "url", "path")
_CONTENT_FIELDS = ("data", "base64", "blob", "file_data")
# Objects in which some protocols nest those fields.
_NESTS = ("source", "file", "resource")
_MEDIA_TYPE_FIELDS = ("media_type", "mime_type", "mimeType", "mediaType")
# Base64 has no colon.
_URL = re.compile(r"\s*[A-Za-z]{1,8}:")


class ImagePart(NamedTuple):
    # The part's type, as its sender spelt it.
    kind: str
    # A URL, or an object of a Python program's. None if the part holds no image, but at most the id of a file.
    source: Any
    is_low_detail: bool = False


def image_in(part: Any, is_result: bool = False) -> ImagePart | None:
    """A tool's result may list records of its own, so a part there needs both a type and a field for the image."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type")
    fields = dict(part)
    for name in (*_NESTS, "image_url"):
        if isinstance(part.get(name), Mapping):
            fields |= {name: None, **part[name]}
    source = _source_in(fields)

    if kind is None and not is_result:
        # vLLM lets the field stand for the type.
        kind = next((name for name in _TYPES if name in part), None)
    is_image_file = kind in ("file", "input_file", "resource") and _is_of_image(fields, source)
    if not (kind in _TYPES or is_image_file) or (is_result and source is None):
        return None
    return ImagePart(str(kind), source, fields.get("detail") == "low")


def has_image(history: list[Any]) -> bool:
    """It takes the unchecked messages of any protocol, and looks into tools' results too."""
    unseen = [*history]
    while unseen:
        item = unseen.pop()
        if isinstance(item, list):
            unseen += item
        elif isinstance(item, Mapping):
            if image_in(item):
                return True
            unseen += [item.get("content"), item.get("output")]
    return False


def as_url(content: Any) -> Any:
    """Base64 becomes a data URL. The file's own bytes tell its format, so the URL need not."""
    is_base64 = isinstance(content, str) and not _URL.match(content)
    return f"data:application/octet-stream;base64,{content}" if is_base64 else content


def _source_in(fields: Mapping[str, Any]) -> Any:
    for name in (*_ADDRESS_FIELDS, *_CONTENT_FIELDS):
        if fields.get(name) is not None:
            return fields[name] if name in _ADDRESS_FIELDS else as_url(fields[name])
    return None


def _is_of_image(fields: Mapping[str, Any], source: Any) -> bool:
    labels = [source, *map(fields.get, _MEDIA_TYPE_FIELDS)]
    return any(isinstance(label, str) and label.startswith(("image/", "data:image/")) for label in labels)
