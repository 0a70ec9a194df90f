"""Says what a model is, what it can do and what memory it takes. It neither reads nor downloads its weights."""

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.checkpoint import open_checkpoint, repository_of
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.hub.client import HubError
from treadle.checkpoint.hub.fetch import SHORT_WAIT_SECONDS
from treadle.checkpoint.hub.snapshot import Snapshot
from treadle.checkpoint.hub.weight_names import weight_names
from treadle.checkpoint.vision import open_named_mmproj, open_vision
from treadle.config import EngineArgs
from treadle.config.images import TEXT_ONLY
from treadle.errors import CheckpointError, InvalidRequestError
from treadle.executor.infer_engine import request_for
from treadle.executor.loader import LoadRequest
from treadle.executor.memory_needs import MemoryNeed, declared_types, memory_needs
from treadle.executor.parameters import parameters_by_name
from treadle.executor.survey import survey
from treadle.frontend.chat import ChatRenderer
from treadle.images.families import VISION_FAMILIES
from treadle.models import build_model
from treadle.models.model import Stage
from treadle.pooling_recipe import PoolingRecipe
from treadle.text.answers.dialects import marks_reasoning
from treadle.text.loading import load_tokenizer
from treadle.text.processor import make_processor
from treadle.text.tokenizer import Tokenizer

USUAL_CONTEXT = 8192
_PEEKED_BYTES = 1 << 14
# An entry of a safetensors header, as the library writes it.
_FLOAT_MATRIX = re.compile(rb'"dtype":"(BF16|F16|F32)","shape":\[\d+,')
_QUESTION = [{"role": "user", "content": "Hello"}]
_TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"type": "object"}}}


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    family: str
    # Those that the text model loads, and the vision encoder's.
    parameters: int
    vision_parameters: int
    context: int
    # Of generate, chat, tools, reasoning, images, embed, rerank and classify.
    abilities: list[str]
    embedding_width: int | None
    labels: list[str]
    # "safetensors" or "GGUF", and the types of its matrices, the commonest first.
    container: str
    stored_types: list[str]
    is_on_disk: bool
    # Of the text model's files of weights. None if they are not on disk, and the Hub does not answer.
    file_bytes: int | None
    # The types follow from config.json and the start of one header, since the files are not at hand.
    is_estimate: bool
    # The tokens that `memory` is for.
    memory_context: int
    memory: list[MemoryNeed]
    notes: list[str]


def describe_model(args: EngineArgs) -> Description:
    """Raises what a load would, as far as small files and headers show. A new model leaves nothing in the cache."""
    repository = repository_of(args)
    args = args.replace(quantization=None)
    if repository.is_local:
        return _describe(args)
    # Windows keeps a file that is still mapped, as it may be by an exception's frames.
    with tempfile.TemporaryDirectory(prefix="treadle-", ignore_cleanup_errors=True) as scratch:
        try:
            if repository.is_gguf:
                return _describe_hub_gguf(args, Path(scratch))
        except HubError as error:
            raise repository.with_hint(error) from None
        hub = repository.hub
        is_cached = Snapshot.cached(hub.repository, hub.revision, hub.download_dir)
        return _describe(args if is_cached else args.replace(download_dir=scratch))


def pooling_ability(recipe: PoolingRecipe) -> str:
    if recipe.task == "embed":
        return "embed"
    return "rerank" if len(recipe.labels) == 1 else "classify"


def _describe_hub_gguf(args: EngineArgs, scratch: Path) -> Description:
    from treadle.checkpoint.preview import preview_gguf

    is_path = bool(args.mmproj and Path(args.mmproj).expanduser().is_file())
    preview = preview_gguf(repository_of(args), scratch, None if is_path else args.mmproj)
    mmproj = args.mmproj if is_path else preview.mmproj if isinstance(preview.mmproj, Path) else None
    description = _describe(args.replace(model=str(preview.model), revision=None, mmproj=mmproj))
    notes = [f"it takes no images: {preview.mmproj}"] if preview.mmproj and not (mmproj or args.max_images == 0) else []
    return replace(description, name=args.model, is_on_disk=not preview.missing_bytes, notes=description.notes + notes)


