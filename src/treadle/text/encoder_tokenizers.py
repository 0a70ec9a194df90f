"""Does what transformers' tokenizer classes for BERT and its relatives do.

Those take only the vocabulary from tokenizer.json, or from vocab.txt, and build the rest from tokenizer_config.json.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from treadle.checkpoint.files import read_json, read_text
from treadle.errors import CheckpointError

# Families whose tokenizers transformers always takes from tokenizer.json, such as ModernBERT, are not here.
_CLASSES_BY_MODEL_TYPE = {
    "bert": "Bert",
    "camembert": "Camembert",
    "distilbert": "DistilBert",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
_BERTS_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTAS_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}
_MASK_WITH_SPACE = {"content": "<mask>", "lstrip": True}
_DEFAULT_TOKENS: dict[str, Mapping[str, Any]] = {
    "Bert": _BERTS_TOKENS,
    "Camembert": {**_ROBERTAS_TOKENS, "mask_token": _MASK_WITH_SPACE},
    "DistilBert": _BERTS_TOKENS,
    "MPNet": {**_ROBERTAS_TOKENS, "unk_token": "[UNK]", "mask_token": _MASK_WITH_SPACE},
    "Roberta": _ROBERTAS_TOKENS,
    "XLMRoberta": _ROBERTAS_TOKENS,
}
_WORD_PIECE_CLASSES = ("Bert", "DistilBert", "MPNet")


def encoder_class(folder: Path, config: Mapping[str, Any]) -> str | None:
    """Which of those classes transformers would choose, if any. `config` is tokenizer_config.json."""
    model_config = read_json(folder / "config.json")
    usual = _CLASSES_BY_MODEL_TYPE.get(str(model_config.get("model_type")))
    if model_config and not usual and (folder / "tokenizer.json").exists():
        return None
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = str(declared).removesuffix("Fast").removesuffix("Tokenizer") if declared else usual
    return name if name in _DEFAULT_TOKENS else None


def default_tokens(name: str | None) -> dict[str, Any]:
    """By role, the special tokens that the class has unless the files name others."""
    return dict(_DEFAULT_TOKENS[name]) if name else {}


def read_word_pieces(path: Path, name: str | None) -> tokenizers.Tokenizer:
    """A piece's id is the number of its line. The result is of use once it has been through `rebuild`."""
    if name not in _WORD_PIECE_CLASSES:
        raise CheckpointError(
            f"{path.parent} has no tokenizer.json, and its vocab.txt can only be read for the tokenizer_class of BERT,"
            " DistilBERT or MPNet"
        )
    # Pieces may have characters in them at which `splitlines` would split.
    pieces = read_text(path).rstrip("\n").split("\n")
    backend = tokenizers.Tokenizer(models.WordPiece({piece.rstrip(): index for index, piece in enumerate(pieces)}))
    backend.decoder = decoders.WordPiece()
    return backend


def rebuild(backend: tokenizers.Tokenizer, name: str, config: Mapping[str, Any], tokens: Mapping[str, str]) -> None:
    """Sets how a text is normalised, split and framed. `tokens` are the special ones, by role."""

    def flag(key: str, default: bool | None) -> Any:
        value = config.get(key)
        if not isinstance(value, bool | None):
            raise CheckpointError(f"tokenizer_config.json has an unusable {key}: {value!r:.99}")
        return default if value is None else value

    def special(role: str) -> tuple[str, int]:
        token_id = backend.token_to_id(tokens.get(role, ""))
        if role not in tokens or token_id is None:
            raise CheckpointError(f"the tokenizer's vocabulary lacks its {role}")
        return tokens[role], token_id

    if name in _WORD_PIECE_CLASSES and isinstance(backend.model, models.WordPiece):
        unknown, _ = special("unk_token")
        if backend.model.token_to_id(unknown) is None:
            raise CheckpointError(f"the tokenizer's vocabulary lacks its unk_token, {unknown!r:.99}")
        backend.model.unk_token = unknown
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=flag("tokenize_chinese_chars", True),
            strip_accents=flag("strip_accents", None),
            lowercase=flag("do_lower_case", True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        if name == "MPNet":
            backend.post_processor = _framing_without_types(special("cls_token"), special("sep_token"))
        else:
            backend.post_processor = processors.BertProcessing(special("sep_token"), special("cls_token"))
    elif name == "Roberta" and isinstance(backend.model, models.BPE):
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=flag("add_prefix_space", False))
        backend.post_processor = _framing_without_types(special("cls_token"), special("sep_token"))
    elif name in ("Camembert", "XLMRoberta") and isinstance(backend.model, models.Unigram):
        stored = backend.normalizer
        steps = (
            [stored[index] for index in range(len(stored))] if isinstance(stored, normalizers.Sequence) else [stored]
        )
        backend.normalizer = normalizers.Sequence([each for each in steps if isinstance(each, normalizers.Precompiled)])
        metaspace = pre_tokenizers.Metaspace(prepend_scheme="always" if flag("add_prefix_space", True) else "never")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), metaspace])
        backend.post_processor = _framing_without_types(special("bos_token"), special("eos_token"))


def _framing_without_types(opening: tuple[str, int], closing: tuple[str, int]) -> processors.PostProcessor:
    return processors.RobertaProcessing(closing, opening, trim_offsets=False, add_prefix_space=False)
