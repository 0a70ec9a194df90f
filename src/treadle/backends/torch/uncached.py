"""Attention and pooling over whole texts, in plain torch."""

import torch
from torch.nn import functional

from treadle.ops import AttentionSpec, PoolingMode

Tensor = torch.Tensor


def attend_within(queries: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec, biases: Tensor | None) -> Tensor:
    """For one text. The first three are [position, head, dimension], and `biases` is [bucket, head]."""
    # A mask has an entry for each pair of tokens, so a long text gets one only if it must.
    needs_mask = spec.window or spec.distance_bias
    mask = _mask(len(queries), spec, biases, queries.device) if needs_mask else None
    is_causal = not (needs_mask or spec.is_bidirectional)
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    attended = functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=is_causal, scale=spec.scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1)


def _mask(length: int, spec: AttentionSpec, biases: Tensor | None, device: torch.device) -> Tensor:
    furthest = (spec.window or length) - 1
    is_visible = torch.ones((length, length), dtype=torch.bool, device=device)
    is_visible.triu_(-furthest).tril_(furthest if spec.is_bidirectional else 0)
    if spec.distance_bias is None or biases is None:
        return is_visible
    positions = torch.arange(length, device=device)
    # How far each key lies after each query.
    distance = positions[None, :] - positions[:, None]
    buckets = torch.tensor(spec.distance_bias.buckets, device=device)
    reach = len(buckets) // 2
    return biases[buckets[distance.clamp(-reach, reach) + reach]].permute(2, 0, 1).where(is_visible, -torch.inf)


def pool(rows: Tensor, first_position: int, mode: PoolingMode) -> Tensor:
    """Makes one row of these, which start at that position of their text."""
    rows = rows.float()
    if mode in ("first", "last"):
        return rows[0 if mode == "first" else -1]
    if mode == "max":
        return rows.amax(0)
    if mode == "weighted_mean":
        weights = torch.arange(len(rows), device=rows.device) + first_position + 1.0
        return weights @ rows / weights.sum()
    return rows.sum(0) / float(len(rows) ** 0.5 if mode == "mean_sqrt_length" else len(rows))
