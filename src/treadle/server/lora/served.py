"""The adapters of one base, by name. A name stands for what its files held when it was loaded."""

import itertools
import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from treadle.api.llm_engine import LLMEngine
from treadle.checkpoint.versions import FileVersion
from treadle.errors import InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.lora.request import LoRARequest
from treadle.server.errors import ApiError
from treadle.server.lora.modules import LoraModule

logger = logging.getLogger("treadle")


@dataclass(frozen=True, eq=False)
class ServedAdapter:
    """All that is known of an adapter while it is not in memory."""

    module: LoraModule
    lora_request: LoRARequest
    files: list[FileVersion]
    digest: bytes

    @property
    def stored_bytes(self) -> int:
        return sum(file.stamp.size for file in self.files if file.stamp)


class ServedAdapters:
    """It keeps those in memory that were used last. Any thread may call it."""

    def __init__(self, engine: LLMEngine, known: Mapping[str, ServedAdapter]) -> None:
        self._core = engine.core
        self._library = engine.front_end.adapters
        config = engine.args.lora_config()
        self._num_kept = config.num_kept if config else 0
        self._by_name = dict(known)
        # With the latest used last.
        self._kept: OrderedDict[ServedAdapter, Adapter] = OrderedDict()
        self._ids = itertools.count(1 + max((each.lora_request.lora_int_id for each in known.values()), default=0))
        self._lock = threading.Lock()
        # So that many requests for one that has left memory read it once.
        self._reading = threading.Lock()

    def all(self) -> dict[str, ServedAdapter]:
        with self._lock:
            return dict(self._by_name)

    def find(self, name: str) -> tuple[ServedAdapter | None, Adapter | None]:
        """Also gives its weights if they are in memory, so that no later load or unload can take them away."""
        with self._lock:
            served = self._by_name.get(name)
            adapter = self._library.with_digest(served.digest) if served else None
            if served and adapter:
                self._keep(served, adapter)
            return served, adapter

    def recall(self, served: ServedAdapter) -> Adapter:
        """Reads one again, from the same files, so nothing is downloaded. Not for the event loop."""
        with self._reading:
            adapter = self._library.with_digest(served.digest) or self._read_again(served)
        with self._lock:
            if self._by_name.get(served.module.name) is served:
                self._keep(served, adapter)
        return adapter

    def load(self, module: LoraModule, paths: list[Path] | None = None) -> None:
        """Takes the place of any that has its name, unless it fails. `paths` are its files, if they have been found."""
        lora_request = LoRARequest(module.name, next(self._ids), module.path)
        adapter, files = self._library.read(lora_request, paths)
        served = ServedAdapter(module, lora_request, files, adapter.digest)
        with self._lock:
            replaced = self._forget(module.name)
            self._by_name[module.name] = served
            self._keep(served, adapter)
        if replaced and replaced is not adapter:
            self._core.release_adapter(replaced)

    def unload(self, name: str) -> None:
        with self._lock:
            adapter = self._forget(name)
        if adapter:
            self._core.release_adapter(adapter)

    def _read_again(self, served: ServedAdapter) -> Adapter:
        try:
            adapter, _ = self._library.read(served.lora_request, [file.path for file in served.files])
            if adapter.digest == served.digest:
                return adapter
        except InvalidRequestError as error:
            # It names paths, which are not the client's business.
            logger.error("%s", error)
        message = f"the adapter {served.module.name!r} has left memory, and its files have changed since it was loaded"
        raise ApiError(503, message, "model")

    def _keep(self, served: ServedAdapter, adapter: Adapter) -> None:
        self._kept[served] = adapter
        self._kept.move_to_end(served)
        if len(self._kept) > self._num_kept:
            self._kept.popitem(last=False)

    def _forget(self, name: str) -> Adapter | None:
        served = self._by_name.pop(name, None)
        return self._kept.pop(served, None) if served else None
