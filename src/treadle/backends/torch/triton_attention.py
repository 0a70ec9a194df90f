"""Paged attention for CUDA. A program takes one tile of rows and the query heads of one KV head."""

from typing import Any

import torch
import triton
import triton.language as tl

from treadle.backends.torch.step import NO_WINDOW, Step
from treadle.ops import AttentionSpec

TILE_ROWS = 16
# The least size of a matrix product's side on tensor cores.
_LEAST_SIDE = 16
# The most positions that the kernel's loop reads at a time, and the most bytes of their keys. With as many bytes of
# values, that keeps the pipelined loads within shared memory.
_MOST_POSITIONS = 64
_MOST_KEY_BYTES = 16 << 10


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["tiles", "block_tables"])  # type: ignore[untyped-decorator]
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.int32,
    scale: tl.float32,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    # The query heads that share a KV head. Each is a "member" of that group.
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    HIDES_FIRST: tl.constexpr,
    # The sides of the tiles in registers, all powers of two.
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    DIMENSIONS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    # A row of `Tiles.table`, which has four columns.
    tile = tiles + 4 * tl.program_id(0)
    sequence = tl.load(tile)
    first_row = tl.load(tile + 1)
    num_rows = tl.load(tile + 2)
    past = tl.load(tile + 3)
    kv_head = tl.program_id(1)
    # Each lane is one query: one head of one row.
    lane = tl.arange(0, ROWS * MEMBERS)
    row = lane // MEMBERS
    member = tl.program_id(2) * MEMBERS + lane % MEMBERS
    dimension = tl.arange(0, DIMENSIONS)
    in_head = dimension[None, :] < HEAD_SIZE
    is_query = ((row < num_rows) & (member < GROUP))[:, None] & in_head
    query_heads = ((first_row + row).to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
    places = query_heads[:, None] * HEAD_SIZE + dimension[None, :]
    query = tl.load(queries + places, is_query, 0)

    # An online softmax: the top score so far, the sum of exp(score - top), and the values weighted likewise.
    # The top starts finite, since a row may see nothing of the first positions.
    top = tl.full([ROWS * MEMBERS], -1e30, tl.float32)
    total = tl.zeros([ROWS * MEMBERS], tl.float32)
    weighted = tl.zeros([ROWS * MEMBERS, DIMENSIONS], tl.float32)
    if HAS_SINKS:
        top = tl.load(sinks + kv_head * GROUP + member, member < GROUP, 0).to(tl.float32)
        total = total + 1
    for start in range(tl.maximum(0, past + 1 - WINDOW), past + num_rows, POSITIONS):
        position = start + tl.arange(0, POSITIONS)
        # Masked loads, since the slots past the end may hold NaN.
        is_cached = position < past + num_rows
        block = tl.load(block_tables + sequence * table_width + position // BLOCK_SIZE, is_cached, 0)
        slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
        cached = (slot * KV_HEADS + kv_head)[:, None] * HEAD_SIZE + dimension[None, :]
        key = tl.load(keys + cached, is_cached[:, None] & in_head, 0)
        value = tl.load(values + cached, is_cached[:, None] & in_head, 0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        distance = (past + tl.minimum(row, num_rows - 1))[:, None] - position[None, :]
        scores = tl.where((distance >= 0) & (distance < WINDOW), scores, float("-inf"))
        if HIDES_FIRST:
            scores = tl.where((position[None, :] > 0) | (distance == 0), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        rescale = tl.exp(top - new_top)
        weighted = weighted * rescale[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        top = new_top
    tl.store(output + places, (weighted / total[:, None]).to(output.dtype.element_ty), is_query)


def kernel_constants(spec: AttentionSpec, block_size: int, max_rows: int, element_bytes: int) -> dict[str, Any]:
    group = spec.heads // spec.kv_heads
    dimensions = max(_LEAST_SIDE, triton.next_power_of_2(spec.head_size))
    positions = max(_LEAST_SIDE, min(_MOST_POSITIONS, _MOST_KEY_BYTES // (dimensions * element_bytes)))
    return {
        "BLOCK_SIZE": block_size,
        "KV_HEADS": spec.kv_heads,
        "GROUP": group,
        "HEAD_SIZE": spec.head_size,
        "WINDOW": spec.window or NO_WINDOW,
        "HAS_SINKS": spec.sinks is not None,
        "HIDES_FIRST": spec.hides_first,
        "ROWS": max_rows,
        "MEMBERS": max(_LEAST_SIDE // max_rows, min(triton.next_power_of_2(group), positions // max_rows)),
        "DIMENSIONS": dimensions,
        "POSITIONS": positions,
    }


def attend(
    queries: torch.Tensor, cache: torch.Tensor, spec: AttentionSpec, step: Step, sinks: torch.Tensor | None
) -> torch.Tensor:
    """As `attention.attend`."""
    tables = step.paging(spec).block_tables
    keys, values = cache
    # The queries take the cache's type, for the products.
    limit = torch.finfo(cache.dtype).max
    narrowed = queries.float().clamp(-limit, limit).to(cache.dtype).contiguous()
    output = torch.empty_like(narrowed)
    for tiles in step.tiles:
        constants = kernel_constants(spec, step.block_size, tiles.max_rows, cache.element_size())
        grid = len(tiles.table), spec.kv_heads, triton.cdiv(constants["GROUP"], constants["MEMBERS"])
        attention_kernel[grid](
            narrowed,
            keys,
            values,
            output,
            # Without sinks the kernel still takes a pointer, which it does not read.
            output if sinks is None else sinks,
            tiles.table,
            tables,
            tables.shape[1],
            spec.scale,
            **constants,
        )
    return output.to(queries.dtype)
