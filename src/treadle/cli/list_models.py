"""`treadle list`"""

import json
import logging
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.tables import age_text, print_table, size_text

if TYPE_CHECKING:
    from treadle.cli.on_disk.entry import Entry

_ADVICE = {
    "incomplete": "`treadle pull NAME` completes a model from the Hub",
    "unsupported": "`treadle show NAME` says why a model cannot run",
    "damaged": "--json has each model's fault and path",
}


def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with paths and the causes of faults.")] = False,
    download_dir: Annotated[str | None, typer.Option(help="Where Hub models are kept.")] = None,
) -> None:
    """List the models and adapters on this machine: those from the Hub, and Ollama's."""
    from treadle.cli.on_disk.hub import hub_entries
    from treadle.cli.on_disk.ollama import ollama_entries

    # What a load would remark on is of no use here.
    logging.disable(logging.WARNING)
    try:
        entries = [*hub_entries(download_dir), *ollama_entries()]
    finally:
        logging.disable(logging.NOTSET)
    entries.sort(key=lambda entry: (entry.status != "ready", entry.name.lower(), entry.revision or ""))
    if as_json:
        print(json.dumps(list(map(asdict, entries)), indent=2))
    elif not entries:
        print("no models yet; try `treadle pull HuggingFaceTB/SmolLM2-360M-Instruct`", file=sys.stderr)
    else:
        print_table([("NAME", "KIND", "SIZE", "MODIFIED", "STATUS"), *map(_row, entries)], numeric=(2,))
        sys.stdout.flush()
        for status, advice in _ADVICE.items():
            if any(entry.status == status for entry in entries):
                print(advice, file=sys.stderr)


def _row(entry: "Entry") -> tuple[str, ...]:
    name = f"{entry.name} --revision {entry.revision}" if entry.revision else entry.name
    age = age_text(entry.modified) if entry.modified else "-"
    return name, entry.kind or "-", size_text(entry.size_bytes), age, entry.status
