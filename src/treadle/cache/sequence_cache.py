"""Keeps one sequence's tables in step."""

from typing import Self

from treadle.cache.blocks import BlockTable
from treadle.cache.disk import DiskTable
from treadle.cache.prefix import Prefix
from treadle.cache.recurrent import StateTable
from treadle.cache.table import BlockCopy, Table
from treadle.cache.token_ids import SequenceIds
from treadle.cache.windowed import WindowTable


class SequenceCache:
    """All that one sequence holds: a table for each kind of cache that the model has.

    The sequence can do only what every one of its tables can. In a step, the calls come in this order:
    `reuse_prefix`, `extend`, `hold_drafts`, then the model runs, then `settle` and `keep_drafts`.
    """

    __slots__ = ("disk", "full", "prefix", "state", "tables", "window")

    def __init__(
        self, full: BlockTable, window: WindowTable | None, state: StateTable | None, disk: DiskTable | None = None
    ) -> None:
        self.prefix: Prefix = full.prefix
        self.full = full
        self.window = window
        self.state = state
        self.disk = disk
        # `full` comes first, since it gives a new block the prefix id that the others' keys need.
        self.tables: list[Table] = [table for table in (full, window, state) if table is not None]

    @property
    def num_tokens(self) -> int:
        """The tokens that are computed, counting those of the step in flight but not its drafts."""
        return self.prefix.num_tokens

    @property
    def num_blocks(self) -> int:
        return len(self.full.blocks)

    @property
    def last_block(self) -> int:
        return self.full.blocks[-1]

    @property
    def owns_last_block(self) -> bool:
        """Whether dropping that block would free it."""
        return not self.full.pool.is_shared(self.last_block)

    def room(self) -> int:
        """How many more tokens it could take with what is free."""
        return min([table.room() for table in self.tables])

    def limit_chunk(self, count: int) -> int:
        """Returns `count`, or fewer if some table has to stop on the way."""
        if self.prefix.num_tokens < self.prefix.images_end:
            count = min(count, self.prefix.images_end - self.prefix.num_tokens)
        return min([table.limit_chunk(count) for table in self.tables])

    def reuse_prefix(self, limit: int) -> None:
        """Skips as many tokens as are cached, up to the position `limit`."""
        position = self.full.claim_prefix(limit)
        if self.state or self.prefix.images_end:
            # A snapshot, or the end of an image, may lie anywhere within the next block.
            position = min(limit, position + self.prefix.block_size - 1)
        position = self._common_resume_point(position)
        if position > self.prefix.num_tokens:
            for table in self.tables:
                table.resume(position)
            self.prefix.num_tokens = position
            if self.disk:
                self.disk.note_position()
        if self.state:
            self.state.plan_snapshots(limit)

    def extend(self, count: int) -> list[BlockCopy]:
        """Makes room for the next `count` tokens, which the coming step must compute."""
        end = self.prefix.num_tokens + count
        copies = []
        for table in self.tables:
            copies += table.extend(end)
        self.prefix.num_tokens = end
        return copies

    def hold_drafts(self, count: int) -> int:
        """Makes room for up to `count` draft tokens, out of what is free. Returns for how many."""
        count = min([count, *(table.room_for_drafts() for table in self.tables)])
        if count:
            for table in self.tables:
                table.hold_drafts(count)
        return count

    def settle(self) -> None:
        """After a step, gives back what no later token needs, and leaves a snapshot if one is due."""
        # First, since a window is about to give blocks back.
        if self.disk:
            self.disk.note_blocks()
        for table in self.tables:
            table.settle()
        is_lasting = self.state.is_snapshot if self.state else self.prefix.num_tokens == self.prefix.images_end
        if is_lasting or (self.state and self.state.should_publish):
            self._publish()
            if self.disk and is_lasting:
                self.disk.note_position()

    def keep_drafts(self, num_accepted: int) -> None:
        """The first `num_accepted` drafts are now tokens of the sequence. The room of the others is given back."""
        end = self.prefix.num_tokens + num_accepted
        for table in self.tables:
            table.keep_drafts(end)
        self.prefix.num_tokens = end
        self.settle()

    def fork(self, token_ids: SequenceIds) -> Self:
        """For a copy of the sequence, whose own array is `token_ids`. The two share all that is computed."""
        prefix = self.prefix.fork(token_ids)
        window = self.window.fork(prefix) if self.window else None
        state = self.state.fork(prefix) if self.state else None
        full = self.full.fork(prefix)
        return type(self)(full, window, state, self.disk.fork(full, window, state) if self.disk else None)

    def drop_last_block(self) -> None:
        """Gives up one block or, if some table could not go on from there, everything."""
        num_kept = self.num_blocks - 1
        if all(table.can_rewind_to(num_kept) for table in self.tables):
            self._truncate(num_kept)
        else:
            self.release()

    def rewind(self, token_ids: SequenceIds) -> None:
        """Passes to an earlier copy of the sequence, whose own array is `token_ids`, and gives up all that is later."""
        while self.num_tokens > len(token_ids):
            self.drop_last_block()
        self.prefix.token_ids = token_ids
        if self.disk:
            self.disk.forget_uncomputed()

    def release(self) -> None:
        """Gives up everything. What can be found stays cached until its room is needed."""
        if self.disk:
            self.disk.note_blocks()
        if self.state and self.state.should_publish_on_release:
            self._publish()
            if self.disk:
                self.disk.note_position()
        self._truncate(0)

    def _common_resume_point(self, position: int) -> int:
        """The furthest position, up to the one given, that every table can go on from."""
        while position > self.prefix.num_tokens:
            proposed = position
            # Recurrent states allow the fewest positions, so they are asked first.
            for table in reversed(self.tables):
                if position > self.prefix.num_tokens:
                    position = table.resume_candidate(position)
            if position == proposed:
                break
        return position

    def _publish(self) -> None:
        for table in self.tables:
            table.publish()

    def _truncate(self, num_blocks: int) -> None:
        for table in self.tables:
            table.truncate(num_blocks)
        self.prefix.truncate(num_blocks)
        if self.disk:
            self.disk.should_look = True
