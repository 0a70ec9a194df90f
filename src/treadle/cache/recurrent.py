"""The cache of recurrent layers.

Their state takes one slot for each sequence, and is valid for one position only: it cannot be wound back. So a sequence
can skip tokens only by going on from a snapshot, which is a slot that is left as it is and can be found by the tokens
before it. Snapshots are left in four places:

- where the last turn in a prompt ends, since the next prompt of a chat repeats it up to there. With a cache on
  disk, a prompt that has no turns gets one after its last complete block instead;
- where the last image in a prompt ends, for another question about it;
- at a branch point: where a prompt stops matching an earlier one, since a third is likely to share as much;
- where a sequence ends or is preempted.

A step can read a state from one slot and write it to another, so a snapshot costs no copy.

Drafts take no slot. A step leaves the state as it was before them, and remembers their inputs. The next step, whichever
sequences it has, begins by advancing the state over those that were right.
"""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from treadle.cache.pool import Pool
from treadle.cache.prefix import Prefix
from treadle.cache.table import UNLIMITED, BlockCopy, Table
from treadle.ops import DRAFT_PLACES

NO_SLOT = -1
# After the last turn, a chat template writes only the header of the answer, which has at most this many tokens.
_LONGEST_ANSWER_HEADER = 64


@dataclass
class Snapshots:
    """What all the state tables of one engine know about snapshots."""

    # The token ids that end a turn of a conversation.
    turn_ends: Set[int]
    # Whether a prompt without turns gets a snapshot too.
    ends_every_prompt: bool = False
    # By slot, where its latest snapshot was taken. These are the only positions worth looking up.
    positions: dict[int, int] = field(default_factory=dict)
    # The tables in the step being scheduled that are on their way to a branch point.
    leaders: "set[StateTable]" = field(default_factory=set)


class KeptDrafts(NamedTuple):
    """Drafts that were right, and the slot that has yet to take them in."""

    slot: int
    first_place: int
    num_drafts: int


@dataclass
class DraftLog:
    """The accounts of what recurrent layers remember of drafts. All the state tables of one engine share it."""

    # The places that the step being scheduled has given out.
    num_places: int = 0
    # Since the last step.
    kept: list[KeptDrafts] = field(default_factory=list)

    def kept_for(self, slot: int) -> KeptDrafts | None:
        return next((each for each in self.kept if each.slot == slot), None)

    def forget(self, slot: int) -> None:
        """For a slot that gets another state between steps."""
        self.kept = [each for each in self.kept if each.slot != slot]

    def start_step(self) -> list[KeptDrafts]:
        """Returns what the step has to take in first. Its own drafts then overwrite what was remembered."""
        kept, self.kept = self.kept, []
        self.num_places = 0
        return kept


