"""What a model family in another package is built from. See docs/new-models.md."""

from treadle.models.config import read_config
from treadle.models.decoder import DecoderConfig, decoder_layer, decoder_model, gated_feed_forward, self_attention
from treadle.models.model import Model
from treadle.models.rope import read_rope
from treadle.ops import Ops

__all__ = [
    "DecoderConfig",
    "Model",
    "Ops",
    "decoder_layer",
    "decoder_model",
    "gated_feed_forward",
    "read_config",
    "read_rope",
    "self_attention",
]
