"""Finds control tokens in a text, and tokenises those that carry a mark as ordinary characters."""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable

import tokenizers

# Stands inside a control token that is meant as text, so that neither a template nor the tokenizer finds the token.
# Digits pass unchanged through a template's filters. Nobody can guess these, and as only the first is a 9, digits
# beside the mark cannot shift it.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(31))

# A name between signs, such as <think>, [ARGS] or <|"|>.
_MARKUP = re.compile(r"[^\w\s].*[\w|].*[^\w\s]")
# Gemma's vocabulary has these as added tokens, and its models learnt them from web pages.
_HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|head|header|hr|html|i|iframe|img|li|ol|p|pre|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def control_tokens_among(added_tokens: Collection[tokenizers.AddedToken]) -> list[str]:
    """Those that mark structure. Some that do, such as Qwen's <think>, are not flagged as special."""
    special = {token.content for token in added_tokens if token.special}

    def is_control(text: str) -> bool:
        # Phi-3 flags <s> and not </s>, which is no more HTML for that.
        is_html = _HTML_TAG.fullmatch(text) and text.replace("/", "") not in special
        return text in special or bool(_MARKUP.fullmatch(text) and not is_html)

    # There is no room for a mark inside one character.
    return [token.content for token in added_tokens if len(token.content) > 1 and is_control(token.content)]


def _longest_of(texts: list[str]) -> str:
    """A pattern for these sorted texts. It branches as a trie does, since a vocabulary may have thousands of them."""
    if len(texts) == 1:
        return re.escape(texts[0])
    # Branches that go on alike, as those of <unused0> to <unused6241> do, become one. That is quicker to compile.
    initials_by_rest: dict[str, str] = {}
    for initial, group in itertools.groupby(filter(None, texts), key=lambda text: text[0]):
        members = list(group)
        # They are sorted, so all begin with what the first and the last have in common.
        shared = members[0]
        while not members[-1].startswith(shared):
            shared = shared[:-1]
        rest = re.escape(shared[1:]) + _longest_of([member.removeprefix(shared) for member in members])
        initials_by_rest[rest] = initials_by_rest.get(rest, "") + re.escape(initial)
    if not initials_by_rest:
        return ""
    branches = "|".join(f"[{initials}]{rest}" for rest, initials in initials_by_rest.items())
    return f"(?:{branches})" + ("?" if "" in texts else "")


class Markers:
    """A set of markers, and the means to find them in a text and to mark them as plain text."""

    def __init__(self, markers: Iterable[str]) -> None:
        self.texts = frozenset(markers)
        self.pattern = re.compile(_longest_of(sorted(self.texts)) or "(?!)")
        self._initials = {marker[0] for marker in self.texts}
        self._beginnings = {marker[:length] for marker in self.texts for length in range(1, len(marker))}

    def mark(self, text: str) -> str:
        """Puts `MARK` after the first character of each marker, and of a marker's beginning that ends the text.

        What a template writes next could complete that beginning.
        """
        last_starts = [start for initial in self._initials if (start := text.rfind(initial)) >= 0]
        if not last_starts:
            return text
        starts = {start for start in last_starts if text[start:].rstrip() in self._beginnings}
        # One marker may begin inside another, so each search goes on from the next character.
        position = 0
        while found := self.pattern.search(text, position):
            starts.add(found.start())
            position = found.start() + 1
        cuts = [0, *(start + 1 for start in sorted(starts)), len(text)]
        return MARK.join(text[begin:end] for begin, end in itertools.pairwise(cuts))


class MarkedTextEncoder:
    """A twin of a tokenizer that knows the control tokens only under secret spellings.

    The tokens without a mark are given those spellings, and the twin reads all others as the text that they are. It
    shares the original's vocabulary, and neither is ever changed, so any thread may use both.
    """

    def __init__(self, original: tokenizers.Tokenizer, control_tokens: Markers, unknown_id: int | None) -> None:
        self._control_tokens = control_tokens
        self._twin = tokenizers.Tokenizer(original.model)
        self._twin.normalizer = original.normalizer
        self._twin.pre_tokenizer = original.pre_tokenizer
        self._spellings: dict[str, str] = {}
        # What stands for each id of the twin's that is not the same in the original.
        self._original_ids: dict[int, list[int]] = {}

        secret = secrets.token_hex(16)
        added = original.get_added_tokens_decoder()
        for token_id, token in list(added.items()):
            if token.content not in control_tokens.texts:
                continue
            spelling = self._spellings[token.content] = f"<{secret}:{token_id}>"
            added[token_id] = tokenizers.AddedToken(
                spelling, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            # A vocabulary's own merges may arrive at a control token, which then has to be spelt out.
            if token_id != unknown_id and original.model.token_to_id(token.content) == token_id:
                pieces = itertools.chain.from_iterable(map(original.model.tokenize, token.content))
                self._original_ids[token_id] = [piece.id for piece in pieces]
        self._twin.add_tokens(list(added.values()))
        twin_ids = {token.content: twin_id for twin_id, token in self._twin.get_added_tokens_decoder().items()}
        self._original_ids |= {twin_ids[token.content]: [token_id] for token_id, token in added.items()}

    def encode(self, marked_text: str, keeps_tokens: bool = False) -> tokenizers.Encoding:
        """The result has the twin's ids, which `original_ids` translates, and with `keeps_tokens` their texts too."""
        respelt = self._control_tokens.pattern.sub(lambda found: self._spellings[found[0]], marked_text)
        encode = self._twin.encode_batch if keeps_tokens else self._twin.encode_batch_fast
        (encoding,) = encode([respelt.replace(MARK, "")], add_special_tokens=False)
        return encoding

    def original_ids(self, encoding: tokenizers.Encoding) -> list[int]:
        """Tokens that the original's post-processor has put around the text, such as BOS, stay as they are."""
        token_ids: list[int] = []
        for token_id, is_around in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            token_ids += [token_id] if is_around else self._original_ids.get(token_id, [token_id])
        return token_ids
