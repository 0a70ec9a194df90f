"""The special tokens that a tokenizer puts around a text, or around and between two."""

from itertools import takewhile
from typing import NamedTuple

from treadle.text.codec import LibraryCodec
from treadle.text.tokenizer import Tokenizer

# Every vocabulary makes some token of this.
_SAMPLE = "a"


class Frame(NamedTuple):
    """Ids, by where they stand."""

    opening: tuple[int, ...]
    closing: tuple[int, ...]
    between: tuple[int, ...] = ()
    # How many of those between have the first text's token type. With None, the second text has that type too.
    first_type_between: int | None = None

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.between) + len(self.closing)


def frame_of_text(tokenizer: Tokenizer) -> Frame:
    bare = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    framed = tokenizer.encode(_SAMPLE)
    start = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
    return Frame(opening=tuple(framed[:start]), closing=tuple(framed[start + len(bare) :]))


def frame_of_pair(tokenizer: Tokenizer) -> Frame:
    """A vocabulary that does not come from the library knows no pairs, and frames each text by itself."""
    if not isinstance(tokenizer.codec, LibraryCodec):
        single = frame_of_text(tokenizer)
        return single._replace(between=single.closing + single.opening)
    backend = tokenizer.codec.backend
    sample = backend.encode(_SAMPLE, add_special_tokens=False)
    pair = backend.post_process(sample, sample)
    texts = [index for index, is_special in enumerate(pair.special_tokens_mask) if not is_special]
    if not texts:
        return frame_of_text(tokenizer)
    first_end, second_start = texts[0] + len(sample), texts[-1] + 1 - len(sample)
    types_between = pair.type_ids[first_end:second_start]
    num_first_type = len(list(takewhile(lambda token_type: token_type == 0, types_between)))
    return Frame(
        opening=tuple(pair.ids[: texts[0]]),
        closing=tuple(pair.ids[texts[-1] + 1 :]),
        between=tuple(pair.ids[first_end:second_start]),
        first_type_between=num_first_type if pair.type_ids[second_start] else None,
    )
