"""Decides which tokens each step computes. It holds no tensors and no clock, and knows no kind of request.

There is no prefill phase and no decode phase. A sequence has tokens that are known and tokens that are computed, and a
step spends one budget of tokens on closing those gaps. A chunk of a prompt, the next token of an answer, and the
recomputation after a preemption are all the same case.

A request is in one of these states:

- waiting: it has not been admitted, and holds no cache;
- running: it has been admitted, and stays so until it ends, even while it is paused or has been preempted;
- active: it is running, neither paused nor held up, and has been dealt slots in the step. Only these get tokens.

Requests are served in the order of their `priority_key`. When the cache is full, a request preempts others: it takes
blocks from those that are paused or come after it, and they compute the lost tokens again later. So the first active
request always makes progress, and every request ends.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from treadle.cache.manager import CacheManager
from treadle.cache.sequence_cache import SequenceCache
from treadle.cache.table import BlockCopy
from treadle.config import SchedulerConfig
from treadle.engine.fairness import SlotsAhead, Tickets, deal_slots
from treadle.engine.token_budget import plan_budget
from treadle.sequence import Sequence, SequenceGroup

Group = TypeVar("Group", bound=SequenceGroup)

_priority_key = attrgetter("priority_key")
# Admission reckons that each sequence that exists will grow by this many tokens. Without such headroom, a small cache
# would admit too many requests, and spend its time on preempting and recomputing them.
_HEADROOM_TOKENS = 48
# It does so for this many sequences of a request, so that a wide one cannot keep others out of a cache that has room.
_HEADROOM_SEQUENCES = 16


class ScheduledGroup(NamedTuple, Generic[Group]):
    """One request's part in a step."""

    group: Group
    # The step computes each of these sequences from its start up to its `cache.num_tokens`, and then its drafts.
    sequences: list[Sequence]
    starts: list[int]


@dataclass(slots=True)
class SchedulerOutput(Generic[Group]):
    """One step. The sequences' caches have been extended for it, so it has to be run."""

    groups: list[ScheduledGroup[Group]] = field(default_factory=list)
    # All its tokens, drafts included, and those of them whose sequence had more than its latest token to compute.
    num_tokens: int = 0
    num_prompt_tokens: int = 0
    # Blocks to copy, in this order, before the model runs.
    copies: list[BlockCopy] = field(default_factory=list)
    preempted: set[Group] = field(default_factory=set)
    # A request that ran out of cache with nobody left to preempt. It can never finish, so the caller has to end it.
    outgrown_group: Group | None = None


