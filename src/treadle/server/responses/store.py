"""Keeps the latest responses in memory, so that a request can refer to them."""

import re
import sys
import threading
from collections import Counter, OrderedDict
from typing import Any, Literal

import pydantic_core

from treadle.server.errors import ApiError
from treadle.server.fields import Json

# A response's body, its conversation so far, and each item of its output are kept and dropped apart. So a client that
# refers to old items does not also keep all the conversations that led to them.
_Kind = Literal["body", "conversation", "item"]
# About what a key and its place in the dictionary take.
_BYTES_PER_KEY = 300
# Each response of a chain has all the images before it, so they are cut out of the JSON and kept once.
_DATA_URL = re.compile(rb'("data:[^"]{1024,})')


class ResponseStore:
    """It holds JSON up to a number of bytes, and drops what was used least recently. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        # The pieces of each entry's JSON. Every second one is an image.
        self._entries: OrderedDict[tuple[_Kind, str], list[bytes]] = OrderedDict()
        self._images: dict[bytes, bytes] = {}
        self._num_uses: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def save(self, body: Json, input_items: list[Json]) -> None:
        self._put("body", body["id"], body)
        for item in body["output"]:
            self._put("item", item["id"], item)
        self._put("conversation", body["id"], input_items + body["output"])

    def body(self, response_id: str) -> Json:
        body: Json | None = self._get("body", response_id)
        if body is None:
            raise ApiError(404, _not_found("response", response_id))
        return body

    def conversation(self, response_id: str) -> list[Json]:
        """The items that led to a response, and its output."""
        items: list[Json] | None = self._get("conversation", response_id)
        if items is None:
            message = _not_found("previous response", response_id)
            raise ApiError(400, message, "previous_response_id", code="previous_response_not_found")
        return items

    def conversation_bytes(self, response_id: str) -> int:
        with self._lock:
            return sum(map(len, self._entries.get(("conversation", response_id), ())))

    def item(self, item_id: str) -> Json:
        item: Json | None = self._get("item", item_id)
        if item is None:
            raise ApiError(400, _not_found("item", item_id), "input")
        return item

    def delete(self, response_id: str) -> None:
        item_ids = [item["id"] for item in self.body(response_id)["output"]]
        with self._lock:
            self._drop(("body", response_id))
            self._drop(("conversation", response_id))
            for item_id in item_ids:
                self._drop(("item", item_id))

    def _put(self, kind: _Kind, name: str, value: Any) -> None:
        pieces = _DATA_URL.split(pydantic_core.to_json(value))
        if _size_of(pieces) > self._max_bytes:
            return
        with self._lock:
            pieces[1::2] = map(self._share, pieces[1::2])
            self._entries[kind, name] = pieces
            self._num_bytes += _size_of(pieces[::2])
            while self._num_bytes > self._max_bytes:
                self._drop(next(iter(self._entries)))

    def _get(self, kind: _Kind, name: str) -> Any:
        with self._lock:
            pieces = self._entries.get((kind, name))
            if pieces is None:
                return None
            self._entries.move_to_end((kind, name))
        return pydantic_core.from_json(b"".join(pieces), cache_strings="keys")

    def _share(self, image: bytes) -> bytes:
        if image not in self._images:
            self._images[image] = image
            self._num_bytes += _size_of([image])
        self._num_uses[image] += 1
        return self._images[image]

    def _drop(self, key: tuple[_Kind, str]) -> None:
        pieces = self._entries.pop(key, [])
        self._num_bytes -= _size_of(pieces[::2])
        for image in pieces[1::2]:
            self._num_uses[image] -= 1
            if not self._num_uses[image]:
                del self._images[image], self._num_uses[image]
                self._num_bytes -= _size_of([image])


def _size_of(pieces: list[bytes]) -> int:
    return sum(sys.getsizeof(piece) + _BYTES_PER_KEY for piece in pieces)


def _not_found(noun: str, name: str) -> str:
    return (
        f"the {noun} with id {name[:80]!r} was not found. It was not stored, or it has been dropped for newer ones or"
        " by a restart; send the whole conversation as input"
    )
