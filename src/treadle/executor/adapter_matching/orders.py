"""Either kind of adapter applies to either kind of base. This undoes what GGUF does to the names and rows of each."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from treadle.checkpoint.adapters.stored import StoredUpdate
from treadle.checkpoint.unread import is_for_a_shared_cache
from treadle.executor.adapter_matching.targets import OtherBaseError, Targets
from treadle.models.model import find_all
from treadle.ops import AttentionSpec, DeltaSpec

_GGUF_EXPERTS = re.compile(r"blk\.(?P<layer>\d+)\.ffn_(?P<part>gate|up|down|gate_up)_exps\.weight")
_DELTA_PROJECTION = re.compile(r"\.linear_attn\.(?:in_proj_(?P<input>qkv|z|a|b)|out_proj)\.weight$")


def in_model_terms(updates: Iterable[StoredUpdate], architecture: str | None, targets: Targets) -> list[StoredUpdate]:
    """`architecture` is that of a GGUF adapter, or None for PEFT's."""
    if architecture:
        updates = _from_gguf(updates, architecture, targets)
    delta = next(find_all(DeltaSpec, targets.model.layers), None)
    if delta is None or delta.tiled == bool(architecture):
        return list(updates)
    return [_with_value_heads_reordered(update, delta) for update in updates]


def _from_gguf(updates: Iterable[StoredUpdate], architecture: str, targets: Targets) -> Iterator[StoredUpdate]:
    from treadle.checkpoint.gguf.finder import Finder

    model = targets.model
    head_size = next((spec.head_size for spec in find_all(AttentionSpec, model.layers)), None)
    finder = Finder({}, architecture, {"head_dim": head_size, "num_hidden_layers": len(model.layers)})
    sources = {each.source for each in targets.parameters.values() if not each.weight.num_experts}
    names = {finder.gguf_names(source.name)[0]: source for source in sources}
    for update in updates:
        name = update.tensor_name
        if found := _GGUF_EXPERTS.fullmatch(name):
            layer = f"model.layers.{found['layer']}"
            module = f"{layer}.experts" if targets.find(f"{layer}.experts.down_proj") else f"{layer}.mlp.experts"
            parts = found["part"].split("_")
            # GGUF never interleaves the two, even where safetensors do.
            for part, rows in zip(parts, np.array_split(update.expanding, len(parts), axis=-2), strict=True):
                yield update._replace(tensor_name=f"{module}.{part}_proj", expanding=rows)
        elif name == "output.weight":
            yield update._replace(tensor_name="lm_head.weight")
        elif source := names.get(name):
            # Any other number of rows is refused later.
            if len(update.expanding) == source.rows:
                update = update._replace(expanding=update.expanding[finder.row_order(source.name, range(source.rows))])
            yield update._replace(tensor_name=source.name)
        elif not is_for_a_shared_cache(name, names.__contains__):
            raise OtherBaseError(f"it updates {name}, which this model does not have")


def _with_value_heads_reordered(update: StoredUpdate, delta: DeltaSpec) -> StoredUpdate:
    """From grouped to tiled or back, whichever the model has. See `DeltaSpec.tiled`."""
    found = _DELTA_PROJECTION.search(update.tensor_name)
    if not found:
        return update
    grid = (delta.key_heads, delta.value_heads // delta.key_heads)
    size = 1 if found["input"] in ("a", "b") else delta.value_size
    skipped = 2 * delta.key_heads * delta.key_size if found["input"] == "qkv" else 0
    values = np.arange(delta.value_heads * size).reshape(*(grid if delta.tiled else grid[::-1]), size)
    order = np.concatenate([np.arange(skipped), skipped + values.swapaxes(0, 1).ravel()])
    # Any other shape is refused later.
    if found["input"] and len(update.expanding) == len(order):
        return update._replace(expanding=update.expanding[order])
    if not found["input"] and update.reducing.shape[1] == len(order):
        return update._replace(reducing=update.reducing[:, order])
    return update
