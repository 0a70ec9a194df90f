"""What the engine reports as it works."""

from typing import Protocol

from treadle.sequence import SequenceGroup


class Observer(Protocol):
    """It is called with the engine's lock held, so it must be quick."""

    def tokens_generated(self, group: SequenceGroup, count: int, now: float) -> None:
        """The request's metrics still hold the time of its previous token."""

    def request_ended(self, group: SequenceGroup) -> None: ...
