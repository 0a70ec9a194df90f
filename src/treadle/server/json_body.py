"""Reads a request's body, and refuses one that is too large or is not JSON."""

import codecs
import re
import string

import pydantic_core
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from treadle.server.errors import ApiError
from treadle.server.held_bodies import Hold
from treadle.server.settings import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES

_HIGH_SURROGATE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|(?<!%b)%b" % (_HIGH_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE, _LOW_SURROGATE)
)
# In either alphabet, and with the escapes that some encoders write, such as \/.
_BASE64 = (string.ascii_letters + string.digits + "+/=-_\\").encode()
# What a data URL has before its base64 is shorter than this.
_URL_START_BYTES = 256


def _without_lone_surrogates(body: bytes) -> bytes:
    """JavaScript that cuts a string within an emoji sends half of it, as an escape. That becomes U+FFFD."""
    if not _SURROGATE.search(body):
        return body
    # With escaped backslashes spelt another way, every backslash that is left begins an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", body.replace(rb"\\", rb"\u005c"))


def _without_escaped_quotes(body: bytes) -> bytes:
    return body.replace(rb"\\", b"").replace(rb"\"", b"")


def _has_more_values(body: bytes, limit: int) -> bool:
    """Counts strings, arrays and objects. Parsing millions of them would stop the server for seconds."""
    unescaped = _without_escaped_quotes(body)
    num_strings = unescaped.count(b'"') // 2
    if num_strings > limit:
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return num_strings + outside_strings.count(b"[") + outside_strings.count(b"{") > limit


def _bytes_of_images(body: bytes) -> int:
    """Of long strings in base64, which cost far less to parse and to render than text does."""
    ends = (text[_URL_START_BYTES:] for text in _without_escaped_quotes(body).split(b'"')[1::2])
    return sum(len(end) for end in ends if not end.translate(None, _BASE64))


async def read_json_body(request: Request, max_values: int, hold: Hold | None) -> bytes:
    """`hold` is given for a conversation, which may have images."""
    limit = MAX_BODY_BYTES_WITH_IMAGES if hold else MAX_BODY_BYTES
    too_large = ApiError(413, f"the body is larger than {limit >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        if len(received) > limit:
            raise too_large
        if hold:
            hold.add(len(chunk))
    if len(received) > MAX_BODY_BYTES:
        return await run_in_threadpool(_checked, received, max_values)
    return _checked(received, max_values)


def _checked(received: bytearray, max_values: int) -> bytes:
    body = bytes(received.removeprefix(codecs.BOM_UTF8))
    if _has_more_values(body, max_values):
        raise ApiError(
            413, f"the body has more strings, arrays and objects than --max-body-values, which is {max_values}"
        )
    if len(body) > MAX_BODY_BYTES and len(body) - _bytes_of_images(body) > MAX_BODY_BYTES:
        raise ApiError(413, f"apart from its images, the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    body = _without_lone_surrogates(body)
    try:
        # Unlike the standard parser, this one bounds nesting and refuses NaN.
        # By default it would also keep clients' short strings in a cache that lasts as long as the process.
        pydantic_core.from_json(body or b"null", allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    return body
