"""Random tensors, at the speed of a copy: each repeats a stretch of a pool that is drawn once."""

import math
from collections.abc import Callable

import gguf
import numpy as np

# The lengths of a stretch are primes, so that no row of a matrix repeats another.
_FLOATS_IN_STRETCH = 1_000_003
_BLOCKS_IN_STRETCH = 160_001


def _q4_k(generator: np.random.Generator, count: int, spread: float) -> np.ndarray:
    """A weight is d * scale * code - dmin * min. With each min equal to its scale, dmin = 7.5 d centres the codes."""
    scales = generator.integers(32, 64, (count, 8), np.uint8)
    first, second = np.hsplit(scales, 2)
    six_bits_and_two = first | (second >> 4 << 6)
    two_nibbles = (second & 15) * 0x11
    d = spread / (np.arange(16).std() * _root_mean_square(scales))
    factors = np.tile(np.float16([d, 7.5 * d]).view(np.uint8), (count, 1))
    codes = generator.integers(256, size=(count, 128), dtype=np.uint8)
    return np.hstack([factors, six_bits_and_two, six_bits_and_two, two_nibbles, codes])


def _q6_k(generator: np.random.Generator, count: int, spread: float) -> np.ndarray:
    """A weight is d * scale * (code - 32). Scales of either sign make the mean zero."""
    scales = generator.integers(64, 128, (count, 16), np.int8) * generator.choice(np.int8([-1, 1]), (count, 16))
    d = spread / (np.arange(64).std() * _root_mean_square(scales))
    codes = generator.integers(256, size=(count, 192), dtype=np.uint8)
    return np.hstack([codes, scales.view(np.uint8), np.tile(np.float16([d]).view(np.uint8), (count, 1))])


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float32).mean())


def _normal(generator: np.random.Generator, count: int, mean: float, spread: float) -> np.ndarray:
    return np.float16(generator.normal(mean, spread, count))


class RandomWeights:
    """The same calls give the same tensors. `spread` is a standard deviation."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._pools: dict[tuple[object, ...], np.ndarray] = {}

    def floats(self, shape: tuple[int, ...], mean: float, spread: float) -> np.ndarray:
        return self._repeated(math.prod(shape), _FLOATS_IN_STRETCH, _normal, mean, spread).reshape(shape)

    def k_blocks(self, kind: gguf.GGMLQuantizationType, shape: tuple[int, ...], spread: float) -> np.ndarray:
        """The bytes of a tensor of Q4_K or Q6_K, whose weights have a mean of zero."""
        draw = {"Q4_K": _q4_k, "Q6_K": _q6_k}[kind.name]
        blocks = self._repeated(math.prod(shape) // gguf.QK_K, _BLOCKS_IN_STRETCH, draw, spread)
        return blocks.reshape(gguf.quant_shape_to_byte_shape(shape, kind))

    def mxfp4(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The codes and the scales, as gpt-oss's checkpoints keep them."""
        groups = *shape[:-1], shape[-1] // 32
        return self._generator.integers(256, size=(*groups, 16), dtype=np.uint8), np.full(groups, 120, np.uint8)

    def _repeated(self, count: int, stretch: int, draw: Callable[..., np.ndarray], *moments: float) -> np.ndarray:
        key = draw, *moments
        if key not in self._pools:
            self._pools[key] = draw(self._generator, 2 * stretch, *moments)
        pool, start = self._pools[key], self._generator.integers(stretch)
        return np.resize(pool[start : start + min(count, stretch)], (count, *pool.shape[1:]))
