"""Turns a model's Markdown into HTML that runs nothing and fetches nothing."""

import functools
import time
from collections.abc import Sequence
from html import escape
from typing import Any

import pygments
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from treadle.server.errors import ApiError

MAX_CPU_SECONDS = 2.0
MAX_HIGHLIGHT_SECONDS = 0.5
# A lexer's regular expressions cannot be interrupted, and some take quadratic time. Larger code is left plain.
MAX_HIGHLIGHTED_CHARACTERS = 16_384
MAX_HIGHLIGHTED_LINE = 500

# For any other name, Pygments would search all installed packages for a plugin.
_LANGUAGES = {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}
_FORMATTER = HtmlFormatter(nowrap=True)


def to_html(text: str) -> str:
    html: str = _PARSER.render(text, {"deadline": time.thread_time() + MAX_CPU_SECONDS})
    return html


def _check_time(state: Any, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it before every block and every span."""
    if time.thread_time() > state.env["deadline"]:
        raise ApiError(400, f"text takes more than {MAX_CPU_SECONDS:g} seconds to render", "text")
    return False


# An answer is rendered again and again as it grows, and only its last block changes.
@functools.lru_cache(maxsize=32)
def _highlighted(code: str, language: str) -> str:
    lexer = get_lexer_by_name(language, stripnl=False)
    tokens, deadline = [], time.thread_time() + MAX_HIGHLIGHT_SECONDS
    for token in lexer.get_tokens(code):
        if time.thread_time() > deadline:
            return escape(code)
        tokens.append(token)
    return pygments.format(tokens, _FORMATTER)


def _can_highlight(code: str, language: str) -> bool:
    is_small = len(code) <= MAX_HIGHLIGHTED_CHARACTERS and max(map(len, code.split("\n"))) <= MAX_HIGHLIGHTED_LINE
    return is_small and language in _LANGUAGES


def _link(address: object) -> str:
    return f'<a href="{escape(str(address))}" target="_blank" rel="noopener noreferrer">'


class _Renderer(RendererHTML):
    """Each method writes the tokens of its name. What can scroll gets a `tabindex`, so that a keyboard reaches it."""

    def fence(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        code, language = tokens[idx].content, tokens[idx].info.strip().partition(" ")[0].lower()
        highlights = _can_highlight(code, language) and time.thread_time() < env["deadline"]
        html = _highlighted(code, language) if highlights else escape(code)
        caption = f"<figcaption>{escape(language)}</figcaption>"
        return f'<figure class="code">{caption}<pre tabindex="0"><code>{html}</code></pre></figure>'

    code_block = fence

    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        env["in_link"] = True
        address = str(tokens[idx].attrs["href"])
        return _link(address) + (escape(address) if tokens[idx + 1].type == "link_close" else "")

    def link_close(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        env["in_link"] = False
        return "</a>"

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """As a link, since fetching it would tell its host whatever the model wrote into the address."""
        address = tokens[idx].attrs["src"]
        label = escape(f"Image: {tokens[idx].content or address}")
        return label if env.get("in_link") else f"{_link(address)}{label}</a>"

    def table_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return '<table tabindex="0">'

    def td_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """The page's policy forbids the `style` by which a cell is usually aligned."""
        side = str(tokens[idx].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} class="{side}">'

    th_open = td_open


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True, "maxNesting": 40}, renderer_cls=_Renderer)
        # A definition would vanish from the answer, and each use of it would repeat an address of any length.
        self.disable("reference")
        self.block.ruler.before("table", "time", _check_time)
        self.inline.ruler.before("text", "time", _check_time)

    def validateLink(self, url: str) -> bool:
        """Any other link stays the text that the model wrote."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


_PARSER = _Parser()
