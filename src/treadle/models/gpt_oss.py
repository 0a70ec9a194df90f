"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import read_config
from treadle.models.decoder import (
    DecoderConfig,
    check_num_experts,
    decoder_layer,
    decoder_model,
    layer_window,
    self_attention,
)
from treadle.models.layers import DecoderLayer, Mixture, router, vector
from treadle.models.model import Model
from treadle.models.rope import read_rope, with_usual_rope
from treadle.ops import SWIGLU_LIMIT, SWIGLU_SLOPE, Experts, Linear
from treadle.weights import Source, Split, Weight

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(DecoderConfig):
    """gpt-oss's fields of config.json."""

    head_dim: int | None = 64
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    num_local_experts: int = 128
    num_experts_per_tok: int = 4
    swiglu_limit: float = SWIGLU_LIMIT
    swiglu_alpha: float = SWIGLU_SLOPE
    sliding_window: int | None = 128
    layer_types: list[str] | None = None


def _mixture(config: GptOssConfig, index: int) -> Mixture:
    name = f"model.layers.{index}.mlp"
    width = config.hidden_size
    inner = config.intermediate_size
    count = config.num_local_experts

    def stack(module: str, sections: tuple[int, ...], inputs: int, split: Split, *, gated: bool) -> Linear:
        # In a gated stack, the rows of the gate and of the up projection alternate.
        matrix = Source(f"{name}.experts.{module}", sections, transposed=True, interleaved=gated)
        bias = Source(f"{name}.experts.{module}_bias", sections, interleaved=gated)
        return Linear(
            weight=Weight((matrix,), inputs, split, gated=gated, num_experts=count),
            bias=Weight((bias,), split=split, gated=gated, num_experts=count),
        )

    experts = Experts(
        router=router(f"{name}.router", count, width, bias=True),
        up=stack("gate_up_proj", (inner, inner), width, Split("outputs"), gated=True),
        activation="clamped_swiglu",
        down=stack("down_proj", (width,), inner, Split("inputs"), gated=False),
        top_k=config.num_experts_per_tok,
        normalise=True,
    )
    return Mixture(experts)


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(GptOssConfig, hf_config)
    check_num_experts(config, config.num_local_experts, config.num_experts_per_tok)
    if (config.swiglu_limit, config.swiglu_alpha) != (SWIGLU_LIMIT, SWIGLU_SLOPE):
        raise CheckpointError(
            f"only a swiglu_limit of {SWIGLU_LIMIT} and a swiglu_alpha of {SWIGLU_SLOPE} are supported"
        )
    rope = read_rope({"rope_theta": 150000.0, **with_usual_rope(hf_config, _USUAL_ROPE)}, config.head_size)

    def layer(index: int) -> DecoderLayer:
        window = layer_window(config.sliding_window, config.layer_types, index, usually=index % 2 == 0)
        sinks = vector(f"model.layers.{index}.self_attn.sinks", config.num_attention_heads)
        attention = self_attention(config, index, rope, window=window, sinks=sinks)
        return decoder_layer(config, index, attention, _mixture(config, index))

    return decoder_model(config, layer)
