"""`treadle show`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.tables import count_text, print_table, size_text
from treadle.config import EngineArgs
from treadle.errors import CheckpointError
from treadle.executor import machine

if TYPE_CHECKING:
    from treadle.api.description import Description

_MAX_LABELS = 8
_FITS = {True: "yes", False: "no", None: "?"}


def show(args: EngineArgs, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Say what a model can do, and the memory that it needs. Its weights are not downloaded."""
    from treadle.api.description import describe_model
    from treadle.checkpoint.adapters.telling import names_an_adapter

    if names_an_adapter(args):
        _show_adapter(args, as_json)
        return
    model = describe_model(args)
    if as_json:
        print(json.dumps(asdict(model) | {"machine_bytes": machine.usable_memory()}, indent=2))
        return
    _print_facts(model)
    print()
    _print_memory(model)


def _print_facts(model: "Description") -> None:
    parameters = count_text(model.parameters)
    if model.vision_parameters:
        parameters += f", and {count_text(model.vision_parameters)} in its vision encoder"
    labels = ", ".join(model.labels[:_MAX_LABELS]) + (" and more" if model.labels[_MAX_LABELS:] else "")
    details = {"embed": f" ({model.embedding_width} dimensions)", "classify": f" ({labels})"}
    size = "" if model.file_bytes is None else f"{size_text(model.file_bytes)}, "
    place = "on disk" if model.is_on_disk else "not on disk yet"
    print_table(
        [
            ("Model", model.name),
            ("Family", model.family),
            ("Parameters", parameters),
            ("Context", f"{model.context:,} tokens"),
            ("Abilities", ", ".join(each + details.get(each, "") for each in model.abilities)),
            ("Stored as", f"{model.container}, {' + '.join(model.stored_types)}, {size}{place}"),
            *(("Note", note) for note in model.notes),
        ]
    )


def _print_memory(model: "Description") -> None:
    rows = [
        (
            f"-q {need.quantization}" if need.quantization else f"default ({need.weight_format})",
            size_text(need.weight_bytes),
            size_text(need.cache_bytes_per_1000_tokens) if need.cache_format else "none",
            size_text(need.total_bytes),
            _FITS[need.fits],
        )
        for need in model.memory
    ]
    total, fits = f"Total at {model.memory_context:,} tokens", f"Fits in {size_text(machine.usable_memory())}"
    print_table([("Format", "Weights", "Cache per 1,000 tokens", total, fits), *rows], numeric=(1, 2, 3))
    if model.vision_parameters:
        print("The vision encoder is loaded at the first image, and is not counted.")
    if model.is_estimate:
        print("These are estimates, since the weights are not on disk.")


def _show_adapter(args: EngineArgs, as_json: bool) -> None:
    from treadle.checkpoint.adapters import adapter_files, read_adapter
    from treadle.checkpoint.adapters.telling import hub_of

    try:
        files = adapter_files(args.model, args, may_download=False, revision=args.revision or "main")
    except CheckpointError:
        if hub_of(args):
            raise CheckpointError(
                f"{args.model} is an adapter that is not on disk; `treadle pull` fetches it"
            ) from None
        raise
    adapter = read_adapter(files)
    rank = max((update.reducing.shape[-2] for update in adapter.updates), default=0)
    file_bytes = sum(path.stat().st_size for path in files)
    if as_json:
        facts = {"name": args.model, "base_model": adapter.origin.name, "rank": rank, "file_bytes": file_bytes}
        print(json.dumps(facts, indent=2))
        return
    base = adapter.origin.name or "not named"
    print_table([("Adapter", args.model), ("Base model", base), ("Rank", str(rank)), ("Size", size_text(file_bytes))])
