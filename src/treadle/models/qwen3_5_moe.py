"""Qwen3.5 with a mixture of experts, and beside them a shared expert with a gate of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.models.config import read_config
from treadle.models.decoder import gated_feed_forward, stacked_experts
from treadle.models.layers import FeedForward, router
from treadle.models.model import Model
from treadle.models.qwen3_5 import Qwen35Config, hybrid_model
from treadle.ops import Experts, Linear, Ops, Rows


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen35Config):
    """Qwen3.5's fields of config.json, and those of its experts."""

    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512


@dataclass(frozen=True)
class SharedMixture:
    """A mixture of experts, plus a shared expert that every token passes through, weighted by its own gate."""

    experts: Experts
    shared: FeedForward
    shared_gate: Linear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        shared = ops.multiply(self.shared.partial(ops, rows), ops.linear(rows, self.shared_gate, "sigmoid"))
        return ops.all_reduce(ops.add(ops.experts(rows, self.experts), shared))


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(
        Qwen35MoeConfig, {**hf_config, "intermediate_size": hf_config.get("shared_expert_intermediate_size", 512)}
    )

    def mixture(index: int) -> SharedMixture:
        name = f"{config.layer_name(index)}.mlp"
        return SharedMixture(
            experts=stacked_experts(
                config,
                f"{name}.experts",
                f"{name}.gate",
                count=config.num_experts,
                top_k=config.num_experts_per_tok,
                inner=config.moe_intermediate_size,
            ),
            shared=gated_feed_forward(config, index, module="mlp.shared_expert"),
            shared_gate=router(f"{name}.shared_expert_gate", 1, config.hidden_size, bias=False),
        )

    return hybrid_model(config, hf_config, mixture)
