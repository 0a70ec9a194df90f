"""The table of a model that keeps nothing from one step to the next."""

from treadle.cache.blocks import BlockTable
from treadle.cache.table import UNLIMITED, BlockCopy


class UncachedTable(BlockTable):
    """A table that takes no block, so that nobody is ever preempted.

    It still says how many blocks it lacks. The pool's size thus bounds the text that is admitted at once, and with it
    the scheduler's work in each step.
    """

    def room(self) -> int:
        return UNLIMITED

    def extend(self, end: int) -> list[BlockCopy]:
        return []
