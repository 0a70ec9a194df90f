"""Runs a model on a little text, so that its matrices can observe how large their inputs are.

The model writes that text itself, or goes on from passages of the user's. A pooling model cannot write, and reads
random tokens or the passages. All depends on the weights and on those passages alone: not on the engine's cache,
its threads or the CPU.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from treadle.config import CacheConfig, EngineArgs
from treadle.errors import ConfigError
from treadle.executor.cache_sizes import STATES_PER_SEQUENCE
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks.base import Ranks
from treadle.executor.whole_texts import whole_text_inputs
from treadle.models import text_config
from treadle.models.model import Model, Stage
from treadle.ops import ModelInputs, SampledTokens, SamplingInputs
from treadle.text.framing import frame_of_text
from treadle.text.loading import load_tokenizer

# Texts run in waves of at most this many, a token of each in a step.
_MAX_WAVE = 16
_TEXT_TOKENS = 32
_NUM_OWN_TEXTS = 32
_NUM_PASSAGES = 64
# Only so much of a passage is tokenised, which is more than `_TEXT_TOKENS` tokens in any usual text.
_PASSAGE_CHARACTERS = 1024
_MASK_BITS = 32


@dataclass(frozen=True)
class Calibration:
    """How each text starts. The model continues it at temperature 1."""

    starts: tuple[tuple[int, ...], ...]

    def num_steps(self, whole: Stage) -> int:
        return len(self.starts) // _wave_size(whole) * (_TEXT_TOKENS if whole.has_cache else 1)


# Gives a model's calibration. It is called only if some matrix is in a calibrated format.
CalibrationSource = Callable[[Model], Calibration]


def calibration_source(
    args: EngineArgs, hf_config: Mapping[str, Any], generation_config: Mapping[str, Any]
) -> CalibrationSource | None:
    """Reads the user's text at once, so that a mistake shows before the weights are downloaded."""
    if args.calibration == "none":
        return None
    if args.calibration == "self":
        bos_id = generation_config.get("bos_token_id", text_config(hf_config).get("bos_token_id"))
        return lambda model: _random_texts(model, args) if model.pooler else _from_random_tokens(model, bos_id)
    passages = read_passages(args.calibration)
    tokenizer = load_tokenizer(args)
    starts = [tokenizer.encode(passage)[:_TEXT_TOKENS] for passage in passages]
    return lambda model: _from_passages(model, starts)


def run_calibration(ranks: Ranks, whole: Stage, calibration: Calibration) -> Iterator[None]:
    """Yields after each step. It leaves the ranks with a cache of its own."""
    model, wave = whole.model, _wave_size(whole)
    # Each text has one block and one state.
    cache = CacheConfig(
        block_size=_TEXT_TOKENS, num_blocks=wave, num_window_blocks=wave, num_state_slots=wave, kv_format="q8r"
    )
    ranks.call(RankWorker.allocate_cache, cache)
    for first in range(0, len(calibration.starts), wave):
        starts = calibration.starts[first : first + wave]
        if not whole.has_cache:
            ranks.call(RankWorker.forward, _whole_step(model, starts))
            yield
            continue
        drawn = [0] * wave
        for position in range(min(_TEXT_TOKENS, model.max_positions)):
            given = zip(starts, drawn, strict=True)
            token_ids = [start[position] if position < len(start) else token_id for start, token_id in given]
            noise_keys = [_random_bits(f"noise {first + text} {position}") for text in range(wave)]
            draws = None if model.pooler else _draws(model.vocab_size, noise_keys)
            results = ranks.call(RankWorker.forward, _step(token_ids, position, draws))
            if draws:
                sampled = cast(SampledTokens, next(result for result in results if result is not None))
                # Damaged weights may leave no token to draw.
                drawn = np.maximum(sampled.chosen["id"], 0).tolist()
            yield


def _wave_size(whole: Stage) -> int:
    """How many texts run at once. They must fit the smallest cache that a load plans for, which has few states."""
    return STATES_PER_SEQUENCE if whole.state_specs else _MAX_WAVE


