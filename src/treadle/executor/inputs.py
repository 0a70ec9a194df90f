"""Completes and checks a caller's `ModelInputs`."""

from collections.abc import Collection
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from treadle.config import CacheConfig
from treadle.models.model import Model
from treadle.models.predictor import Predictor
from treadle.ops import DRAFT_PLACES, NUM_TEXT_AXES, ImageInputs, ModelInputs, SamplingInputs

# The ids that one word of a mask covers.
_MASK_BITS = 32


def completed(inputs: ModelInputs, cache: CacheConfig, has_cache: bool) -> ModelInputs:
    """Fills in the fields that may be None."""
    num_rows = len(inputs.input_ids)
    if num_rows == 0:
        raise ValueError("a batch needs at least one token")
    if not isinstance(inputs.images, ImageInputs | None):
        raise ValueError("images must be None or ImageInputs")
    if inputs.logit_rows is None:
        inputs = replace(inputs, logit_rows=np.arange(num_rows, dtype=np.int32))
    if cache.num_state_slots and (inputs.state_slots is None or inputs.past_state_slots is None):
        if len(inputs.past_kv_lengths) != 1:
            raise ValueError("state_slots and past_state_slots may be None only for one sequence")
        # The one sequence has slot 0. At its start it has no state to read, which -1 says.
        past = np.minimum(inputs.past_kv_lengths, 1) - 1
        inputs = replace(inputs, past_state_slots=past, state_slots=np.zeros(num_rows, np.int32))
    if not has_cache or (inputs.block_tables is not None and inputs.slot_mapping is not None):
        return inputs
    if cache.cache_type != "static" or len(inputs.past_kv_lengths) != 1:
        raise ValueError("block_tables and slot_mapping may be None only for one sequence in a static cache")
    return replace(
        inputs,
        block_tables=np.arange(cache.num_blocks or 0, dtype=np.int32)[None],
        slot_mapping=np.arange(num_rows, dtype=np.int32) + inputs.past_kv_lengths[0],
    )


def _require_indices(name: str, values: Any, limit: int, count: int | None = None, least: int = 0) -> None:
    """`values` must be a vector of integers from `least` to below `limit`, and `count` long if that is given."""
    values = np.asarray(values)
    if values.ndim != 1 or values.dtype.kind not in "iu" or count not in (None, len(values)):
        raise ValueError(f"{name} is not an array of the right shape")
    if values.size and not (least <= values.min() and values.max() < limit):
        raise ValueError(f"{name} has a value outside [{least}, {limit})")


def _require_offsets(name: str, offsets: Any, num_parts: int, total: int) -> None:
    _require_indices(name, offsets, total + 1, num_parts + 1)
    if offsets[0] != 0 or offsets[-1] != total or (np.diff(offsets) < 0).any():
        raise ValueError(f"{name} does not run from 0 to {total}")


def check_bounds(inputs: ModelInputs, model: Model, cache: CacheConfig, window: int | None) -> None:
    """Raises ValueError for any index that is out of bounds.

    The native core checks its own inputs. This is for a GPU or several processes, where a bad index ends the engine.
    """
    if inputs.for_predictor and model.predictor:
        cache = _with_spares(cache, model.predictor)
    num_rows = len(inputs.input_ids)
    num_sequences = len(inputs.past_kv_lengths)
    num_blocks = cache.num_blocks or 0
    _require_indices("input_ids", inputs.input_ids, model.vocab_size)
    _require_indices("position_ids", inputs.position_ids, model.max_positions, num_rows)
    _require_indices("slot_mapping", inputs.slot_mapping, num_blocks * cache.block_size, num_rows)
    _require_indices("logit_rows", inputs.logit_rows, num_rows)
    _require_indices("past_kv_lengths", inputs.past_kv_lengths, model.max_positions)
    _require_offsets("input_offsets", inputs.input_offsets, num_sequences, num_rows)
    _check_tables("block_tables", inputs, inputs.block_tables, cache, None)
    if window:
        if inputs.window_block_tables is not None:
            _check_tables("window_block_tables", inputs, inputs.window_block_tables, cache, window)
        else:
            # The windowed layers then use the other layers' tables and slots, which must fit their cache too.
            _check_tables("window_block_tables", inputs, inputs.block_tables, cache, window)
            _require_indices("slot_mapping", inputs.slot_mapping, cache.blocks_for(window) * cache.block_size)
    if cache.num_state_slots:
        _require_indices("state_slots", inputs.state_slots, cache.num_state_slots, num_rows)
        _require_indices("past_state_slots", inputs.past_state_slots, cache.num_state_slots, num_sequences, least=-1)
        _check_drafts(inputs, cache.num_state_slots)
    if inputs.images:
        _check_images(inputs.images, inputs, model)
    if inputs.sampling:
        _check_sampling(inputs.sampling, np.size(np.asarray(inputs.logit_rows)), model.vocab_size)


