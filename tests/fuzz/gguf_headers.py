"""A GGUF header that can be changed and written again, even into one that no library would write.

An input is a header alone. Its offsets point into `DATA`, from which `whole_file` copies the values of each tensor.
"""

import io
import math
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from tests.fuzz.odd_values import odd_float, odd_integer, odd_name, odd_shape, odd_text

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), map(np.dtype, "BbHhIif?Qqd"), strict=True))
_KINDS = {dtype: kind for kind, dtype in _NUMBERS.items()}
_STRING, _ARRAY = 8, 9
_ALIGNMENT = 32
# Where `DATA` has ones and minus ones in F32, any bits at all, and values that are small and finite in every type.
ONES, MINUS_ONES, ANY_BITS, USUAL = 0, 1024, 2048, 4096
_random = np.random.default_rng(0)
DATA = b"".join(
    [
        np.repeat(np.float32([1, -1]), 256).tobytes(),
        np.float32([np.inf, np.nan, 0, 3e38]).tobytes() + _random.bytes(2032),
        np.uint8(_random.integers(0x30, 0x3E, 1 << 17) | _random.integers(0, 2, 1 << 17) << 7).tobytes(),
    ]
)


class Entry(NamedTuple):
    """A tensor. Its shape is in NumPy's order."""

    shape: tuple
    type: int = Type.F32
    offset: int = USUAL


@dataclass
class Header:
    """A value is a string, a list of strings, or a number or an array of NumPy's."""

    values: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def encode(self):
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(self.values))]
        for key, value in self.values.items():
            parts += [_string(key), _value(value)]
        for name, (shape, kind, offset) in self.tensors.items():
            parts += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)]
        return b"".join(parts)


def whole_file(header_bytes):
    header, values = decode(header_bytes), b""
    if header is None:
        return header_bytes
    for name, entry in header.tensors.items():
        header.tensors[name] = entry._replace(offset=len(values))
        # Ollama's number for MXFP4 is the only one that is readable, and unknown to the library.
        group_size, group_bytes = GGML_QUANT_SIZES.get(entry.type, GGML_QUANT_SIZES[Type.MXFP4])
        values += _padded(DATA[entry.offset : entry.offset + math.prod(entry.shape) // group_size * group_bytes])
    return _padded(header.encode()) + values


def _padded(data):
    return data + bytes(-len(data) % _ALIGNMENT)


def typed(value):
    """From Python's types to those that converters write."""
    if isinstance(value, str | np.ndarray | np.generic) or (isinstance(value, list) and isinstance(value[0], str)):
        return value
    array = np.array(value)
    return array.astype({"i": np.int32, "f": np.float32, "b": bool}[array.dtype.kind])[()]


def _string(text):
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    kind = _KINDS[value.dtype]
    return (struct.pack("<IIQ", _ARRAY, kind, len(value)) if value.ndim else struct.pack("<I", kind)) + value.tobytes()


def decode(data):
    """None if the bytes are no header. It is as plain as can be, so that Treadle's reader can be compared with it."""
    file = io.BytesIO(data)

    def take(size):
        if size > len(data) - file.tell():
            raise EOFError
        return file.read(size)

    def unpack(layout):
        return struct.unpack(f"<{layout}", take(struct.calcsize(f"<{layout}")))

    def string():
        return take(*unpack("Q")).decode(errors="surrogateescape")

    def values(kind, count):
        if kind == _STRING:
            return [string() for _ in range(count)]
        return np.frombuffer(take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    header = Header()
    try:
        _, _, num_tensors, num_keys = unpack("4sIQQ")
        for _ in range(num_keys):
            key, (kind,) = string(), unpack("I")
            header.values[key] = values(*unpack("IQ")) if kind == _ARRAY else values(kind, 1)[0]
        for _ in range(num_tensors):
            name, (num_axes,) = string(), unpack("I")
            *shape, kind, offset = unpack(f"{num_axes}QIQ")
            header.tensors[name] = Entry(tuple(shape[::-1]), kind, offset)
    except (EOFError, KeyError):
        return None
    return header


def _odd_number(random, dtype, old=None):
    if dtype.kind == "b":
        return np.bool_(random.random() < 0.5)
    if dtype.kind == "f":
        return dtype.type(odd_float(random))
    return np.array(odd_integer(random, None if old is None else int(old)) % (1 << 64), np.uint64).astype(dtype)[()]


def _odd_value(random, words):
    dtype = np.dtype(random.choice("IIIIfff??iQqdB"))
    length = random.choice((0, 1, 2, 2, 3, 4))
    return random.choice(
        [
            *[_odd_number(random, dtype)] * 5,
            np.array([_odd_number(random, dtype) for _ in range(length)], dtype),
            odd_text(random, words),
            [odd_text(random, words) for _ in range(length)],
        ]
    )


def _changed_value(random, words, old):
    """Of the same type."""
    if isinstance(old, str):
        return odd_text(random, words)
    if isinstance(old, np.generic):
        return _odd_number(random, old.dtype, old)
    items = list(old)
    if items:
        index = random.randrange(len(items))
        changed = [_changed_value(random, words, items[index])]
        items[index : index + 1] = random.choice([changed, changed, [random.choice(items)], [], changed * 2])
    return items if isinstance(old, list) else np.array(items, old.dtype)


def change_key(random, words, header, prefixes):
    """Changes, removes or adds a key that starts with one of the prefixes."""
    values = header.values
    keys = [key for key in values if key.startswith(prefixes)]
    choice = random.random()
    if not keys or choice < 0.35:
        word = odd_text(random, words)
        is_whole = word.startswith(("general.", "tokenizer.", "adapter.", "split."))
        values[word if is_whole else random.choice(prefixes) + word] = _odd_value(random, words)
        return
    key = random.choice(keys)
    if choice < 0.45:
        del values[key]
    else:
        values[key] = _odd_value(random, words) if choice < 0.65 else _changed_value(random, words, values[key])


def change_tensor(random, words, header):
    tensors = header.tensors
    if not tensors:
        tensors["token_embd.weight"] = Entry((32, 32))
    name = random.choice(list(tensors))
    entry, choice = tensors[name], random.random()
    if choice < 0.3:
        tensors[name] = entry._replace(shape=tuple(odd_shape(random, entry.shape)))
    elif choice < 0.55:
        kinds = random.choice([[Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.MXFP4], [4, *GGML_QUANT_SIZES]])
        tensors[name] = entry._replace(type=random.choice(kinds))
    elif choice < 0.65:
        tensors[name] = entry._replace(offset=random.choice([ONES, MINUS_ONES, ANY_BITS, abs(odd_integer(random))]))
    elif choice < 0.75:
        del tensors[name]
    else:
        new_name = random.choice([odd_name(random, name, words), odd_text(random, words)])
        tensors[new_name] = tensors.pop(name) if choice < 0.8 else entry
