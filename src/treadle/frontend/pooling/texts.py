"""Turns a text, or a pair of them, into the ids that a pooling model reads. It cuts as sentence-transformers does."""

import copy
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Self

from treadle.text.framing import frame_of_pair, frame_of_text
from treadle.text.processor import Processor

# Of a long text, only a start is tokenised. That is first taken to need so many characters for each token.
_CHARACTERS_PER_TOKEN = 6
# A cut changes the tokens before it, but no more than so many. WordPiece's longest word has 100 characters.
_SPARE_TOKENS = 128
# The tokenizer takes up to 500 bytes for each character, so it is never given more than this, and 64 for each token.
_MOST_CHARACTERS = 1 << 18
_MOST_CHARACTERS_PER_TOKEN = 64
# A pair reads each of its two texts twice at most, so the query of one pair is still remembered at the next.
_NUM_REMEMBERED_READS = 4


class Pair(NamedTuple):
    """A query and a document, which a reranker reads together."""

    query: str
    document: str
    # For a decoder: the chat template that joins the two, if not the model's own.
    chat_template: str | None = None
    # What makes a document relevant, for a template that has a place for that.
    instruction: str | None = None


class Encoded(NamedTuple):
    """One input's ids, special tokens included."""

    token_ids: list[int]
    # The tokens from here on have the second type.
    second_text_start: int
    # How many tokens it had before it was cut. Of a very long text this is an estimate.
    full_length: int

    @property
    def is_truncated(self) -> bool:
        return self.full_length > len(self.token_ids)


class _Start(NamedTuple):
    """A text's first tokens, and about how many it has in all."""

    token_ids: list[int]
    full_length: int


class TextEncoder:
    """Each method returns at most `limit` ids, but always the special tokens."""

    def __init__(self, processor: Processor, lowers_case: bool) -> None:
        self._processor = processor
        self._lowers_case = lowers_case
        # Tokens such as [SEP] are found before a text is lowered. The last choice never matches.
        added = processor.get_tokenizer().codec.added_tokens.values() if lowers_case else ()
        choices = [*(re.escape(token.content) for token in added if not token.normalized), "(?!)"]
        self._unnormalised = re.compile(f"({'|'.join(choices)})")
        self._frame = frame_of_text(processor.get_tokenizer())
        self._pair_frame = frame_of_pair(processor.get_tokenizer())

    def for_one_call(self) -> Self:
        """A copy that remembers its latest texts, so that a query is tokenised once for all its documents."""
        encoder = copy.copy(self)
        encoder._start_of = lru_cache(_NUM_REMEMBERED_READS)(self._start_of)  # type: ignore[method-assign]  # noqa: SLF001
        return encoder

    def text(self, text: str, limit: int) -> Encoded:
        frame = self._frame
        start = self._start_of(text, limit)
        token_ids = [*frame.opening, *start.token_ids[: max(0, limit - frame.size)], *frame.closing]
        return Encoded(token_ids, len(token_ids), start.full_length + frame.size)

    def ids(self, token_ids: list[int], limit: int) -> Encoded:
        """The caller has added any special tokens. Those that close the text stay when it is cut."""
        closing = self._frame.closing
        kept = token_ids[:limit]
        if len(token_ids) > limit > len(closing) > 0 and tuple(token_ids[-len(closing) :]) == closing:
            kept[-len(closing) :] = closing
        return Encoded(kept, len(kept), len(token_ids))

    def pair(self, pair: Pair, limit: int) -> Encoded:
        frame = self._pair_frame
        room = max(0, limit - frame.size)
        query, document = self._start_of(pair.query, limit), self._start_of(pair.document, limit)
        if room % 2 and min(query.full_length, document.full_length) > limit:
            # An estimate cannot say which is the longer, and gets the odd token.
            query, document = (self._start_of(text, limit, reads_all=True) for text in (pair.query, pair.document))
        query_length, document_length = _longest_first(query.full_length, document.full_length, room)
        first = [*frame.opening, *query.token_ids[:query_length]]
        token_ids = [*first, *frame.between, *document.token_ids[:document_length], *frame.closing]
        second_start = len(token_ids) if frame.first_type_between is None else len(first) + frame.first_type_between
        return Encoded(token_ids, second_start, query.full_length + document.full_length + frame.size)

    def shortened(self, text: str, limit: int) -> str | None:
        """The text of the first `limit` tokens, if there are more."""
        start = self._start_of(text, limit)
        return self._processor.get_tokenizer().decode(start.token_ids[:limit]) if start.full_length > limit else None

    def num_prompt_tokens(self, prompt: str, limit: int) -> int:
        """Of a text that starts with this prompt, the tokens up to the prompt's end."""
        return len(self._frame.opening) + len(self._start_of(prompt, limit).token_ids)

    def _start_of(self, text: str, limit: int, reads_all: bool = False) -> _Start:
        return start_of(text, limit, self._tokenise, reads_all)

    def _tokenise(self, text: str) -> list[int]:
        if self._lowers_case:
            parts = self._unnormalised.split(text)
            parts[::2] = map(lowered, parts[::2])
            text = "".join(parts)
        return list(self._processor(text, add_special_tokens=False)["input_ids"])


def lowered(text: str) -> str:
    """Letter by letter, as the tokenizers library does it. Python has another sigma for the end of a word."""
    return text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}").lower()


def most_characters(limit: int) -> int:
    """No more of a text is ever read."""
    return _MOST_CHARACTERS + (limit + _SPARE_TOKENS) * _MOST_CHARACTERS_PER_TOKEN


def start_of(text: str, limit: int, tokenise: Callable[[str], list[int]], reads_all: bool = False) -> _Start:
    """At least the first `limit` tokens, as the whole text would have them."""
    num_wanted = limit + _SPARE_TOKENS
    most = most_characters(limit)
    size = most if reads_all else num_wanted * _CHARACTERS_PER_TOKEN
    while True:
        token_ids = tokenise(text[:size])
        if size >= len(text):
            return _Start(token_ids, len(token_ids))
        if len(token_ids) >= num_wanted or size == most:
            return _Start(token_ids, max(limit + 1, len(token_ids) * len(text) // size))
        size = min(4 * size, most)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep. The longer is cut first, and has the odd token if both are cut."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