def check_whole_texts(inputs: ModelInputs, model: Model) -> None:
    """The same for a model without a cache."""
    num_rows = len(inputs.input_ids)
    num_positions = model.position_embedding.rows if model.position_embedding else model.max_positions
    _require_indices("input_ids", inputs.input_ids, model.vocab_size)
    _require_indices("position_ids", inputs.position_ids, num_positions, num_rows)
    _require_indices("past_kv_lengths", inputs.past_kv_lengths, 1)
    _require_offsets("input_offsets", inputs.input_offsets, len(inputs.past_kv_lengths), num_rows)
    _require_indices("logit_rows", inputs.logit_rows, num_rows)
    if inputs.images:
        _check_images(inputs.images, inputs, model)
    if model.token_type_embedding:
        _require_indices("token_type_ids", inputs.token_type_ids, model.token_type_embedding.rows, num_rows)
    if model.pooler and not model.pooler.takes_one_row:
        _require_indices("pooled_starts", inputs.pooled_starts, num_rows, np.size(np.asarray(inputs.logit_rows)))
        if np.greater(np.asarray(inputs.pooled_starts), np.asarray(inputs.logit_rows)).any():
            raise ValueError("pooled_starts lie after their logit rows")


def check_adapter_slots(inputs: ModelInputs, filled: Collection[int]) -> None:
    """The same for the slots of adapters. A predictor has none."""
    if inputs.adapter_slots is None:
        return
    _require_indices("adapter_slots", inputs.adapter_slots, 2**31, len(inputs.input_ids), least=-1)
    for slot in np.unique(inputs.adapter_slots).tolist():
        if slot >= 0 and (inputs.for_predictor or slot not in filled):
            raise ValueError(f"a token's adapter is not loaded: adapter_slots has {slot}")


def _with_spares(cache: CacheConfig, predictor: Predictor) -> CacheConfig:
    return replace(
        cache,
        num_blocks=(cache.num_blocks or 0) + predictor.attention.spec.spare_blocks(cache.block_size),
        num_state_slots=(cache.num_state_slots or 0) + predictor.latest.spare_slots,
    )


def _check_drafts(inputs: ModelInputs, num_slots: int) -> None:
    if inputs.draft_places is not None:
        _require_indices("draft_places", inputs.draft_places, DRAFT_PLACES, len(inputs.input_ids), least=-1)
        is_draft = np.asarray(inputs.draft_places) >= 0
        rows_after_drafts = 1 + np.flatnonzero(is_draft[:-1] & ~is_draft[1:])
        if not np.isin(rows_after_drafts, inputs.input_offsets).all():
            raise ValueError("drafts end their sequence")
    if inputs.kept_drafts is not None:
        if np.shape(inputs.kept_drafts)[1:] != (3,):
            raise ValueError("kept_drafts is not an array of the right shape")
        slots, first_places, counts = np.asarray(inputs.kept_drafts).T
        _require_indices("kept_drafts", slots, num_slots)
        _require_indices("kept_drafts", first_places, DRAFT_PLACES)
        _require_indices("kept_drafts", counts, DRAFT_PLACES + 1, least=1)
        _require_indices("kept_drafts", first_places + counts, DRAFT_PLACES + 1)
        if len(set(slots)) < len(slots):
            raise ValueError("a state slot keeps drafts twice")


