"""`treadle cache`"""

import contextlib
import json
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from treadle.checkpoint import versions
from treadle.cli.tables import print_table, size_text
from treadle.engine.disk_cache.folder import Folder
from treadle.executor import weight_cache


@dataclass(frozen=True)
class _Cache:
    name: str
    folder: Path
    # Only files that Treadle has written, since the folder may be anyone's.
    files: Callable[[], list[Path]]
    clear: Callable[[], None]

    def sizes(self) -> list[int]:
        sizes = []
        for path in self.files():
            # A running engine may be deleting it.
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    sizes.append(status.st_size)
        return sizes


def cache(
    action: Annotated[
        Literal["show", "clear"], typer.Argument(help="clear empties them. That is safe beside a running server.")
    ] = "show",
    prefix_cache_dir: Annotated[Path | None, typer.Option(help="Include the prefix cache in this folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show or clear Treadle's own caches. Models are not among them."""
    caches = [
        _Cache("packed weights", weight_cache.folder_of_weights(), weight_cache.saved_files, weight_cache.clear),
        _Cache("file hashes", versions.folder_of_records(), versions.records, versions.forget_hashes),
    ]
    if prefix_cache_dir:
        if not (parent := prefix_cache_dir.expanduser()).is_dir():
            raise typer.BadParameter(f"there is no folder {parent}", param_hint="--prefix-cache-dir")
        prefixes = Folder(parent, max_bytes=0)
        caches.append(_Cache("prefixes", prefixes.path, prefixes.pieces, prefixes.clear))
    freed = 0
    if action == "clear":
        for each in caches:
            if before := each.sizes():
                each.clear()
                freed += max(0, sum(before) - sum(each.sizes()))
    contents = [(each, each.sizes()) for each in caches]
    if as_json:
        facts = [
            {"name": each.name, "folder": str(each.folder), "files": len(sizes), "size_bytes": sum(sizes)}
            for each, sizes in contents
        ]
        print(json.dumps(facts, indent=2))
    elif action == "clear":
        print(f"cleared {size_text(freed)} of {', '.join(each.name for each in caches[:-1])} and {caches[-1].name}")
    else:
        rows = [(each.name, str(len(sizes)), size_text(sum(sizes)), str(each.folder)) for each, sizes in contents]
        print_table([("CACHE", "FILES", "SIZE", "FOLDER"), *rows], numeric=(1, 2))
