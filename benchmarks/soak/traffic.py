"""Decides from the seed what is sent, sends it, and judges each reply. Only the timing differs between two runs."""

import asyncio
import shutil
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.soak.answers import read_answer
from benchmarks.soak.cases import EMBEDDINGS, LOAD_ADAPTER, RERANK, UNLOAD_ADAPTER, Case, Cases, Json
from benchmarks.soak.connection import Connection, Leaving, Reply
from benchmarks.soak.malformed import malformed
from benchmarks.soak.models import ADAPTERS, PINNED, VISION, Model
from tests.lora.adapter_files import write_adapter

# Sends one request, and returns what came of it.
Errand = Callable[[Connection], Awaitable[str]]

_MALFORMED_SHARE = 0.08
_NEW_ADAPTER_SHARE = 0.003
_IMPATIENT_SHARE = 0.12
# The other cases have been sent before, which spares the reference, and finds their prompts in memory or on disk.
_NEW_CASE_SHARE = 0.12
_MOST_KNOWN_CASES = 1000
_NEW_SALT_SHARE = 0.1
_UNKNOWN_FIELD_SHARE = 0.1
_DEADLINE_SECONDS = 300
_MOST_FAULTS = 20
# The outcomes that fail the soak. The last is for all else, such as a broken connection or a reply that never comes.
WRONG, SERVER_ERROR, FAILED = "wrong answers", "5xx", "other failures"


class FaultError(Exception):
    """Its first argument is the outcome that it counts as."""


@dataclass
class _Known:
    case: Case
    # Its answer alone, once someone has needed that.
    alone: asyncio.Task[Any] | None = field(default=None, repr=False)