def _check_images(images: ImageInputs, inputs: ModelInputs, model: Model) -> None:
    num_rows = len(inputs.input_ids)
    if images.table_rows is not None or images.table_weights is not None:
        raise ValueError("images.table_rows and images.table_weights are only for a vision tower")
    if images.rows is not None or images.vectors is not None:
        _require_indices("images.rows", images.rows, num_rows)
        rows, vectors = np.asarray(images.rows), np.asarray(images.vectors)
        if (rows[1:] <= rows[:-1]).any():
            raise ValueError("images.rows are out of order")
        if vectors.shape != (len(rows), model.width) or vectors.dtype.kind != "f":
            raise ValueError("images.vectors is not an array of the right shape")
    if images.axis_positions is not None:
        if np.shape(images.axis_positions) != (num_rows, NUM_TEXT_AXES):
            raise ValueError("images.axis_positions is not an array of the right shape")
        _require_indices("images.axis_positions", np.ravel(images.axis_positions), model.max_positions)
    if images.lookaheads is not None:
        _require_indices("images.lookaheads", images.lookaheads, num_rows, num_rows)
        last_seen = np.arange(num_rows) + images.lookaheads
        sequence_ends = np.repeat(inputs.input_offsets[1:], np.diff(inputs.input_offsets))
        if (last_seen >= sequence_ends).any() or (np.diff(last_seen) < 0).any():
            raise ValueError("one of images.lookaheads ends early, or outside its sequence")


def _check_tables(name: str, inputs: ModelInputs, tables: Any, cache: CacheConfig, window: int | None) -> None:
    tables = np.asarray(tables)
    # Both are [sequence, 1].
    past = np.asarray(inputs.past_kv_lengths)[:, None]
    lengths = past + np.diff(inputs.input_offsets)[:, None]
    if tables.ndim != 2 or tables.shape != np.shape(np.asarray(inputs.block_tables)) or len(tables) != len(past):
        raise ValueError(f"{name} is not an array of the right shape")
    if lengths.max() > tables.shape[1] * cache.block_size:
        raise ValueError(f"{name} does not cover every sequence")
    # Only the blocks that the step reads have to exist: not padding, nor those that the window has left behind.
    first_position = past + 1 - window if window else 0
    starts = np.arange(tables.shape[1]) * cache.block_size
    is_read = (starts < lengths) & (starts + cache.block_size > first_position)
    _require_indices(name, tables[is_read], cache.blocks_for(window))


def _check_sampling(sampling: SamplingInputs, num_rows: int, width: int) -> None:
    if not 0 < sampling.vocab_size <= width or np.shape(sampling.masks)[1:] != (
        ceil(sampling.vocab_size / _MASK_BITS),
    ):
        raise ValueError("the sampling's vocab_size does not fit the model or the masks")
    _require_indices("forced_ids", sampling.forced_ids, width, num_rows, least=-1)
    _require_indices("mask_rows", sampling.mask_rows, len(sampling.masks), num_rows, least=-1)
    _require_offsets("bias_offsets", sampling.bias_offsets, num_rows, len(sampling.bias_values))
    _require_offsets("history_offsets", sampling.history_offsets, num_rows, len(sampling.history_ids))
    _require_indices("bias_ids", sampling.bias_ids, width, len(sampling.bias_values))
    _require_indices("history_ids", sampling.history_ids, width)
    for name in ("num_top", "num_candidates"):
        _require_indices(name, getattr(sampling, name), width + 1, num_rows)
    penalties = "repetition_penalty", "frequency_penalty", "presence_penalty"
    for name in ("temperature", "top_k", "top_p", "min_p", "noise_keys", "prompt_lengths", *penalties):
        if np.shape(getattr(sampling, name)) != (num_rows,):
            raise ValueError(f"{name} needs one entry for each logit row")