def _describe(args: EngineArgs) -> Description:
    checkpoint = open_checkpoint(repository_of(args))
    request = request_for(checkpoint, args)
    demand = request.options.demand
    model = build_model(request.hf_config, demand.max_model_len, demand.with_predictor, demand.pooling)
    whole = Stage(model, range(len(model.layers)))

    file_bytes: int | None
    if local := _with_local_weights(request, whole):
        found = survey(local)
        stored_types, file_bytes = found.stored_types, sum(file.path.stat().st_size for file in found.files)
    else:
        assert isinstance(checkpoint, Repository)
        file_bytes, float_type = _weights_on_hub(checkpoint, whole)
        stored_types = declared_types(whole, request, float_type)

    abilities, notes = [], []
    tokenizer = load_tokenizer(args)
    if not model.pooler:
        abilities += ["generate", *_chat_abilities(args, request, tokenizer)]
        if tokenizer.chat_template is None:
            notes.append("it has no chat template; --tokenizer takes one from another model")
    vision = 0 if model.pooler else _vision_parameters(args, request, model.width)
    if isinstance(vision, str):
        notes.append(vision)
    elif vision:
        abilities.append("images")
    if demand.pooling:
        abilities.append(pooling_ability(demand.pooling))

    context = demand.max_model_len or min(model.max_positions, USUAL_CONTEXT)
    return Description(
        name=args.model,
        family=str(request.hf_config.get("model_type")),
        parameters=sum(weight.num_values for weight in whole.weights),
        vision_parameters=0 if isinstance(vision, str) else vision,
        context=model.max_positions,
        abilities=abilities,
        embedding_width=_embedding_width(whole, demand.pooling),
        labels=list(demand.pooling.labels) if demand.pooling and "classify" in abilities else [],
        container="safetensors" if isinstance(checkpoint, Repository) else "GGUF",
        stored_types=_by_share(whole, stored_types),
        is_on_disk=local is not None,
        file_bytes=file_bytes,
        is_estimate=local is None,
        memory_context=context,
        memory=memory_needs(whole, request, stored_types, context),
        notes=notes,
    )


def _with_local_weights(request: LoadRequest, whole: Stage) -> LoadRequest | None:
    """None if the Hub's cache lacks some. As a folder, a cached model cannot be led to download anything."""
    checkpoint = request.checkpoint
    if not isinstance(checkpoint, Repository) or checkpoint.is_local:
        return request
    folder = Repository(str(checkpoint.folder_with("config.json")))
    try:
        folder.weight_versions(parameters_by_name(whole))
    except CheckpointError:
        return None
    return replace(request, checkpoint=folder)


def _weights_on_hub(repository: Repository, whole: Stage) -> tuple[int | None, str | None]:
    """Their bytes, and the type of most of the first file's matrices of floats."""
    hub, folder = repository.hub, repository.folder_with("config.json")
    snapshot = Snapshot.holding(folder / "config.json", hub.repository, hub.download_dir)
    with contextlib.suppress(HubError):
        listing = hub.listing(snapshot, SHORT_WAIT_SECONDS)
        names = weight_names(hub.repository, folder, listing, parameters_by_name(whole))
        files = hub.remote_files(snapshot, names)
        types = Counter(name for file in files[:1] for name in _FLOAT_MATRIX.findall(file.beginning(_PEEKED_BYTES)))
        return sum(file.size for file in files), types.most_common(1)[0][0].decode() if types else None
    return None, None


def _chat_abilities(args: EngineArgs, request: LoadRequest, tokenizer: Tokenizer) -> list[str]:
    """A model has tools if its template shows them to it, and its way of writing calls is known."""
    if tokenizer.chat_template is None:
        return []
    renderer = ChatRenderer(make_processor(request.hf_config["model_type"], tokenizer), args.reasoning_parser, False)
    abilities = ["chat"]
    with contextlib.suppress(InvalidRequestError):
        if renderer.render(_QUESTION, tools=[_TOOL]).turn.calls:
            abilities.append("tools")
    with contextlib.suppress(InvalidRequestError):
        if marks_reasoning(tokenizer.get_chat_template(), args.reasoning_parser):
            abilities.append("reasoning")
    return abilities


def _vision_parameters(args: EngineArgs, request: LoadRequest, width: int) -> int | str:
    """0 for a model of text alone, or else why one that was made to see cannot."""
    checkpoint, config = request.checkpoint, request.hf_config
    if checkpoint is None or args.max_images == 0:
        return 0
    try:
        files = open_named_mmproj(checkpoint, config, args.mmproj) if args.mmproj else open_vision(checkpoint, config)
        if isinstance(files, str):
            # Most GGUF models that could go with an mmproj file never had one.
            is_text_only = files.startswith(TEXT_ONLY)
            return 0 if is_text_only else f"it takes no images: {files}"
        if not (family := VISION_FAMILIES.get(str(files.config.get("model_type")))):
            return "it takes no images: its vision encoder is not supported"
        return sum(weight.num_values for weight in family.build_tower(files.config, width).weights)
    except CheckpointError as error:
        return f"it takes no images: {error}"


def _embedding_width(whole: Stage, recipe: PoolingRecipe | None) -> int | None:
    if not (recipe and recipe.task == "embed" and whole.model.pooler):
        return None
    width = whole.model.pooler.width(whole.model.width)
    return min(width, recipe.max_dimensions or width)


def _by_share(whole: Stage, stored_types: Mapping[str, str]) -> list[str]:
    sizes: Counter[str] = Counter()
    for weight in whole.weights:
        for source in weight.sources:
            for name in stored_types.get(source.name, "").split("/"):
                sizes[name] += weight.num_values // len(weight.sources)
    return [name for name, _ in sizes.most_common() if name]