class Traffic:
    def __init__(self, seed: int, folder: Path, reference_url: str, image_host: str) -> None:
        self.outcomes = Counter({WRONG: 0, SERVER_ERROR: 0, FAILED: 0})
        self.faults: list[str] = []
        self._draw = Random(seed)
        self._cases = Cases(self._draw, image_host=image_host)
        self._folder = folder
        self._image_host = image_host
        self._known: defaultdict[str, deque[_Known]] = defaultdict(partial(deque, maxlen=_MOST_KNOWN_CASES))
        self._reference = Connection(reference_url)
        self._turn_at_reference = asyncio.Lock()

    async def send_round(self, url: str, num_requests: int, num_clients: int, guests: list[Model]) -> None:
        """The guests take turns. A turn starts while requests of the one before are still in progress."""
        filling = [] if self.outcomes.total() else self._filling_errands(num_clients)[: num_requests // 4]
        errands = chain(filling, self._errands(num_requests - len(filling), guests))

        async def client() -> None:
            connection = Connection(url)
            for errand in errands:
                try:
                    outcome = await asyncio.wait_for(errand(connection), _DEADLINE_SECONDS)
                except Exception as error:
                    outcome = error.args[0] if isinstance(error, FaultError) else FAILED
                    if len(self.faults) < _MOST_FAULTS:
                        self.faults.append(f"{error!r}, for {errand.args}")
                self.outcomes[outcome] += 1
            connection.close()

        await asyncio.gather(*(client() for _ in range(num_clients)))
        self._reference.close()

    def _filling_errands(self, num_clients: int) -> list[Errand]:
        """These fill two things whose bounds no flag can lower, and that would otherwise look like slow leaks."""
        # The server starts threads for images as it needs them, and keeps them.
        images = [self._ordinary(VISION) for _ in range(num_clients)]
        # For each model, llguidance keeps the tokens of the first 10,000 words that grammars force. These are 10,500.
        grammars = [self._cases.hundred_forced_words().having(model="chat") for _ in range(105)]
        return [*images, *(partial(self._compare, _Known(case), {}, None) for case in grammars)]

    def _errands(self, count: int, guests: list[Model]) -> Iterator[Errand]:
        draw, previous_guest = self._draw, None
        for number in range(count):
            guest = guests[number * len(guests) // count] if guests else None
            models = [*PINNED, guest] if guest else PINNED
            # However small its share, a guest comes in every round.
            if guest is not previous_guest:
                yield self._ordinary(guest, may_leave=False)
            elif draw.random() < _MALFORMED_SHARE:
                yield partial(_be_refused, *malformed(draw, self._cases.name(), self._image_host))
            elif draw.random() < _NEW_ADAPTER_SHARE or (number == count // 2):
                yield partial(self._try_adapter, self._cases.name(), draw.getrandbits(32), self._cases.completion())
            else:
                yield self._ordinary(draw.choices(models, [each.share for each in models])[0])
            previous_guest = guest

    def _ordinary(self, model: Model, may_leave: bool = True) -> Errand:
        draw, known = self._draw, self._known_case(model)
        # None of these may change the answer.
        extras: Json = {}
        if known.case.path not in (EMBEDDINGS, RERANK):
            extras["stream"] = draw.random() < 0.5
        if draw.random() < _NEW_SALT_SHARE:
            extras["cache_salt"] = self._cases.name()
        if draw.random() < _UNKNOWN_FIELD_SHARE:
            extras[self._cases.name()] = 1
        leaving = None
        if may_leave and draw.random() < _IMPATIENT_SHARE:
            amounts = {"sending": draw.random(), "waiting": 10 ** draw.uniform(-3, -0.7), "reading": draw.randint(0, 3)}
            stage = draw.choices(list(amounts), [1, 3, 4 * extras.get("stream", 0)])[0]
            leaving = Leaving(stage, amounts[stage], is_abrupt=draw.random() < 0.5)
        return partial(self._compare, known, extras, leaving)

    def _known_case(self, model: Model) -> _Known:
        draw, known = self._draw, self._known[model.name]
        if known and draw.random() > _NEW_CASE_SHARE:
            # As often among the last ten as among the hundred or the thousand before those.
            return known[-int((len(known) + 1) ** draw.random())]
        (kind,) = draw.choices(list(model.kinds), list(model.kinds.values()))
        name = draw.choice(ADAPTERS) if model.name == "chat" and draw.random() < 0.3 else model.name
        known.append(_Known(getattr(self._cases, kind)().having(model=name)))
        return known[-1]

    async def _compare(self, known: _Known, extras: Json, leaving: Leaving | None, connection: Connection) -> str:
        reply = await connection.post(*known.case.having(**extras), leaving)
        if reply is None:
            return f"left while {leaving.stage}"
        known.alone = known.alone or asyncio.create_task(self._alone(partial(_ask, known.case)))
        _require_equal(read_answer(known.case.path, _content_of(reply)), await asyncio.shield(known.alone))
        return f"equal from {known.case.body['model']} at {known.case.path}"

    async def _try_adapter(self, name: str, seed: int, case: Case, connection: Connection) -> str:
        """An adapter that is new in its name, its path and its content is loaded, used once and unloaded."""
        path = write_adapter(self._folder / name, self._folder / "chat", seed=seed)

        async def use(server: Connection) -> Any:
            _content_of(await server.post(LOAD_ADAPTER, {"lora_name": name, "lora_path": str(path)}))
            answer = await _ask(case.having(model=name), server)
            _content_of(await server.post(UNLOAD_ADAPTER, {"lora_name": name}))
            return answer

        _require_equal(await use(connection), await self._alone(use))
        shutil.rmtree(path)
        return "equal with a new adapter"

    async def _alone(self, ask: Callable[[Connection], Awaitable[Any]]) -> Any:
        async with self._turn_at_reference:
            return await ask(self._reference)


async def _ask(case: Case, connection: Connection) -> Any:
    return read_answer(case.path, _content_of(await connection.post(*case)))


async def _be_refused(path: str, body: Json | bytes, connection: Connection) -> str:
    reply = await connection.post(path, body)
    if b'"message":' not in _content_of(reply, statuses=(400, 404)):
        raise ValueError(f"a refusal without a message: {reply}")
    return "refused as malformed"


def _content_of(reply: Reply, statuses: tuple[int, ...] = (200,)) -> bytes:
    if reply.status not in statuses:
        raise FaultError(SERVER_ERROR if reply.status >= 500 else FAILED, reply)
    return reply.content


def _require_equal(answer: Any, alone: Any) -> None:
    if answer != alone:
        raise FaultError(WRONG, answer, alone)
