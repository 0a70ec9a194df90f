"""The tokens of sequences that share a prompt."""

from array import array
from typing import Self, TypeAlias, overload

from treadle.ops import TokenIds


class ForkableIds:
    """The token ids of a sequence that will be forked.

    It reads like one array, but its copies share the prompt. A slice is an array of its own.
    """

    __slots__ = ("_generated", "_prompt")

    itemsize = array("i").itemsize

    def __init__(self, prompt: TokenIds, generated: "TokenIds | None" = None) -> None:
        self._prompt = prompt
        self._generated = generated or array("i")

    def __copy__(self) -> Self:
        return type(self)(self._prompt, self._generated[:])

    def __len__(self) -> int:
        return len(self._prompt) + len(self._generated)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> TokenIds: ...

    def __getitem__(self, index: int | slice) -> "int | TokenIds":
        """A slice has no step."""
        split = len(self._prompt)
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            return self._prompt[start:stop] + self._generated[max(0, start - split) : max(0, stop - split)]
        position = range(len(self))[index]
        return self._prompt[position] if position < split else self._generated[position - split]

    def append(self, token_id: int) -> None:
        self._generated.append(token_id)


# All the tokens of one sequence.
SequenceIds: TypeAlias = "TokenIds | ForkableIds"
