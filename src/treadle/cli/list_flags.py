"""vLLM's flags for lists take several values at once, as in `--allowed-media-domains a.com b.com`."""

from typing import Any

from typer.core import TyperCommand

from treadle.errors import ConfigError

_LIST_FLAGS = ("--allowed-media-domains", "--lora-modules")


class CommandWithLists(TyperCommand):
    """typer takes one value at a time, so the flag is repeated before each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        flag = None
        for index, word in enumerate(args):
            if word == "--":
                words += args[index:]
                break
            if word.startswith("-"):
                flag = word if word.replace("_", "-") in _LIST_FLAGS else None
            elif flag and words[-1] != flag:
                words.append(flag)
            words.append(word)
        rest = super().parse_args(ctx, words)
        # A second key would pass for a model's name, and so reach the Hub, the log and /v1/models.
        for word, after_value in zip(args, args[2:], strict=False):
            if word.replace("_", "-") == "--api-key" and after_value in (ctx.params.get("more_models") or ()):
                raise ConfigError("--api-key takes one key; further models go before it")
        return rest