def _from_random_tokens(model: Model, bos_id: object) -> Calibration:
    """Random first tokens lead to many subjects and languages. Some models write nonsense unless BOS comes first."""
    opening = (bos_id,) if isinstance(bos_id, int) and 0 <= bos_id < model.vocab_size else ()
    return Calibration(
        tuple((*opening, _random_bits(f"start {text}") % model.vocab_size) for text in range(_NUM_OWN_TEXTS))
    )


def _random_texts(model: Model, args: EngineArgs) -> Calibration:
    """The special tokens around a text have much larger inputs than the others, so they must be there."""
    frame = frame_of_text(load_tokenizer(args))
    places = range(_TEXT_TOKENS - frame.size)
    texts = [
        [_random_bits(f"token {text} {place}") % model.vocab_size for place in places] for text in range(_NUM_OWN_TEXTS)
    ]
    return _from_passages(model, [(*frame.opening, *text, *frame.closing) for text in texts])


def _from_passages(model: Model, starts: Sequence[Sequence[int]]) -> Calibration:
    """A tokenizer may have more tokens than the model."""
    return Calibration(tuple(tuple(each for each in start if each < model.vocab_size) for start in starts))


def read_passages(path: str) -> list[str]:
    """The parts of a text file that calibration uses, from evenly spaced places."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"calibration is 'self', 'none' or a UTF-8 text file, and {path} cannot be read: {error}"
        ) from None
    if not text:
        raise ConfigError(f"the calibration file {path} has no text")
    places = [len(text) * index // _NUM_PASSAGES for index in range(_NUM_PASSAGES)]
    return [text[place : place + _PASSAGE_CHARACTERS] for place in places]


def _random_bits(label: str) -> int:
    """NumPy's generators may change between its releases."""
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:8])


def _whole_step(model: Model, starts: Sequence[Sequence[int]]) -> ModelInputs:
    texts = [start[: model.max_positions] or (0,) for start in starts]
    inputs = whole_text_inputs(model, texts, second_starts=[len(text) for text in texts])
    return replace(inputs, logit_rows=inputs.input_offsets[1:] - 1, pooled_starts=inputs.input_offsets[:-1])


def _step(token_ids: list[int], position: int, sampling: SamplingInputs | None) -> ModelInputs:
    wave = len(token_ids)
    texts = np.arange(wave, dtype=np.int32)
    offsets = np.arange(wave + 1, dtype=np.int32)
    return ModelInputs(
        input_ids=np.array(token_ids, np.int32),
        position_ids=np.full(wave, position, np.int32),
        past_kv_lengths=np.full(wave, position, np.int32),
        total_kv_lengths=np.full(wave, position + 1, np.int32),
        input_offsets=offsets,
        cu_seqlens=offsets * (position + 1),
        block_tables=texts[:, None],
        slot_mapping=texts * _TEXT_TOKENS + position,
        sampling=sampling,
        logit_rows=texts,
        past_state_slots=texts if position else np.full(wave, -1, np.int32),
        state_slots=texts,
    )


def _draws(vocab_size: int, noise_keys: list[int]) -> SamplingInputs:
    """At temperature 1, and with no rules."""
    wave = len(noise_keys)
    zeros = np.zeros(wave, np.float32)
    no_offsets = np.zeros(wave + 1, np.int32)
    return SamplingInputs(
        vocab_size=vocab_size,
        forced_ids=np.full(wave, -1, np.int32),
        temperature=zeros + 1,
        top_k=np.full(wave, 0, np.int32),
        top_p=zeros + 1,
        min_p=zeros,
        noise_keys=np.array(noise_keys, np.uint64),
        num_top=np.full(wave, 0, np.int32),
        num_candidates=np.full(wave, 0, np.int32),
        mask_rows=np.full(wave, -1, np.int32),
        masks=np.empty((0, -(-vocab_size // _MASK_BITS)), np.uint32),
        bias_offsets=no_offsets,
        bias_ids=np.empty(0, np.int32),
        bias_values=np.empty(0, np.float32),
        repetition_penalty=zeros + 1,
        frequency_penalty=zeros,
        presence_penalty=zeros,
        prompt_lengths=np.full(wave, 0, np.int32),
        history_offsets=no_offsets,
        history_ids=np.empty(0, np.int32),
    )
