"""Turns a `LoRARequest` into the adapter that its files hold now."""

import os
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from treadle.checkpoint.versions import FileVersion, confirm_version, note_versions
from treadle.config import EngineArgs
from treadle.config.lora import LoraConfig
from treadle.errors import CheckpointError, InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.executor.infer_engine import InferEngine
from treadle.forks import hold_across_forks
from treadle.lora.request import LoRARequest


class LoadedAdapter(NamedTuple):
    """An adapter, and its files as they were when it was read."""

    adapter: Adapter
    files: list[FileVersion]


class _Entry(NamedTuple):
    loaded: LoadedAdapter
    # Those by which callers have asked for its path.
    ids: set[int]


def find_adapter_files(request: LoRARequest, args: EngineArgs) -> list[Path]:
    """Downloads them if they are on the Hub."""
    from treadle.checkpoint.adapters import adapter_files

    try:
        return adapter_files(request.lora_path, args)
    except CheckpointError as error:
        raise _refusal(request, error) from None


def _refusal(request: LoRARequest, cause: CheckpointError) -> InvalidRequestError:
    return InvalidRequestError(f"the adapter {request.lora_name!r:.300} cannot be used: {cause}", "lora_request")


def _key_of(request: LoRARequest) -> Path:
    """A relative path means other files once the working folder has changed."""
    return Path(request.lora_path).absolute()


class AdapterLibrary:
    """Keeps the adapters that were used last, by their paths. Any thread may call it."""

    def __init__(self, args: EngineArgs, executor: InferEngine) -> None:
        self._args = args
        self._executor = executor
        self._config = args.lora_config()
        # With the latest used last.
        self._entries: OrderedDict[Path, _Entry] = OrderedDict()
        self._pinned: dict[int, Path] = {}
        # All that anyone still holds, by digest, so that no content is in memory twice.
        self._alive: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        # One adapter is read at a time. Those in memory need only `_lock`, which is never held for long.
        self._reading = threading.Lock()
        self._lock = threading.Lock()
        hold_across_forks(self, self._reading, self._lock)

    def resolve(self, request: Any) -> Adapter | None:
        """It reads the files if they are new or have changed. None stands for the model without an adapter."""
        if request is None:
            return None
        if adapter := self.if_kept(request):
            return adapter
        paths = find_adapter_files(request, self._args)
        with self._reading:
            # Another thread may have read it meanwhile.
            return self.if_kept(request) or self._keep(request, self.read(request, paths))

    def if_kept(self, request: Any) -> Adapter | None:
        """What `resolve` would give, if that needs no reading."""
        self._check(request)
        key = _key_of(request)
        with self._lock:
            entry = self._entries.get(key)
        if entry is None or request.load_inplace or not self._is_current(entry.loaded, request):
            return None
        with self._lock:
            if self._entries.get(key) is entry:
                self._note_use(key, request.lora_int_id)
        return entry.loaded.adapter

    def read(self, request: LoRARequest, paths: list[Path] | None = None) -> LoadedAdapter:
        """For a caller that keeps the adapter itself. `paths` are its files, if they have been found already."""
        from treadle.checkpoint.adapters import read_adapter

        config = self._check(request)
        try:
            paths = paths or find_adapter_files(request, self._args)
            files = note_versions(paths)
            adapter = self._executor.match_adapter(read_adapter(paths), config.max_lora_rank)
            if not all(confirm_version(file).stamp for file in files):
                raise CheckpointError("its files changed while they were being read")
        except CheckpointError as error:
            raise _refusal(request, error) from None
        with self._lock:
            return LoadedAdapter(self._alive.setdefault(adapter.digest, adapter), files)

    def with_digest(self, digest: bytes) -> Adapter | None:
        """None unless it is in memory."""
        with self._lock:
            return self._alive.get(digest)

    def ids(self) -> set[int]:
        with self._lock:
            return {lora_id for entry in self._entries.values() for lora_id in entry.ids}

    def pin(self, lora_id: int) -> bool:
        with self._lock:
            if keys := self._keys_with(lora_id):
                self._pinned.setdefault(lora_id, keys[-1])
            return bool(keys)

    def remove(self, lora_id: int) -> list[Adapter]:
        """Returns the adapters that had this id. One that has another id too stays."""
        with self._lock:
            self._pinned.pop(lora_id, None)
            entries = {key: self._entries[key] for key in self._keys_with(lora_id)}
            for key, entry in entries.items():
                entry.ids.remove(lora_id)
                if not entry.ids:
                    del self._entries[key]
        return [entry.loaded.adapter for entry in entries.values()]

    def _check(self, request: Any) -> LoraConfig:
        if not isinstance(request, LoRARequest):
            raise InvalidRequestError(
                f"lora_request must be a LoRARequest, not {type(request).__name__}", "lora_request"
            )
        if self._config is None:
            raise InvalidRequestError("lora_request needs an engine with enable_lora=True", "lora_request")
        return self._config

    def _is_current(self, loaded: LoadedAdapter, request: LoRARequest) -> bool:
        """A trainer may delete files once it has handed them over. That is a change only if others take their place."""
        from treadle.checkpoint.adapters import adapter_files

        changed = [file.path for file in loaded.files if not confirm_version(file).stamp]
        if not changed:
            return True
        if any(map(os.path.exists, changed)):
            return False
        try:
            adapter_files(request.lora_path, self._args, may_download=False)
        except CheckpointError:
            return True
        return False

    def _keys_with(self, lora_id: int) -> list[Path]:
        return [key for key, entry in self._entries.items() if lora_id in entry.ids]

    def _keep(self, request: LoRARequest, loaded: LoadedAdapter) -> Adapter:
        key, num_kept = _key_of(request), self._check(request).num_kept
        with self._lock:
            self._entries[key] = _Entry(loaded, self._entries[key].ids if key in self._entries else set())
            self._note_use(key, request.lora_int_id)
            staying = {key, *self._pinned.values()}
            may_leave = [each for each in self._entries if each not in staying]
            for each in may_leave[: max(0, len(self._entries) - num_kept)]:
                del self._entries[each]
        return loaded.adapter

    def _note_use(self, key: Path, lora_id: int) -> None:
        self._entries.move_to_end(key)
        self._entries[key].ids.add(lora_id)
        # A pin follows its id to a new path.
        if lora_id in self._pinned:
            self._pinned[lora_id] = key
