"""The keys of a GGUF file's architecture, and which of them were never read."""

from collections.abc import Mapping
from typing import Any

from treadle.errors import CheckpointError

# These do not change the logits of a text, or else the shapes of the tensors, which are checked, say the same.
_HARMLESS = {
    "attention.layer_norm_epsilon",
    "attention.value_length",
    "attention.value_length_swa",
    "dense_2_feat_in",
    "dense_2_feat_out",
    "dense_3_feat_in",
    "dense_3_feat_out",
    "embedding_length_out",
    "expert_shared_feed_forward_length",
    "pooling_type",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.section_order",
    "tensor_data_layout",
    "vocab_size",
}
_HARMLESS_GROUPS = ("audio.", "classifier.", "mm.", "vision.")
# The value at which a key changes nothing, where that is not zero or false.
_NEUTRAL = {
    "attention.causal": True,
    "embedding_scale": 1,
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "logit_scale": 1,
    "num_loops": 1,
    "residual_scale": 1,
    "rope.freq_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.mscale": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


def own_values(metadata: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    """The architecture's keys, without its name. Writers give a zero or an empty string for what a model lacks."""
    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    return {key: value for key, value in values.items() if value or value is False}


class Keys:
    """Gives values by key, and remembers which were asked for."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def pick(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """Takes keys by other names, and returns those that the file has under these names."""
        return {name: self.get(key) for name, key in keys.items() if key in self._values}

    def size(self, key: str, default: int | None = None) -> int:
        """For one that is computed with here. Any other is left for the family to check."""
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise CheckpointError(f"the GGUF file has no usable {key}")
        return value

    def ignore(self, *keys: str) -> None:
        """They count as read, whatever their values."""
        self._read.update(keys)

    def expect(self, key: str, value: Any) -> None:
        """The key counts as read only if it has this value."""
        if self._values.get(key) == value:
            self._read.add(key)

    def unread(self) -> dict[str, Any]:
        """Those that could change the arithmetic."""
        return {
            key: value
            for key, value in self._values.items()
            if key not in self._read and not _is_harmless(key) and value != _NEUTRAL.get(key, False)
        }


def _is_harmless(key: str) -> bool:
    return key in _HARMLESS or key.startswith(_HARMLESS_GROUPS) or key.endswith(("_token_id", "_token_index"))
