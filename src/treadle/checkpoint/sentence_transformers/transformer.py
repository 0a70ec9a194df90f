"""Reads the first module, the Transformer: what it puts out, and how it takes in a text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from treadle.checkpoint.sentence_transformers.modules import TRANSFORMER_SETTINGS
from treadle.checkpoint.sentence_transformers.settings import Settings

Output = Literal["token_embeddings", "scores", "causal_logits"]

_OUTPUTS_BY_TASK: dict[str, Output] = {
    "feature-extraction": "token_embeddings",
    "sequence-classification": "scores",
    "text-generation": "causal_logits",
    "any-to-any": "causal_logits",
}
# How torch is to run the model, and where the files come from.
_HARMLESS_ARGUMENTS = (
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "add_pooling_layer", "use_cache"),
    *("trust_remote_code", "use_fast", "padding_side"),
)
# From here on, transformers takes a length to mean that there is no limit.
_UNLIMITED = 10**20


class Transformer(NamedTuple):
    """What its settings say."""

    output: Output
    max_length: int | None
    lowers_case: bool
    uses_chat_template: bool
    adds_generation_prompt: bool


def read_transformer(folder: Path, hf_config: Mapping[str, Any]) -> Transformer:
    paths = [folder / name for name in TRANSFORMER_SETTINGS]
    settings = Settings.read(next((path for path in paths if path.exists()), paths[0]))
    output = settings.choice("transformer_task", _OUTPUTS_BY_TASK) or "token_embeddings"
    settings.require("module_output_name", output)
    _check_modalities(settings, output)
    for name in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        settings.nested(name).refuse_others(*_HARMLESS_ARGUMENTS)
    # In the order in which they win.
    lengths = [
        _length_of_each_call(settings.nested("processing_kwargs")),
        _tokenizers_length(settings.nested("tokenizer_args")),
        _tokenizers_length(settings.nested("processor_kwargs")),
        settings.number("max_seq_length"),
        default_length(folder, hf_config),
    ]
    lowers_case = bool(settings.get("do_lower_case", bool))
    settings.refuse_others("unpad_inputs", "backend")
    uses_template = "message" in settings.nested("modality_config")
    adds_prompt = bool(settings.nested("processing_kwargs").nested("chat_template").get("add_generation_prompt", bool))
    return Transformer(output, next(filter(None, lengths), None), lowers_case, uses_template, adds_prompt)


def default_length(folder: Path, hf_config: Mapping[str, Any]) -> int | None:
    """Where the library cuts a text if its own files are silent."""
    tokenizer = Settings.read(folder / "tokenizer_config.json")
    tokenizer.require("truncation_side", "right")
    lengths = [
        tokenizer.number("model_max_length") or tokenizer.number("max_len"),
        hf_config.get("max_position_embeddings"),
    ]
    return min((each for each in lengths if isinstance(each, int) and 0 < each < _UNLIMITED), default=None)


def _check_modalities(settings: Settings, output: Output) -> None:
    """Only texts are ever given, so pictures and sound do not matter."""
    modalities = settings.nested("modality_config")
    if "modality_config" in settings and "text" not in modalities and "message" not in modalities:
        raise settings.unsupported("modality_config")
    # With this, the library puts every text into the chat template.
    if "message" in modalities and output == "token_embeddings":
        raise modalities.unsupported("message")
    for name in ("text", "message"):
        modality = modalities.nested(name)
        modality.require("method", "forward")
        field = "last_hidden_state" if output == "token_embeddings" else "logits"
        modality.require("method_output_name", field, [field])
        modality.refuse_others("format")


def _tokenizers_length(arguments: Settings) -> int | None:
    arguments.require("truncation_side", "right")
    length = arguments.number("model_max_length")
    arguments.refuse_others(*_HARMLESS_ARGUMENTS)
    return length


def _length_of_each_call(processing: Settings) -> int | None:
    lengths = []
    for name in ("common", "text"):
        arguments = processing.nested(name)
        arguments.require("truncation", True, "longest_first")
        arguments.require("add_special_tokens", True)
        lengths.append(arguments.number("max_length"))
        arguments.refuse_others("padding", "padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep")
    processing.nested("chat_template").refuse_others("add_generation_prompt")
    return next(filter(None, lengths), None)
