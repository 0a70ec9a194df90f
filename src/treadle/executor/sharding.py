"""Cuts a model into a stage for each rank: by layers for a pipeline, and by heads and columns for tensor parallelism.

A rank's shard is a `Model` too, with fewer heads and narrower weights.
"""

from dataclasses import fields, is_dataclass, replace
from itertools import accumulate, pairwise
from math import ceil
from typing import Any, NamedTuple

from treadle.config import DistConfig
from treadle.errors import ConfigError
from treadle.models.model import Model, Stage
from treadle.ops import AttentionSpec, DeltaSpec, Linear
from treadle.weights import GROUP_SIZE, Source, Weight

# The spec of a sublayer whose weights are cut between its heads.
HeadSpec = AttentionSpec | DeltaSpec


def split_model(model: Model, config: DistConfig) -> list[Stage]:
    """What each rank runs: first all ranks of the first pipeline stage, then those of the second, and so on."""
    num_ranks = config.tensor_parallel_size
    shards = [model] if num_ranks == 1 else [_Sharder(rank, num_ranks).shard(model) for rank in range(num_ranks)]
    layer_ranges = _layer_ranges(model, config.pipeline_parallel_size)
    return [Stage(shard, indices) for indices in layer_ranges for shard in shards]


def _layer_ranges(model: Model, num_stages: int) -> list[range]:
    """Evens out the weights, so a stage that also has the embedding or the head gets fewer layers."""
    if num_stages == 1:
        return [range(len(model.layers))]
    if model.predictor:
        raise ConfigError("speculative_config's method 'mtp' cannot go with pipeline_parallel_size")
    layers = [Stage(model, range(index, index + 1)) for index in range(len(model.layers))]
    num_separable = _num_separable(layers)
    if num_stages > num_separable:
        raise ConfigError(
            f"pipeline_parallel_size is {num_stages}, but the model has {num_separable} layers that can be set apart"
        )
    size_before = list(accumulate(_layer_sizes(layers), initial=0))
    starts = [0]
    for stage in range(1, num_stages):
        target = size_before[-1] * stage / num_stages
        # The stage before this one needs a layer, and so do this one and all after it.
        earliest = starts[-1] + 1
        latest = num_separable - (num_stages - stage)
        distances = {start: abs(size_before[start] - target) for start in range(earliest, latest + 1)}
        starts.append(min(distances, key=distances.__getitem__))
    return [range(start, stop) for start, stop in pairwise([*starts, len(layers)])]


def _num_separable(layers: list[Stage]) -> int:
    """A layer that reads another's cache must be on its stage, so all from the first such source on count as one."""
    owners: dict[AttentionSpec, int] = {}
    first_source = len(layers) - 1
    for index, layer in enumerate(layers):
        for spec in layer.attention_specs:
            owner = owners.setdefault(spec, index)
            if owner < index:
                first_source = min(first_source, owner)
    return first_source + 1


def _layer_sizes(layers: list[Stage]) -> list[int]:
    """How many values each layer adds to a stage. Weights that all layers use are on every stage, and do not count."""
    counted_roles = ("layer", "vocabulary", "positions")
    held = [{weight for weight in layer.weights if weight.role in counted_roles} for layer in layers]
    common = set.intersection(*held)
    return [sum(weight.num_values for weight in weights - common) for weights in held]


def _share(count: int, index: int, num_shares: int) -> range:
    """One of `num_shares` near-equal runs of range(count). The first is never the larger, as rank 0 also samples."""
    return range(count * index // num_shares, count * (index + 1) // num_shares)


def _scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)


def _shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


class _Heads(NamedTuple):
    """The attention heads that one rank keeps."""

    query: range
    kv: range


