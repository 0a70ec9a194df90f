"""Turns lookup on for `generate`, `chat` and `serve`. The Python classes leave it off, as programs count steps."""

from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.executor.ranks import settle_backend


def with_default_speculation(args: EngineArgs) -> EngineArgs:
    if args.speculative_config is None and _is_exact(args):
        return args.replace(speculative_config={"method": "ngram"})
    return args


def _is_exact(args: EngineArgs) -> bool:
    """On torch a row's last bits depend on the step's other rows, so drafts could change a seeded answer."""
    try:
        return settle_backend(args.dist_config(), args.device)[0].backend == "native"
    # That is for the load to report, if there is one.
    except ConfigError:
        return False