class StateTable(Table):
    """The slots of one sequence: one between steps, and up to two during a step."""

    def __init__(self, pool: Pool, prefix: Prefix, snapshots: Snapshots, draft_log: DraftLog) -> None:
        super().__init__(pool, prefix)
        self.draft_log = draft_log
        self._snapshots = snapshots
        self._clear()

    def _clear(self) -> None:
        # The state after the computed tokens.
        self.slot = NO_SLOT
        # The state that the step in flight starts from. Between steps it is `slot`.
        self.past_slot = NO_SLOT
        # Where the step in flight remembers the sequence's first draft. The others follow it.
        self.first_draft_place = 0
        # Where snapshots are due, or 0.
        self.branch_point = 0
        self.last_turn_end = 0
        # Whether `slot` holds a snapshot, which the next step should leave alone if it can.
        self.is_snapshot = False
        self.is_fork = False

    @property
    def num_held(self) -> int:
        return 0 if self.slot == NO_SLOT else 1

    def num_lacking(self, length: int) -> int:
        return 0 if self._owns_a_slot else 1

    def room(self) -> int:
        return UNLIMITED if self._owns_a_slot or self.pool.num_free else 0

    def limit_chunk(self, count: int) -> int:
        """A chunk ends where a snapshot is due. It returns 0 while a leader computes the same prefix."""
        if any(self._is_led_by(leader) for leader in self._snapshots.leaders):
            return 0
        start = self.prefix.num_tokens
        return min([count, *(stop - start for stop in (self.branch_point, self.last_turn_end) if stop > start)])

    def resume_candidate(self, position: int) -> int:
        start = self.prefix.num_tokens
        candidates = {each for each in self._snapshots.positions.values() if start < each <= position}
        for candidate in sorted(candidates, reverse=True):
            if self.pool.find(self.prefix.key_at(candidate)) is not None:
                return candidate
        return start

    def resume(self, position: int) -> None:
        snapshot = self.pool.find(self.prefix.key_at(position))
        assert snapshot is not None
        self.pool.share(snapshot)
        self._release(self.slot)
        self.slot = self.past_slot = snapshot
        self.is_snapshot = True

    def plan_snapshots(self, limit: int) -> None:
        """Notes where snapshots are due before `limit`. It follows each search for a cached prefix."""
        prefix = self.prefix
        # Blocks that were found but could not be skipped show how far an earlier prompt was the same.
        found_end = len(prefix.ids) * prefix.block_size
        if found_end - prefix.num_tokens >= prefix.block_size:
            self.branch_point = found_end
        end = limit - limit % prefix.block_size if self._snapshots.ends_every_prompt else 0
        for position in reversed(range(max(0, limit - _LONGEST_ANSWER_HEADER), limit)):
            if prefix.token_ids[position] in self._snapshots.turn_ends:
                end = position + 1
                break
        self.last_turn_end = end if end > prefix.num_tokens else 0

    @property
    def should_publish(self) -> bool:
        """After a step: whether to publish the state.

        On the way to a branch point it is published until it moves on, so that a sequence that waits for this one
        can take over from here if need be.
        """
        return self.is_snapshot or self.prefix.num_tokens < self.branch_point

    @property
    def should_publish_on_release(self) -> bool:
        """Whether to publish the state when the sequence gives it up.

        Forks, such as beams, end all the time, and would push the useful snapshots out.
        """
        return self._owns_a_slot and not self.is_fork

    def publish(self) -> None:
        self.pool.register(self.slot, self.prefix.key_at(self.prefix.num_tokens))
        self._snapshots.positions[self.slot] = self.prefix.num_tokens

    def extend(self, end: int) -> list[BlockCopy]:
        self.past_slot = self.slot
        if not self._owns_a_slot or (self.is_snapshot and self.pool.num_free):
            self.slot = self.pool.allocate()
        else:
            self.pool.invalidate(self.slot)
        self.is_snapshot = False
        if self.branch_point > self.prefix.num_tokens:
            self._snapshots.leaders.add(self)
        return []

    def room_for_drafts(self) -> int:
        return DRAFT_PLACES - self.draft_log.num_places

    def hold_drafts(self, count: int) -> None:
        self.first_draft_place = self.draft_log.num_places
        self.draft_log.num_places += count

    def settle(self) -> None:
        self._end_step()
        if self.prefix.num_tokens in (self.branch_point, self.last_turn_end, self.prefix.images_end):
            self.is_snapshot = True

    def keep_drafts(self, end: int) -> None:
        # Snapshots are due only before a sequence's last token, so the step that had the drafts has left none.
        assert self._owns_a_slot
        assert self.pool.key_of(self.slot) is None
        if count := end - self.prefix.num_tokens:
            self.draft_log.kept.append(KeptDrafts(self.slot, self.first_draft_place, count))

    def fork(self, prefix: Prefix) -> Self:
        child = type(self)(self.pool, prefix, self._snapshots, self.draft_log)
        child.slot = child.past_slot = self.slot
        child.is_fork = True
        if self.slot != NO_SLOT:
            self.pool.share(self.slot)
        return child

    def can_rewind_to(self, num_blocks: int) -> bool:
        return False

    def truncate(self, num_blocks: int) -> None:
        self._end_step()
        self._release(self.slot)
        self._clear()

    @property
    def _owns_a_slot(self) -> bool:
        return self.slot != NO_SLOT and not self.pool.is_shared(self.slot)

    def _is_led_by(self, leader: "StateTable") -> bool:
        """Whether the leader is ahead, and the snapshot at its branch point will serve this sequence too."""
        prefix = self.prefix
        last_block = leader.branch_point // prefix.block_size - 1
        return (
            prefix.num_tokens < min(leader.prefix.num_tokens, leader.branch_point)
            and last_block < len(prefix.ids)
            and prefix.ids[last_block] == leader.prefix.ids[last_block]
        )

    def _end_step(self) -> None:
        self._snapshots.leaders.discard(self)
        if self.past_slot != self.slot:
            self._release(self.past_slot)
        self.past_slot = self.slot

    def _release(self, slot: int) -> None:
        if slot != NO_SLOT:
            self.pool.release(slot)
