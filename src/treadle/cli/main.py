"""The `treadle` command. Generated text and vectors go to standard output, and all else to standard error."""

import io
import logging
import sys

import typer

from treadle.cli.bench import bench
from treadle.cli.cache import cache
from treadle.cli.chat import chat
from treadle.cli.embed import embed
from treadle.cli.generate import generate
from treadle.cli.list_flags import CommandWithLists
from treadle.cli.list_models import list_models
from treadle.cli.options import with_flags
from treadle.cli.pull import pull
from treadle.cli.run_batch import run_batch
from treadle.cli.serve import serve
from treadle.cli.show import show
from treadle.cli.tables import printable
from treadle.errors import TreadleError
from treadle.system import console
from treadle.version import __version__

_INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    # As in vLLM, --max_model_len is --max-model-len.
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)
for _command in (generate, chat, embed, serve, run_batch, bench):
    app.command(cls=CommandWithLists)(with_flags(_command))
app.command()(pull)
app.command("list")(list_models)
app.command(cls=CommandWithLists)(with_flags(show))
app.command()(cache)


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Fast, exact LLM inference on the CPU."""
    if context.invoked_subcommand is None:
        print(f"treadle {__version__}" if version else context.get_help())


def main() -> None:
    console.prepare_streams()
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    logger = logging.getLogger("treadle")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        # On Windows, Typer would expand the wildcards and variables in a prompt.
        sys.exit(app(standalone_mode=False, windows_expand_args=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(_INTERRUPTED)
    except typer.TyperException as error:
        message = getattr(error, "format_message", error.__str__)()
    except (TreadleError, OSError) as error:
        message = str(error)
    except MemoryError:
        message = "out of memory; try -q q4, or a smaller --kv-cache-memory-bytes"
    sys.exit("error: " + printable(" ".join(message.split())))
