"""The two caches on disk. Whatever is done to their files, the answer stays the same, and the damage is mended.

Nearly any change to a file would fail its checksum in the same way. So an input is a list of things to do to the files.
"""

import os
import shutil
import struct
from unittest import mock

from tests.fuzz import tiny_ggufs
from tests.fuzz.gguf_targets import GgufTarget
from tests.fuzz.target import SMALL
from tests.support import generate_one, greedy, ids_prompt
from treadle import LLM, TreadleError

# A kind of damage, the number of a file, a place in it, and a value.
_DAMAGE = struct.Struct("<BBHq")
_MOST_DAMAGES = 4
# The kind that leaves a named pipe, on which a reader could wait for ever.
_PIPE = 10
_PROMPT = [3 + index * index % 5 for index in range(50)]


def _damage(kind, path, place, value, other):
    """`other` is the content of any of the files."""
    data = path.read_bytes()
    place %= len(data) + 1
    number = struct.pack("<q", value)
    contents = (
        data[:place] + number + data[place + len(number) :],
        data[:place],
        data + number,
        data[:place] + bytes(len(data) - place),
        other,
        data[:place] + other[place:],
        other[:place] + data[place:],
        # A count of bytes that passes its own check.
        number + struct.pack("<q", -max(value, 1 - (1 << 63))),
    )
    # A pipe cannot be made everywhere.
    makers = (lambda _: None, os.mkdir, getattr(os, "mkfifo", os.mkdir))
    kind %= len(contents) + len(makers)
    path.unlink()
    if kind < len(contents):
        path.write_bytes(contents[kind])
    else:
        makers[kind - len(contents)](path)


class _Cache(GgufTarget):
    """The first byte of an input chooses the model. The files of all the models lie in one folder."""

    max_bytes = 1 + _MOST_DAMAGES * _DAMAGE.size
    models = ()

    def __init__(self, folder):
        super().__init__(folder)
        self.cache = folder / "cache"
        self._environment = mock.patch.dict(os.environ, TREADLE_CACHE_DIR=str(self.cache))
        self._environment.start()
        headers = {name: tiny_ggufs.model_header(name, self.write_header) for name in self.models}
        self.paths = [self.write_header(header, f"{name}.gguf") for name, header in headers.items()]
        self._answers = [self.answer(index) for index in range(len(self.models))]
        self._files = {path: path.read_bytes() for path in sorted(self.cache.rglob("*")) if path.is_file()}

    def answer(self, index):
        """Of one of the models, with only the disk to remember anything."""
        raise NotImplementedError

    def is_whole(self, index):
        """Whether the cache serves this model as it did before the damage."""
        raise NotImplementedError

    def seeds(self):
        each_kind = [bytes([kind]) + _DAMAGE.pack(kind, 5 * kind, 40, 1 << 62) for kind in range(11)]
        return each_kind + [b"\0" + _DAMAGE.pack(_PIPE, number, 0, 0) for number in range(len(self._files))]

    def mutate(self, data, random):
        damage = [random.randbytes(_DAMAGE.size) for _ in range(random.randint(1, _MOST_DAMAGES))]
        return data[:1] + b"".join(damage) if random.random() < 0.5 else None

    def run(self, data):
        self._put_back()
        paths, contents = list(self._files), list(self._files.values())
        for start in range(1, len(data) - _DAMAGE.size + 1, _DAMAGE.size):
            kind, number, place, value = _DAMAGE.unpack_from(data, start)
            if (path := paths[number % len(paths)]).is_file():
                _damage(kind, path, place, value, contents[value % len(contents)])
        # Treadle deletes no folder, nor the file that processes lock, whatever has taken its place.
        is_mendable = not any(path.is_dir() or (path.name == "usage" and path.is_fifo()) for path in paths)
        index = sum(data[:1]) % len(self.models)
        try:
            assert self.answer(index) == self._answers[index], "the answer has changed"
            # A start reads no further than the first damaged file, and so mends only that one.
            is_mended = any(self.is_whole(index) for _ in range(_MOST_DAMAGES))
            assert is_mended or not is_mendable, "the damage was not mended"
        except TreadleError as error:
            raise AssertionError("even a clear error is too much here") from error

    def _put_back(self):
        for folder in {path.parent for path in self._files}:
            for path in folder.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path, data in self._files.items():
            path.write_bytes(data)

    def close(self):
        self._environment.stop()


def _ask(llm):
    return generate_one(llm, ids_prompt(_PROMPT), greedy(2, logprobs=2, ignore_eos=True))


class PrefixCache(_Cache):
    sources = ("engine/disk_cache/*.py", "cache/disk.py")
    # Full attention, windows and recurrent states.
    models = ("llama", "gemma3", "qwen35")

    def _result(self, index):
        with LLM(self.paths[index], prefix_cache_dir=self.cache, **SMALL) as llm:
            return _ask(llm)

    def answer(self, index):
        return self._result(index).outputs

    def is_whole(self, index):
        result = self._result(index)
        assert result.outputs == self._answers[index], "the mended files give another answer"
        return result.num_cached_tokens > 0


class WeightCache(_Cache):
    sources = ("executor/weight_cache.py", "executor/packing.py", "checkpoint/versions.py")
    # The last two have files of one size.
    models = ("qwen3moe", "qwen2", "qwen3")

    def answer(self, index):
        with LLM(self.paths[index], quantization="q8", **SMALL | {"weight_cache_bytes": "1M"}) as llm:
            return _ask(llm).outputs

    def is_whole(self, index):
        with mock.patch("treadle.executor.weight_cache.save") as save:
            assert self.answer(index) == self._answers[index], "the mended files give another answer"
        return not save.called
