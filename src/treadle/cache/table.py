"""A sequence's hold on the KV cache, and what every kind of cache offers the scheduler."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from treadle.cache.scores import Scores
from treadle.ops import TokenIds

# (source, target): a block to copy before the step runs.
BlockCopy = tuple[int, int]


NO_SLOT = -1


@dataclass(slots=True)
class StateHold:
    """A sequence's slots for the state of its recurrent layers."""

    # The state after the computed tokens, and the state that the step in flight starts from.
    slot: int = NO_SLOT
    past: int = NO_SLOT
    after_drafts: int = NO_SLOT
    num_drafts: int = 0
    # What a snapshot of `slot` would be found by, and whether it is one.
    key: Hashable = None
    is_snapshot: bool = False
    # Where snapshots are due: at the end of the blocks that were found, and of the last turn in the prompt.
    parting: int = 0
    history_end: int = 0
    is_fork: bool = False


class BlockTable:
    __slots__ = ("blocks", "num_evicted", "num_found", "num_gone", "num_tokens", "scores", "state", "window_blocks")

    def __init__(self) -> None:
        self.blocks = array("i")
        # The tokens that are computed, counting those of the step in flight but not its drafts.
        self.num_tokens = 0
        # The leading blocks that were found complete. With a window or a state they may reach past `num_tokens`.
        self.num_found = 0
        # The blocks of the layers with a window. The first `num_gone` have left it, and are -1.
        self.window_blocks = array("i")
        self.num_gone = 0
        # Only a sequence that evicts has scores.
        self.scores: Scores | None = None
        self.num_evicted = 0
        self.state: StateHold | None = None


class Cache(Protocol):
    """Tables share only under an equal `scope`."""

    block_size: int
    num_blocks: int

    @property
    def usage(self) -> float:
        """The share of the blocks that sequences hold."""

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        """Extends the table, up to `limit` tokens, with what is already cached."""

    def can_hold(self, wanted: Sequence[tuple[BlockTable, int]], takeable: Iterable[BlockTable]) -> bool:
        """Whether the tables could all grow to these lengths, with the free blocks and those of `takeable`."""

    def has_room_for_a_token_each(self, tables: Sequence[BlockTable]) -> bool: ...

    def room_for(self, table: BlockTable) -> int:
        """How many more tokens the table could take."""

    def shorter_chunk(self, table: BlockTable, count: int) -> int:
        """Fewer tokens than `count`, if the table has to stop on the way."""
        return count

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> list[BlockCopy]:
        """Makes room for the next `count` tokens, which the coming step must compute."""

    def hold_drafts(self, table: BlockTable, count: int) -> int:
        """After `extend`, makes room for as many drafts as are free, up to `count`. Nobody else can find them."""

    def settle(self, table: BlockTable) -> None:
        """After a step, gives back what no later token will need."""
        return

    def keep_drafts(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> None:
        """After `settle`: the first `count` drafts were right and are now tokens. The others' room is given back."""

    def fork(self, table: BlockTable) -> BlockTable: ...

    def owns_tail(self, table: BlockTable) -> bool:
        """Whether dropping the table's last block would free it."""

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        """Gives up all but the first `num_blocks` blocks, or more if it could not go on from those."""
