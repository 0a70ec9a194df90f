"""The inputs of a step that brings whole texts, as a model without a cache needs them."""

from collections.abc import Sequence

import numpy as np

from treadle.models.model import Model
from treadle.ops import ModelInputs


def whole_text_inputs(model: Model, texts: Sequence[Sequence[int]], second_starts: Sequence[int]) -> ModelInputs:
    """From its entry in `second_starts` on, a text's tokens have the second type."""
    token_ids = np.concatenate(texts, dtype=np.int32)
    lengths = np.array([len(text) for text in texts], np.int32)
    offsets = np.zeros(len(texts) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    places = np.arange(len(token_ids), dtype=np.int32) - offsets[:-1].repeat(lengths)

    positions = places
    if model.padding_id is not None:
        is_counted = token_ids != model.padding_id
        num_counted = np.cumsum(is_counted, dtype=np.int32)
        num_before_text = (num_counted - is_counted)[offsets[:-1]].repeat(lengths)
        positions = (num_counted - num_before_text) * is_counted + model.padding_id

    token_types = None
    if table := model.token_type_embedding:
        is_second = places >= np.repeat(second_starts, lengths)
        token_types = np.minimum(is_second, table.rows - 1, dtype=np.int32)

    return ModelInputs(
        input_ids=token_ids,
        position_ids=positions,
        past_kv_lengths=np.zeros(len(texts), np.int32),
        total_kv_lengths=lengths,
        input_offsets=offsets,
        cu_seqlens=offsets,
        token_type_ids=token_types,
    )
