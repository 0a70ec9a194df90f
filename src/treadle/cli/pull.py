"""`treadle pull`"""

import contextlib
import json
import logging
import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.checkpoint.hub.client import HubClient, HubError
from treadle.checkpoint.hub.fetch import SHORT_WAIT_SECONDS
from treadle.checkpoint.hub.resuming import resumable_downloads
from treadle.checkpoint.hub.snapshot import Snapshot, is_commit
from treadle.cli.download_progress import download_progress
from treadle.cli.json_flag import json_object
from treadle.cli.tables import printable, size_text
from treadle.config import EngineArgs
from treadle.errors import CheckpointError, ConfigError, TreadleError

if TYPE_CHECKING:
    from treadle.api.description import Description

logger = logging.getLogger("treadle")

# By a model's first ability among these, the command that runs it and what follows its name.
_COMMANDS = {
    "rerank": ["serve"],
    "classify": ["serve"],
    "embed": ["embed", "Some text"],
    "chat": ["chat"],
    "generate": ["generate", "Once upon a time"],
}


def pull(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Hub names of models or of LoRA adapters.")],
    update: Annotated[bool, typer.Option("--update", help="Move what is cached to the Hub's latest commit.")] = False,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    download_dir: Annotated[str | None, typer.Option(help="Where Hub models are kept.")] = None,
    hf_token: Annotated[str | None, typer.Option(help="A token for gated Hub models.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Fetch this model's tokenizer too.")] = None,
    mmproj: Annotated[str | None, typer.Option(help="The file of a GGUF model's vision encoder to fetch.")] = None,
    language_model_only: Annotated[
        bool, typer.Option("--language-model-only", help="Leave out the vision encoder.")
    ] = False,
    convert: Annotated[str | None, typer.Option(help="As it will be given to the engine.")] = None,
    hf_overrides: Annotated[
        dict[str, Any] | None, typer.Option(parser=json_object, metavar="JSON", help="The same.")
    ] = None,
) -> None:
    """Download models, with all that they need to start without a network."""
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    options = {
        "revision": revision,
        "download_dir": download_dir,
        "hf_token": hf_token,
        "tokenizer": tokenizer,
        "mmproj": mmproj,
        "language_model_only": language_model_only,
        "convert": convert,
        "hf_overrides": hf_overrides,
    }
    has_failed = False
    for args in [EngineArgs(name, **options) for name in dict.fromkeys(names)]:
        try:
            with resumable_downloads(download_progress):
                _pull(args, update)
        except (TreadleError, OSError) as error:
            has_failed = True
            about = f"{args.model}: " if len(names) > 1 else ""
            print(f"error: {about}{printable(' '.join(str(error).split()))}", file=sys.stderr)
    raise typer.Exit(int(has_failed))


def _pull(args: EngineArgs, update: bool) -> None:
    from treadle.checkpoint.adapters.telling import hub_of, names_an_adapter

    hub = hub_of(args)
    before = Snapshot.cached(hub.repository, hub.revision, hub.download_dir) if hub else None
    latest = hub.latest() if hub and update else None
    # The name goes on meaning the old commit until the new one is whole.
    pinned = args.replace(revision=latest[0].commit) if latest else args
    is_adapter = names_an_adapter(pinned)
    if is_adapter and args.revision:
        raise ConfigError("--revision is for models; an adapter's name always means its main branch")
    num_bytes, command = _fetch_adapter(pinned) if is_adapter else _fetch_model(pinned)
    if hub and latest:
        hub.adopt(*latest)
        if before and before != latest[0]:
            logger.info("moved from the commit %s to %s", before.commit[:10], latest[0].commit[:10])
    elif hub:
        _mention_newer_commit(hub, before)
    next_command = printable(shlex.join(["treadle", *command, *_flags(args)]))
    print(f"{args.model} is ready ({size_text(num_bytes)}). Next: {next_command}")


def _fetch_model(args: EngineArgs) -> tuple[int, list[str]]:
    """Returns the bytes of its weights, and the command that runs it."""
    from treadle.api.description import describe_model
    from treadle.api.survey import survey_engine
    from treadle.executor.vision_download import download_vision

    # This refuses what cannot run, before the long download.
    model = describe_model(args)
    if args.mmproj and "images" not in model.abilities:
        raise CheckpointError(f"--mmproj cannot be used: {'; '.join(model.notes) or 'no images are allowed'}")
    for note in model.notes:
        logger.warning("%s: %s", args.model, note)
    quantization = _flags_to_fit(model)
    paths = set(survey_engine(args).paths)
    if "images" in model.abilities:
        paths.update(download_vision(args))
    if "generate" in model.abilities:
        # A layer for multi-token prediction may have a shard of its own. Most models have no such layer.
        try:
            paths.update(survey_engine(args.replace(speculative_config={"method": "mtp"})).paths)
        except HubError:
            raise
        except (CheckpointError, ConfigError):
            pass
    command, *rest = next(words for ability, words in _COMMANDS.items() if ability in model.abilities)
    return sum(path.stat().st_size for path in paths), [command, args.model, *rest, *quantization]


def _flags_to_fit(model: "Description") -> list[str]:
    """A model that is too large is fetched all the same, since it may be for another machine."""
    need = next((need for need in model.memory if need.fits), None)
    if need is None:
        least = size_text(model.memory[-1].total_bytes)
        message = "%s needs at least %s for %d tokens, which is more memory than this machine has"
        logger.warning(message, model.name, least, model.memory_context)
    return ["-q", need.quantization] if need and need.quantization else []


def _fetch_adapter(args: EngineArgs) -> tuple[int, list[str]]:
    from treadle.checkpoint.adapters import adapter_files, read_adapter

    files = adapter_files(args.model, args, revision=args.revision or "main")
    try:
        base = read_adapter(files).origin.name
    except CheckpointError as error:
        raise CheckpointError(f"the adapter cannot be used: {error}") from None
    return sum(path.stat().st_size for path in files), ["chat", base or "MODEL", "--lora", args.model]


def _mention_newer_commit(hub: HubClient, cached: Snapshot | None) -> None:
    if cached and not is_commit(hub.revision):
        with contextlib.suppress(HubError):
            if hub.has_moved_from(cached, SHORT_WAIT_SECONDS):
                logger.info("the Hub has a newer commit of %s; --update would move to it", hub.repository)


def _flags(args: EngineArgs) -> list[str]:
    """Those without which a start would need other files. The token is a secret."""
    given = {name: getattr(args, name) for name in ("revision", "download_dir", "tokenizer", "mmproj")}
    given["convert"] = args.convert != EngineArgs.convert and args.convert
    given["hf_overrides"] = args.hf_overrides and json.dumps(args.hf_overrides)
    return [word for name, value in given.items() if value for word in (f"--{name.replace('_', '-')}", str(value))]
