"""Gemma 3's text model: mostly windowed layers, and a norm after each sublayer as well as before."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.models.config import read_config
from treadle.models.decoder import (
    DecoderConfig,
    decoder_model,
    gated_feed_forward,
    layer_window,
    self_attention,
)
from treadle.models.layers import DecoderLayer
from treadle.models.model import Model
from treadle.models.rope import read_rope
from treadle.ops import Norm


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(DecoderConfig):
    """Gemma 3's fields of config.json. The multimodal checkpoints leave most of them to these defaults."""

    vocab_size: int = 262208
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 131072
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: int = 6
    layer_types: list[str] | None = None
    final_logit_softcapping: float | None = None
    # As EmbeddingGemma has it. Any other value than true is for settings.py to judge.
    use_bidirectional_attention: bool | str = False

    @property
    def window(self) -> int | None:
        """In a model that sees in both directions, half of the window lies on each side."""
        if self.sliding_window and self.use_bidirectional_attention is True:
            return max(1, self.sliding_window // 2)
        return self.sliding_window

    def norm(self, module: str, size: int | None = None) -> Norm:
        return replace(super().norm(module, size), offset=1.0)


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(Gemma3Config, {**hf_config, "hidden_act": hf_config.get("hidden_activation")})
    global_rope = read_rope({"rope_theta": 1e6, **hf_config}, config.head_size, "full_attention")
    local = {"rope_theta": hf_config.get("rope_local_base_freq"), "rope_scaling": None}
    local_rope = read_rope({**hf_config, **local}, config.head_size, "sliding_attention")

    def layer(index: int) -> DecoderLayer:
        name = f"model.layers.{index}"
        usually_windowed = (index + 1) % config.sliding_window_pattern != 0
        window = layer_window(config.window, config.layer_types, index, usually_windowed)
        rope = local_rope if window else global_rope
        scale = config.query_pre_attn_scalar**-0.5
        return DecoderLayer(
            attention_norm=config.norm(f"{name}.input_layernorm"),
            attention=self_attention(
                config, index, rope, window=window, scale=scale, head_norms=True, sees_whole_images=True
            ),
            feed_forward_norm=config.norm(f"{name}.pre_feedforward_layernorm"),
            feed_forward=gated_feed_forward(config, index),
            output_norms=(
                config.norm(f"{name}.post_attention_layernorm"),
                config.norm(f"{name}.post_feedforward_layernorm"),
            ),
        )

    model = decoder_model(config, layer)
    return replace(model, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)
