"""Serves the files of a page, which are open to all."""

from importlib.resources.abc import Traversable

from fastapi.responses import Response

from treadle.server.errors import ApiError

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Even if markup got into an answer, it could run nothing and fetch nothing from elsewhere.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # A browser must not mix the modules of two releases.
    "Cache-Control": "no-cache",
}


def file_in(folder: Traversable, name: str) -> Response:
    media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
    file = next((each for each in folder.iterdir() if each.name == name), None)
    if not (file and media_type):
        raise ApiError(404, "the page has no such file")
    return Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
