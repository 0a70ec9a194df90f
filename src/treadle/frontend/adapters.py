"""Turns a `LoRARequest` into the adapter that its files hold now."""

import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from treadle.checkpoint.versions import FileVersion, confirm_version, note_versions
from treadle.config import EngineArgs
from treadle.errors import CheckpointError, InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.executor.infer_engine import InferEngine
from treadle.forks import hold_across_forks
from treadle.lora.request import LoRARequest


class _Entry(NamedTuple):
    adapter: Adapter
    files: list[FileVersion]

    @property
    def is_current(self) -> bool:
        """Files that are gone count as unchanged: a trainer may delete them once it has handed them over."""
        return all(confirm_version(file).stamp or not file.path.exists() for file in self.files)


class AdapterLibrary:
    """Keeps the adapters that were used last, by their paths. Any thread may call it."""

    def __init__(self, args: EngineArgs, executor: InferEngine) -> None:
        self._args = args
        self._executor = executor
        self._config = args.lora_config()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._paths_by_id: dict[int, str] = {}
        self._pinned_ids: set[int] = set()
        self._lock = threading.Lock()
        hold_across_forks(self, self._lock)

    def resolve(self, request: Any) -> Adapter | None:
        """It reads the files if they are new or have changed. None stands for the model without an adapter."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise InvalidRequestError(
                f"lora_request must be a LoRARequest, not {type(request).__name__}", "lora_request"
            )
        if self._config is None:
            raise InvalidRequestError("lora_request needs an engine with enable_lora=True", "lora_request")
        path = request.lora_path
        with self._lock:
            entry = self._entries.get(path)
        if entry is None or request.load_inplace or not entry.is_current:
            entry = self._read(request, self._config.max_lora_rank)
        with self._lock:
            self._entries[path] = entry
            self._entries.move_to_end(path)
            self._paths_by_id[request.lora_int_id] = path
            self._trim(self._config.num_kept)
        return entry.adapter

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._paths_by_id)

    def pin(self, lora_id: int) -> bool:
        with self._lock:
            if lora_id in self._paths_by_id:
                self._pinned_ids.add(lora_id)
            return lora_id in self._pinned_ids

    def remove(self, lora_id: int) -> Adapter | None:
        """Returns the adapter that had this id, if any did."""
        with self._lock:
            self._pinned_ids.discard(lora_id)
            path = self._paths_by_id.pop(lora_id, None)
            if path is None:
                return None
            has_other_id = path in self._paths_by_id.values()
            return (self._entries[path] if has_other_id else self._entries.pop(path)).adapter

    def _read(self, request: LoRARequest, max_rank: int) -> _Entry:
        from treadle.checkpoint.adapters import adapter_files, read_adapter

        try:
            paths: list[Path] = adapter_files(request.lora_path, self._args)
            files = note_versions(paths)
            adapter = self._executor.match_adapter(read_adapter(paths), max_rank)
            if not all(confirm_version(file).stamp for file in files):
                raise CheckpointError("its files changed while they were being read")
        except CheckpointError as error:
            message = f"the adapter {request.lora_name!r:.99} cannot be used: {error}"
            raise InvalidRequestError(message, "lora_request") from None
        return _Entry(adapter, files)

    def _trim(self, num_kept: int) -> None:
        pinned = {self._paths_by_id[each] for each in self._pinned_ids}
        *older, _ = self._entries
        for path in [each for each in older if each not in pinned][: max(0, len(self._entries) - num_kept)]:
            del self._entries[path]
        self._paths_by_id = {each: path for each, path in self._paths_by_id.items() if path in self._entries}
