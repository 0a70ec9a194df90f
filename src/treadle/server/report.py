"""What the server says about each request beside its answer: a header of what was ignored, and a line in the log."""

import logging
import threading
import time
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.errors import InvalidRequestError
from treadle.outputs import RequestOutput

IGNORED_HEADER = "x-treadle-ignored"
MAX_NAMES = 24
MAX_NAME_LENGTH = 64
# After this many different names, new ones are no longer logged.
_MAX_LOGGED_NAMES = 1024
# As in nginx's logs.
CLIENT_LEFT = 499
# Monitors and pages ask for these so often that only their failures are logged.
_ROUTINE_PATHS = ("/health", "/metrics", "/chat/markdown", "/static/")

logger = logging.getLogger("treadle")
request_logger = logging.getLogger("treadle.requests")


def _escaped(name: str) -> str:
    """A client's text as it may stand in a header or a log."""
    # An empty name would leave a space at the end of a header, which HTTP forbids.
    return quote(name[:MAX_NAME_LENGTH], errors="replace")[:MAX_NAME_LENGTH] or '""'


class Report:
    """What is noted about one request while it is served."""

    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        # An ordered set of escaped names.
        self.ignored: dict[str, None] = {}
        self.status = CLIENT_LEFT
        self.num_prompt_tokens: int | None = None
        # Set once nobody waits for the answer any more. It tells the thread that prepares the request.
        self.abandoned = threading.Event()
        self._has_unnamed = False
        self._latest_outputs: dict[str, RequestOutput] = {}
        self._start = time.time()

    def ignore(self, name: str) -> None:
        """Notes a part of the request that has no effect. A strict server refuses the request instead."""
        if self.is_strict:
            raise InvalidRequestError(f"{name[:MAX_NAME_LENGTH]} is not supported", name.partition(".")[0])
        self.note(name)

    def note(self, name: str) -> None:
        """The same, for what even a strict server has been told to go without."""
        if len(self.ignored) < MAX_NAMES:
            self.ignored[_escaped(name)] = None
        elif _escaped(name) not in self.ignored:
            self._has_unnamed = True

    def observe(self, output: RequestOutput) -> None:
        self._latest_outputs[output.request_id] = output

    def header(self) -> str:
        return ", ".join([*self.ignored, "..."] if self._has_unnamed else self.ignored)

    def figures(self) -> str:
        figures = [f"status={self.status}"]
        if self.num_prompt_tokens is not None:
            figures.append(f"prompt_tokens={self.num_prompt_tokens}")
        if outputs := self._latest_outputs.values():
            figures.append(f"cached_tokens={sum(each.num_cached_tokens for each in outputs)}")
            figures.append(f"output_tokens={sum(each.metrics.num_generation_tokens for each in outputs)}")
            figures.append(f"queued={max(each.metrics.time_in_queue or 0 for each in outputs):.2f}s")
        if first_times := [each.metrics.first_token_time for each in outputs if each.metrics.first_token_time]:
            figures.append(f"first_token={min(first_times) - self._start:.2f}s")
        figures.append(f"total={time.time() - self._start:.2f}s")
        return " ".join(figures)


async def report_of(request: Request) -> Report:
    report: Report = request.scope["treadle.report"]
    return report


# A route's parameter of this type gets the report of its request.
RequestReport = Annotated[Report, Depends(report_of)]


class Reporter:
    """ASGI middleware that gives each request a `Report`, and publishes it."""

    def __init__(self, app: ASGIApp, is_strict: bool) -> None:
        self._app = app
        self._is_strict = is_strict
        self._logged_names: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        report = scope["treadle.report"] = Report(self._is_strict)

        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                report.status = message["status"]
                if report.ignored:
                    MutableHeaders(scope=message).append(IGNORED_HEADER, report.header())
                    self._log_new_names(report)
            await send(message)

        try:
            return await self._app(scope, receive, send_with_header)
        except Exception:
            report.status = 500
            raise
        finally:
            if not scope["path"].startswith(_ROUTINE_PATHS) or report.status != 200:
                # A stored response's id is all that is needed to read it, so the route is logged without it.
                path = scope["route"].path if scope.get("path_params") else _escaped(scope["path"])
                request_logger.info("%s %s %s", _escaped(scope["method"]), path, report.figures())

    def _log_new_names(self, report: Report) -> None:
        names = [name for name in report.ignored if name not in self._logged_names]
        if names and len(self._logged_names) < _MAX_LOGGED_NAMES:
            self._logged_names.update(names)
            logger.warning("ignoring in requests: %s", ", ".join(names))
