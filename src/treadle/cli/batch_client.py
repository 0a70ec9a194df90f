"""Answers the lines of a batch through the server's own routes, in this process and without a socket."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Iterator

import httpx

from treadle.cli.batch_format import GENERATION_ROUTES, CustomId, Json, body_of, custom_id_of, result_of, route_of
from treadle.cli.file_job import MOST_CHARACTERS_IN_FLIGHT, FileJob, Recorder
from treadle.cli.request_file import Line
from treadle.errors import EngineStateError, InvalidRequestError
from treadle.server.app import create_app
from treadle.server.catalog.catalog import Catalog
from treadle.server.errors import as_api_error
from treadle.server.report import IGNORED_HEADER
from treadle.server.service import Service

logger = logging.getLogger("treadle")

# Lines share the engine evenly, so a whole window of large ones would fill the memory, and none would end for long.
_MOST_LARGE_LINES = 8
# A pooling line with more texts is large.
_MOST_TEXTS_OF_SMALL_LINE = 16


def _is_large(route: str, body: Json) -> bool:
    """The texts may be under any of several names. A list of ids is one text."""
    lists = (value for value in body.values() if isinstance(value, list) and len(value) > _MOST_TEXTS_OF_SMALL_LINE)
    return route not in GENERATION_ROUTES and any(not isinstance(entries[0], int) for entries in lists)


class BatchClient:
    """Keeps a window of a job's lines in flight."""

    def __init__(self, service: Service, job: FileJob) -> None:
        self._service = service
        self._job = job
        # If a route fails, the server has logged that and answered 500, which is the error of one line.
        self._transport = httpx.ASGITransport(create_app(Catalog.of(service)), raise_app_exceptions=False)
        # The line that has each custom_id. One that is answered already keeps it, wherever it is in the file.
        self._owners = {custom_id_of(line.parse()): line.number for line in job.finished_lines()}
        self._has_met_other_model = False
        self._large_lines = asyncio.Semaphore(_MOST_LARGE_LINES)
        self._num_characters = 0
        self._line_ended = asyncio.Condition()

    async def run(self, record: Recorder) -> None:
        lines = self._job.pending_lines()
        await asyncio.gather(*(self._work(lines, record) for _ in range(self._job.window)))

    async def _work(self, lines: Iterator[Line], record: Recorder) -> None:
        """All workers draw on the one iterator, so each line is taken once, in the order of the file."""
        while line := await self._next_with_room(lines):
            result = await self._answer(line)
            self._num_characters -= len(line.text)
            async with self._line_ended:
                self._line_ended.notify_all()
            if self._service.llm.errored:
                raise EngineStateError("the engine failed; the same command continues from here")
            record(line, result, result["error"] and result["error"]["message"])

    async def _next_with_room(self, lines: Iterator[Line]) -> Line | None:
        async with self._line_ended:
            await self._line_ended.wait_for(lambda: self._num_characters < MOST_CHARACTERS_IN_FLIGHT)
            if line := next(lines, None):
                self._num_characters += len(line.text)
            return line

    async def _answer(self, line: Line) -> Json:
        custom_id = None
        try:
            fields = line.parse()
            custom_id = custom_id_of(fields)
            self._claim(custom_id, line)
            route, asked = route_of(fields), body_of(fields)
            request = self._request_for(route, asked, line)
        except InvalidRequestError as error:
            # Without a pause, a long run of bad lines would hold up the other workers, and Ctrl-C.
            await asyncio.sleep(0)
            refusal = as_api_error(error)
            return result_of(custom_id, refusal.status, refusal.body())
        async with self._large_lines if _is_large(route, asked) else contextlib.nullcontext():
            response = await self._transport.handle_async_request(request)
        body = json.loads(await response.aread())
        return result_of(custom_id, response.status_code, body, response.headers.get(IGNORED_HEADER))

    def _claim(self, custom_id: CustomId, line: Line) -> None:
        owner = self._owners.setdefault(custom_id, line.number)
        if owner != line.number:
            raise InvalidRequestError(f"its custom_id is a duplicate of that of line {owner}", "custom_id")

    def _request_for(self, route: str, body: Json, line: Line) -> httpx.Request:
        seed = self._job.seed_for(line)
        if seed is not None and route in GENERATION_ROUTES and body.get("seed") is None:
            body["seed"] = seed
        self._address_to_served_model(body)
        try:
            # httpx's own encoder would raise on NaN and on half an emoji, which are the server's to judge.
            content = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        except RecursionError:
            raise InvalidRequestError("the body is nested too deeply", "body") from None
        headers = {"content-type": "application/json"}
        return httpx.Request("POST", f"http://localhost{route}", content=content, headers=headers)

    def _address_to_served_model(self, body: Json) -> None:
        """A file that was written for another service names its models. The results name the one that answered.

        With adapters, an unknown name may be a mistyped one of theirs, so it is left for the server to refuse.
        """
        names, asked = self._service.settings.model_names, body.get("model")
        if not isinstance(asked, str) or asked in names or self._service.settings.has_adapters:
            return
        body["model"] = names[0]
        if not self._has_met_other_model:
            self._has_met_other_model = True
            logger.warning("the input names the model %r; every line is answered by %s", asked[:200], names[0])
