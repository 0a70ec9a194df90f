"""Small images that a number stands for, and a server on loopback that has them all."""

import base64
import contextlib
import io
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.images.tiny import picture


def image_file(number: int) -> bytes:
    file = io.BytesIO()
    picture(16 + number % 23, 16 + number % 19, seed=number).save(file, ("PNG", "JPEG")[number % 2])
    return file.getvalue()


def data_url(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if not self.path[1:].isdigit():
            self.send_error(404)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(image_file(int(self.path[1:])))

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def serving_images() -> Iterator[str]:
    """Yields its host and port. An image's path is its number."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.1]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