class Scheduler(Generic[Group]):
    """The queues of one engine. The caller adds a request, schedules and runs steps, and removes it once it ends."""

    def __init__(self, config: SchedulerConfig, cache_manager: CacheManager) -> None:
        self.config = config
        self.cache_manager = cache_manager
        # Both are in the order of `priority_key`.
        self.waiting: list[Group] = []
        self.running: list[Group] = []
        self._tickets = Tickets()

    def add(self, group: Group) -> None:
        group.priority_key = group.priority_key._replace(ticket=self._tickets.take(group))
        insort(self.waiting, group, key=_priority_key)

    def remove(self, group: Group) -> None:
        for queue in (self.running, self.waiting):
            index = bisect_left(queue, group.priority_key, key=_priority_key)
            if index < len(queue) and queue[index] is group:
                del queue[index]
                self._tickets.end(group, was_served=queue is self.running)

    def select_active(self) -> list[Group]:
        """Admits the waiting requests that fit, and returns the active ones. Calling it again changes nothing."""
        return list(self._deal_slots(target_tokens=None))

    def schedule(
        self, target_tokens: int | None = None, drafts: Mapping[Sequence, list[int]] | None = None
    ) -> SchedulerOutput[Group]:
        """`target_tokens` asks for a shorter step than `max_num_batched_tokens`. `drafts` get what is left over."""
        output: SchedulerOutput[Group] = SchedulerOutput()
        active = self._deal_slots(target_tokens)
        budget = plan_budget(active, self.config.max_num_batched_tokens, target_tokens)
        for place, (group, sequences) in enumerate(active.items()):
            has_room = self._schedule_group(group, sequences, budget.allowance(place, output.num_tokens), output)
            if not has_room:
                # The requests after it have lost all their cache to it, or would do so soon, so they wait as well.
                if not output.groups and group is next(other for other in self.running if not other.paused):
                    output.outgrown_group = group
                break
        self._tickets.note_step({each.group.client for each in output.groups})
        if drafts:
            self._schedule_drafts(drafts, budget.total, output)
        return output

    def contenders(self) -> list[Group]:
        """The running requests that may take cache. It first admits those that fit."""
        self.admit()
        unpaused = [group for group in self.running if not group.paused]
        if self.cache_manager.layout.cache_type == "static":
            # Another request would take the one buffer from a stalled one, which would start over for every token.
            del unpaused[1:]
        return unpaused

    def _deal_slots(self, target_tokens: int | None) -> dict[Group, list[Sequence]]:
        ready = [group for group in self.contenders() if not group.is_held_up]
        return deal_slots(ready, self.config, target_tokens)

    # Admission.

    def admit(self) -> None:
        """Moves requests from waiting to running, in order, until one does not fit beside those ahead of it.

        Requests that come after it, or are paused, are no obstacle, since it can preempt them. One that does not fit
        beside its own client's is passed over, with the rest of that client's.
        """
        if not self.waiting:
            return
        # The slots of the running, unpaused requests ahead of the next waiting one, and the lengths they may reach.
        slots_ahead = SlotsAhead()
        lengths_ahead: list[tuple[SequenceCache, int]] = []
        num_counted = 0
        full_clients: set[Hashable] = set()
        index = 0
        while index < len(self.waiting):
            group = self.waiting[index]
            if group.client in full_clients:
                index += 1
                continue
            place = bisect_left(self.running, group.priority_key, key=_priority_key)
            newly_ahead = [other for other in self.running[num_counted:place] if not other.paused]
            num_counted = place
            for other in newly_ahead:
                if not other.is_stalled:
                    slots_ahead.add(other)
            num_others, num_own = slots_ahead.of(group)
            has_slot = num_others + num_own < self.config.max_num_seqs
            # With nobody ahead, waiting would gain it nothing. And a paused request takes nothing.
            must_fit = num_others + num_own > 0 and not group.paused
            if must_fit and num_others >= self.config.max_num_seqs:
                return
            for other in newly_ahead:
                lengths_ahead += _lengths_with_headroom(other)
            if not must_fit or (has_slot and self._claim_prefix_if_it_fits(lengths_ahead, group)):
                self.running.insert(place, self.waiting.pop(index))
            elif num_own:
                full_clients.add(group.client)
            else:
                return

    def fits(self, group: Group) -> bool:
        """Whether the cache is likely to hold a running request beside those ahead of it."""
        ahead = [other for other in self.running if other.priority_key < group.priority_key and not other.paused]
        return not ahead or self._fits_beside(
            [each for other in ahead for each in _lengths_with_headroom(other)], group
        )

    def _claim_prefix_if_it_fits(self, lengths_ahead: list[tuple[SequenceCache, int]], group: Group) -> bool:
        """A prefix that it shares with a running request takes no room, so that is claimed before the check."""
        self.reuse_prefix(group, group.live[0])
        fits = self._fits_beside(lengths_ahead, group)
        if not fits:
            group.live[0].cache.release()
        return fits

    def _fits_beside(self, lengths_ahead: list[tuple[SequenceCache, int]], group: Group) -> bool:
        """Whether the cache is likely to hold the request and those ahead of it, if it preempts all that it may."""
        takeable = [sequence.cache for victim in self._victims(group) for sequence in victim.live]
        return self.cache_manager.can_hold(lengths_ahead + _lengths_with_headroom(group), takeable)

    # One request's part in the step.

    def _schedule_group(
        self, group: Group, sequences: list[Sequence], allowance: int, output: SchedulerOutput[Group]
    ) -> bool:
        """Gives the request up to `allowance` tokens. Returns False if it is short of cache, now or soon."""
        if self._should_wait_to_recompute(group, output):
            return False

        scheduled = ScheduledGroup(group, [], [])
        has_room = True
        for sequence in sequences:
            if allowance <= 0 or not has_room:
                break
            self.reuse_prefix(group, sequence)
            wanted = self._chunk_size(group, sequence, allowance)
            count = self._make_room(group, sequence, wanted, output)
            has_room = count == wanted
            if not has_room and sequence.images:
                # The shorter chunk may end within an image that has to be computed whole.
                fitted = sequence.images.fit_chunk(sequence.cache.num_tokens, count)
                count = fitted if fitted <= count else 0
            if count > 0:
                if sequence.num_uncomputed > 1:
                    output.num_prompt_tokens += count
                scheduled.sequences.append(sequence)
                scheduled.starts.append(sequence.cache.num_tokens)
                output.copies += sequence.cache.extend(count)
                output.num_tokens += count
                allowance -= count
        if scheduled.sequences:
            output.groups.append(scheduled)
        return has_room

    def _should_wait_to_recompute(self, group: Group, output: SchedulerOutput[Group]) -> bool:
        """A preempted request computes its lost tokens again only once it fits beside those scheduled before it.

        Any sooner, they would preempt it again as they grow, and the work would be wasted.
        """
        if group in output.preempted:
            return True
        if not group.was_preempted or group.is_decoding:
            return False
        if not output.groups:
            # Nobody is scheduled before it.
            return False
        lengths_ahead = [length for ahead in output.groups for length in _lengths_with_headroom(ahead.group)]
        return not self._fits_beside(lengths_ahead, group)

    def reuse_prefix(self, group: Group, sequence: Sequence) -> None:
        """It is tried before every chunk, since another request may have computed the next blocks in the meantime."""
        num_before = sequence.cache.num_tokens
        if num_before > 0 and sequence.num_uncomputed == 1:
            # It is decoding, and has nothing to skip.
            return
        sequence.cache.reuse_prefix(group.num_skippable(sequence))
        # After a preemption a request finds its own blocks, which is no cache hit to report.
        if not group.was_preempted and not sequence.num_generated:
            if num_before == 0:
                # An earlier hit was given back, if the request was not admitted at that time.
                group.num_cached_tokens = 0
            group.num_cached_tokens += sequence.cache.num_tokens - num_before

    def _chunk_size(self, group: Group, sequence: Sequence, allowance: int) -> int:
        """How many tokens the sequence should get, if the cache has room."""
        count = group.num_schedulable(sequence)
        # Otherwise a prompt goes over its allowance, and may leave nothing of the budget for those after it.
        if self.config.enable_chunked_prefill:
            count = min(count, allowance)
        if count > 1:
            count = sequence.cache.limit_chunk(count)
        return sequence.images.fit_chunk(sequence.cache.num_tokens, count) if sequence.images and count else count

    def _schedule_drafts(
        self, drafts: Mapping[Sequence, list[int]], budget: int, output: SchedulerOutput[Group]
    ) -> None:
        """Drafts get only the tokens and the cache that are left over. They never preempt."""
        num_left = max(0, budget - output.num_tokens)
        for group, sequences, _ in output.groups:
            cost = 1 + group.rules_cost
            for sequence in sequences:
                wanted = drafts.get(sequence, [])[: num_left // cost]
                if wanted and not sequence.num_uncomputed:
                    sequence.drafts = wanted[: sequence.cache.hold_drafts(len(wanted))]
                    output.num_tokens += len(sequence.drafts)
                    num_left -= cost * len(sequence.drafts)

    # Preemption.

    def _make_room(self, group: Group, sequence: Sequence, count: int, output: SchedulerOutput[Group]) -> int:
        """Preempts until the sequence has room for `count` tokens, if it can. Returns for how many it has room."""
        while (room := sequence.cache.room()) < count:
            if not self._preempt_a_block(group, output):
                return room
        return count

    def _victims(self, group: Group) -> Iterator[Group]:
        """Those that the request may preempt, in that order: the paused, then those after it, each from the last."""
        for other in reversed(self.running):
            if other.paused:
                yield other
        for other in reversed(self.running):
            if not other.paused and other.priority_key > group.priority_key:
                yield other

    def _preempt_a_block(self, group: Group, output: SchedulerOutput[Group]) -> bool:
        """Takes a block from the end of a victim's sequences. Returns False if no victim has any.

        The victim keeps its tokens. Some kinds of cache cannot go back by one block, and give up all they hold.
        """
        for victim in self._victims(group):
            caches = [sequence.cache for sequence in victim.live if sequence.cache.num_blocks]
            if caches:
                # Dropping a block that other sequences share frees nothing yet, so a private one goes first.
                block = max(caches, key=lambda cache: (cache.owns_last_block, cache.num_blocks)).last_block
                for cache in caches:
                    if cache.last_block == block:
                        cache.drop_last_block()
                victim.was_preempted = True
                output.preempted.add(victim)
                return True
        return False


def _lengths_with_headroom(group: SequenceGroup) -> list[tuple[SequenceCache, int]]:
    """Each sequence's cache, with the length to keep room for."""
    # The last token that a sequence generates is never computed, so it needs no room.
    num_to_come = group.max_tokens - group.live[0].num_generated - 1
    headroom = min(_HEADROOM_TOKENS, num_to_come)
    return [(sequence.cache, len(sequence.token_ids) + headroom) for sequence in group.live[:_HEADROOM_SEQUENCES]]
