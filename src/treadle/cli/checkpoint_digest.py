"""The digest by which a results file knows its checkpoint.

It covers the bytes of files and nothing of Treadle's own, so an upgrade, a copy or a new download leaves it as it is.
Results files hold it, so neither the first two lists below nor the way it is made can change. Files that Treadle learnt
to read later get a second digest, which follows the first in pooling models and the few others that have them.
The vision encoder has a digest of its own, which only the results of lines with images hold.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from treadle.api.llm_engine import LLMEngine
from treadle.checkpoint import open_checkpoint, repository_of, tokenizer_repository_of
from treadle.checkpoint.hub.small_files import is_read
from treadle.checkpoint.sentence_transformers.modules import settings_files
from treadle.checkpoint.versions import FileVersion, content_hash, note_versions
from treadle.checkpoint.vision import open_named_mmproj
from treadle.cli.results_file import ADDITION, digest
from treadle.config import EngineArgs
from treadle.errors import CheckpointError
from treadle.executor.parameters import parameters_by_name
from treadle.executor.pooling_choice import choose_recipe
from treadle.models import build_model, with_overrides
from treadle.models.model import Stage

_MODEL_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_LATER_MODEL_FILES = ("quantize_config.json", "quant_config.json")
_LATER_TOKENIZER_FILES = ("tekken.json", "added_tokens.json", "vocab.txt")


def digest_as_loaded(engine: LLMEngine) -> str:
    """Of the weights that the engine answers with, even if their files have been replaced since."""
    mmproj_hash = engine.front_end.images.sight.named_mmproj_hash()
    return _digest(engine.args, engine.infer_engine.weight_file_hashes(), engine.front_end.pools, mmproj_hash)


def digest_on_disk(args: EngineArgs) -> str:
    """What `digest_as_loaded` would give, without a load."""
    checkpoint = open_checkpoint(repository_of(args))
    hf_config = with_overrides(checkpoint.config, args.hf_overrides)
    recipe = choose_recipe(checkpoint, hf_config, args)
    model = build_model(hf_config, pooling=recipe)
    _, files = checkpoint.open_tensors(parameters_by_name(Stage(model, range(len(model.layers)))))
    mmproj = open_named_mmproj(checkpoint, hf_config, args.mmproj).mmproj if args.mmproj else None
    mmproj_hash = content_hash(mmproj) if mmproj else None
    return _digest(args, [content_hash(file) for file in files], recipe is not None, mmproj_hash)


def digest_of_vision(args: EngineArgs) -> str:
    """Of the vision encoder's weights and the settings for images. It downloads them if they are not on disk."""
    from treadle.executor.vision_download import download_vision

    repository = repository_of(args)
    try:
        files = note_versions(download_vision(args))
        settings = repository.image_settings() if files and not repository.is_gguf else None
    # The engine then answers as a model that cannot see does.
    except CheckpointError:
        files, settings = [], None
    return digest(json.dumps([sorted(map(content_hash, files)), settings], sort_keys=True))


def with_adapters(checkpoint: str, files_by_name: Mapping[str, list[FileVersion]]) -> str:
    """Adapters go into the first digest, since that one always has to match."""
    if not files_by_name:
        return checkpoint
    first, separator, later = checkpoint.partition(ADDITION)
    hashes = {name: sorted(map(content_hash, files)) for name, files in files_by_name.items()}
    return digest(json.dumps([first, hashes], sort_keys=True)) + separator + later


def _digest(
    args: EngineArgs, weight_file_hashes: list[str], pools: bool = False, mmproj_hash: str | None = None
) -> str:
    repository, tokenizer_repository = repository_of(args), tokenizer_repository_of(args)
    # A GGUF file holds all this beside its weights.
    model = None if repository.is_gguf else repository.folder_with("config.json")
    tokenizer = None if tokenizer_repository.is_gguf else tokenizer_repository.tokenizer_folder()
    small_files = _hashes(model, _MODEL_FILES) | _hashes(tokenizer, _TOKENIZER_FILES)
    first = digest(json.dumps([sorted(set(weight_file_hashes)), small_files], sort_keys=True))
    later = _hashes(model, _LATER_MODEL_FILES, only_read=True)
    later |= _hashes(tokenizer, _LATER_TOKENIZER_FILES, only_read=True)
    if mmproj_hash:
        later["mmproj"] = mmproj_hash
    if model and pools:
        later |= {name: _hash(model / name) for name in settings_files(model) if (model / name).is_file()}
    # A first digest alone passes beside any second, so it would not show that modules.json has been added since.
    return first + ADDITION + digest(json.dumps(later, sort_keys=True)) if later or pools else first


def _hashes(folder: Path | None, patterns: tuple[str, ...], only_read: bool = False) -> dict[str, str]:
    """A file that is not read may be in one copy of a model and not in the next."""
    if folder is None:
        return {}
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    paths = [path for path in paths if not only_read or is_read(path.name, folder)]
    return {path.name: _hash(path) for path in paths}


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
