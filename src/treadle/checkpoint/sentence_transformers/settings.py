"""One object of settings, which notes what is asked of it so that the rest can be refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from treadle.checkpoint.files import read_json
from treadle.errors import CheckpointError

_Value = TypeVar("_Value")


class Settings:
    """A null counts as absent. Every error names the file and the key."""

    def __init__(self, values: Mapping[str, Any], path: Path, within: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._path = path
        self._within = within
        self._asked: set[str] = set()

    @classmethod
    def read(cls, path: Path, *, is_required: bool = False) -> Self:
        if is_required and not path.is_file():
            raise CheckpointError(f"modules.json needs {path}, which is missing")
        return cls(read_json(path), path)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def raw(self, key: str) -> Any:
        self._asked.add(key)
        return self._values.get(key)

    def get(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self.raw(key)
        if value is not None and type(value) is not kind:
            raise self.unusable(key)
        return value

    def number(self, key: str, least: int = 1) -> int | None:
        value = self.raw(key)
        if value is None:
            return None
        # transformers writes 1e30 for a length without a limit.
        if type(value) not in (int, float) or value % 1 or value < least:
            raise self.unusable(key)
        return int(value)

    def nested(self, key: str) -> "Settings":
        return Settings(self.get(key, dict) or {}, self._path, f"{self._within}{key}.")

    def choice(self, key: str, meanings: Mapping[str, _Value]) -> _Value | None:
        name = self.get(key, str)
        if name is not None and name not in meanings:
            raise self.unsupported(key)
        return None if name is None else meanings[name]

    def torch_module(self, key: str, meanings: Mapping[str, _Value]) -> _Value | None:
        """The value is the whole path of a class of torch's, and `meanings` goes by the name of the class."""
        path = self.get(key, str)
        if path is None:
            return None
        name = path.rpartition(".")[2]
        if not path.startswith("torch.") or name not in meanings:
            raise self.unsupported(key)
        return meanings[name]

    def require(self, key: str, *allowed: object) -> None:
        """If it is there at all."""
        if self.raw(key) not in (None, *allowed):
            raise self.unsupported(key)

    def refuse_others(self, *harmless: str) -> None:
        """Call it last."""
        for key in self._values:
            if key not in self._asked and key not in harmless:
                raise self.unsupported(key)

    def unusable(self, key: str) -> CheckpointError:
        return CheckpointError(f"{self._path} has no usable {self._within}{key:.99}: {self._values.get(key)!r:.99}")

    def unsupported(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} has {self._within}{key:.99} = {self._values.get(key)!r:.199}, which can change the result"
            " and is not supported"
        )
