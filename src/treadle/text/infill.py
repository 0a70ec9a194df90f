"""Fill in the middle: a prompt with the text before a gap and the text after it, for a model that was trained so."""

from typing import NamedTuple

from treadle.errors import InvalidRequestError
from treadle.text.tokenizer import Tokenizer


class _Markers(NamedTuple):
    """The tokens of one way of writing such a prompt."""

    prefix: str
    suffix: str
    # Without one, the suffix comes first, and the model goes on from the end of the prefix.
    middle: str | None


_KNOWN_MARKERS = (
    # Qwen and CodeGemma.
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    # StarCoder and Granite.
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    # DeepSeek Coder.
    _Markers("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    # Codestral.
    _Markers("[PREFIX]", "[SUFFIX]", None),
)
# Beside its own end tokens, a model ends the middle with one of these, or by starting on another gap.
_ENDINGS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class Infill:
    """Writes one tokenizer's prompts for a gap."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        id_of = tokenizer.codec.token_to_id
        for markers in _KNOWN_MARKERS:
            tokens = [token for token in markers if token]
            if all(id_of(token) is not None for token in tokens):
                self._markers = markers
                self.stop_token_ids = [id_of(token) for token in (*tokens, *_ENDINGS) if id_of(token) is not None]
                return
        raise InvalidRequestError("suffix is not supported: this model has no fill-in-the-middle tokens", "suffix")

    def prompt(self, prefix: str, suffix: str) -> str:
        markers = self._markers
        if markers.middle is None:
            return markers.suffix + suffix + markers.prefix + prefix
        return markers.prefix + prefix + markers.suffix + suffix + markers.middle