class _Sharder:
    """Copies a model's declaration, and keeps of each weight and spec only one tensor-parallel rank's share."""

    def __init__(self, rank: int, num_ranks: int) -> None:
        self._rank = rank
        self._num_ranks = num_ranks
        # What two layers share, such as a tied embedding or a cache, their shards must share too.
        self._shards: dict[Weight | AttentionSpec, Any] = {}

    def shard(self, node: Any, spec: HeadSpec | None = None) -> Any:
        """`node` is any part of a model. `spec` is that of the attention or the delta rule that it belongs to."""
        if isinstance(node, Weight):
            return self._shards.setdefault(node, self._shard_weight(node, spec))
        if isinstance(node, AttentionSpec):
            return self._shards.setdefault(node, self._shard_attention(node))
        if isinstance(node, tuple):
            return tuple(self.shard(child, spec) for child in node)
        if is_dataclass(node) and not isinstance(node, type):
            return self._shard_fields(node, spec)
        return node

    def _shard_fields(self, node: Any, spec: HeadSpec | None) -> Any:
        children = {declared.name: getattr(node, declared.name) for declared in fields(node)}
        # A spec governs the weights inside it, and those beside it in its sublayer.
        for candidate in (node, *children.values()):
            if isinstance(candidate, HeadSpec):
                spec = candidate
                break
        if isinstance(node, DeltaSpec):
            children["key_heads"] = len(self._delta_part(node.key_heads, node))
            children["value_heads"] = len(self._delta_part(node.value_heads, node))
        if isinstance(node, Linear) and node.weight.split and node.weight.split.axis == "inputs" and self._rank > 0:
            # The ranks' products are summed, and the bias must be in that sum only once.
            children["bias"] = None
        return replace(node, **{name: self.shard(child, spec) for name, child in children.items()})

    def _shard_attention(self, spec: AttentionSpec) -> AttentionSpec:
        heads = self._heads(spec)
        sinks = spec.sinks
        if sinks:
            sinks = replace(sinks, sources=(replace(sinks.sources[0], share=(heads.query,)),))
        bias = spec.distance_bias
        if bias:
            skipped = (heads.query.start, spec.heads - heads.query.stop)
            columns = replace(bias.table, inputs=len(heads.query), skipped_inputs=skipped)
            bias = replace(bias, table=self._shards.setdefault(bias.table, columns))
        return replace(
            spec,
            heads=len(heads.query),
            kv_heads=len(heads.kv),
            sinks=sinks,
            kv_source=self.shard(spec.kv_source),
            distance_bias=bias,
        )

    def _shard_weight(self, weight: Weight, spec: HeadSpec | None) -> Weight:
        if weight.split is None:
            return weight
        if not weight.split.kv_heads:
            # It is not cut between heads, even if it lies beside a spec.
            spec = None
        if weight.split.axis == "outputs":
            return replace(weight, sources=self._shard_sources(weight.sources, spec))
        if weight.inputs is None:
            return weight
        # The inputs of attention's output projection come from the query heads.
        kept = self._part(weight.inputs, spec, by_query_heads=True)
        return replace(weight, inputs=len(kept), skipped_inputs=(kept.start, weight.inputs - kept.stop))

    def _shard_sources(self, sources: tuple[Source, ...], spec: HeadSpec | None) -> tuple[Source, ...]:
        """Keeps a run of the rows of every section."""
        shards = []
        # `Ops.attention` takes the queries first. Every later section, in whichever tensor, is keys or values.
        is_first_section = True
        for source in sources:
            runs = []
            first_row = 0
            for size in source.sections:
                runs.append(_shifted(self._part(size, spec, by_query_heads=is_first_section), first_row))
                first_row += size
                is_first_section = False
            shards.append(replace(source, share=tuple(runs)))
        return tuple(shards)

    def _part(self, size: int, spec: HeadSpec | None, *, by_query_heads: bool) -> range:
        """This rank's run of `size` rows or columns. In attention, they belong to the query heads or the KV heads."""
        if spec is None:
            return self._plain_part(size)
        if isinstance(spec, DeltaSpec):
            return self._delta_part(size, spec)
        heads = self._heads(spec)
        if by_query_heads:
            return _scaled(heads.query, size // spec.heads)
        return _scaled(heads.kv, size // spec.kv_heads)

    def _plain_part(self, size: int) -> range:
        """Cuts fall between the groups in which weights are quantised."""
        num_groups = ceil(size / GROUP_SIZE)
        if num_groups < self._num_ranks:
            raise ConfigError(f"tensor_parallel_size={self._num_ranks} is too many for a layer that is {size} wide")
        part = _scaled(_share(num_groups, self._rank, self._num_ranks), GROUP_SIZE)
        return range(part.start, min(part.stop, size))

    def _delta_part(self, size: int, spec: DeltaSpec) -> range:
        """Cuts fall between key heads, each of which takes its value heads along."""
        if spec.tiled:
            raise ConfigError("tensor_parallel_size needs this model's safetensors, since GGUF reorders its heads")
        if self._num_ranks > spec.key_heads:
            raise ConfigError(
                f"tensor_parallel_size is {self._num_ranks}, but the model has {spec.key_heads} key heads"
            )
        return _scaled(_share(spec.key_heads, self._rank, self._num_ranks), size // spec.key_heads)

    def _heads(self, spec: AttentionSpec) -> _Heads:
        num_ranks = self._num_ranks
        if num_ranks > spec.heads:
            raise ConfigError(f"tensor_parallel_size is {num_ranks}, but the model has {spec.heads} attention heads")
        queries_per_kv_head = spec.heads // spec.kv_heads
        if num_ranks <= spec.kv_heads:
            kv_heads = _share(spec.kv_heads, self._rank, num_ranks)
            return _Heads(query=_scaled(kv_heads, queries_per_kv_head), kv=kv_heads)
        # There are more ranks than KV heads, so several ranks each keep a copy of one, and divide its query heads.
        ranks_by_kv_head = [_share(num_ranks, head, spec.kv_heads) for head in range(spec.kv_heads)]
        kv_head = next(head for head, ranks in enumerate(ranks_by_kv_head) if self._rank in ranks)
        ranks = ranks_by_kv_head[kv_head]
        queries = _share(queries_per_kv_head, ranks.index(self._rank), len(ranks))
        return _Heads(query=_shifted(queries, kv_head * queries_per_kv_head), kv=range(kv_head, kv_head + 1))
