"""Decides which tokens each step computes. It holds no tensors and no clock.

There is no prefill phase and no decode phase. A sequence has tokens that are known and tokens that are
computed, and a step spends one budget on closing those gaps. Requests are served in order of rank, and take
blocks only from those that are paused or ranked after them, so the first always makes progress and every request
finishes.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from treadle.cache.table import BlockCopy, BlockTable, Cache
from treadle.config import SchedulerConfig
from treadle.sequence import Sequence, SequenceGroup

_by_rank = attrgetter("rank")
# However short a step is asked to be, prompts get this many tokens beside the decoding sequences.
_LEAST_PROMPT_TOKENS = 16
# Admission leaves sequences room for this many more tokens. With none, a small cache spends its time recomputing.
_EXPECTED_GROWTH = 48


class ScheduledGroup(NamedTuple):
    group: SequenceGroup
    # Each sequence computes from its start up to `table.num_tokens`.
    sequences: list[Sequence]
    starts: list[int]


@dataclass(slots=True)
class SchedulerOutput:
    block_size: int
    groups: list[ScheduledGroup] = field(default_factory=list)
    # Drafts included.
    num_tokens: int = 0
    copies: list[BlockCopy] = field(default_factory=list)
    preempted: set[SequenceGroup] = field(default_factory=set)
    # A request that needs more blocks than there are.
    outgrown: SequenceGroup | None = None
    # How many logit rows each group asked for, once the batch is built.
    num_logit_rows: list[int] = field(default_factory=list)


def _gap(group: SequenceGroup) -> int:
    gap = 0
    for sequence in group.live:
        gap += len(sequence.token_ids) - sequence.table.num_tokens
    return gap


def _expected_lengths(group: SequenceGroup) -> list[tuple[BlockTable, int]]:
    growth = min(_EXPECTED_GROWTH, group.rules.max_tokens - group.live[0].num_generated - 1)
    return [(each.table, len(each.token_ids) + growth) for each in group.live]


class Scheduler:
    def __init__(self, config: SchedulerConfig, cache: Cache) -> None:
        self.config, self.cache = config, cache
        # Both in order of rank. A preempted or paused request stays among the running, in its place.
        self.waiting: list[SequenceGroup] = []
        self.running: list[SequenceGroup] = []

    def add(self, group: SequenceGroup) -> None:
        insort(self.waiting, group, key=_by_rank)

    def remove(self, group: SequenceGroup) -> None:
        for queue in (self.running, self.waiting):
            index = bisect_left(queue, group.rank, key=_by_rank)
            if index < len(queue) and queue[index] is group:
                del queue[index]

    def outlook(self) -> tuple[list[SequenceGroup], int]:
        """The requests that the next step will serve, and how many tokens they lack."""
        self._admit()
        seated = self._seated()
        return seated, sum(map(_gap, seated))

    def schedule(
        self, target_tokens: int | None = None, drafts: Mapping[Sequence, list[int]] | None = None
    ) -> SchedulerOutput:
        """`target_tokens` asks for a shorter step than the configured one."""
        self._admit()
        output = SchedulerOutput(self.cache.block_size)
        active = self._seated()
        budget, reservations = self._reserve(active, target_tokens)
        reserved_for_later = sum(reservations)
        for group, reserved in zip(active, reservations, strict=True):
            reserved_for_later -= reserved
            left = budget - output.num_tokens
            least = max(reserved, len(group.live)) if group is active[0] else reserved
            if not self._schedule_group(group, max(left - reserved_for_later, min(left, least)), output):
                # Those after it have given up all that they held.
                if group is active[0]:
                    output.outgrown = group
                break
        if drafts:
            self._schedule_drafts(drafts, budget, output)
        return output

    def _seated(self) -> list[SequenceGroup]:
        """The running requests that fit `max_num_seqs`. One that is wider than that runs alone."""
        seated: list[SequenceGroup] = []
        seats = self.config.max_num_seqs
        for group in self.running:
            if not group.paused:
                seats -= group.width
                if seats < 0 and seated:
                    break
                seated.append(group)
        return seated

    def _admit(self) -> None:
        """Admits while those ranked before a request leave it a seat, and blocks for its prompt and a little more."""
        taken = counted = 0
        promised: list[tuple[BlockTable, int]] = []
        while self.waiting:
            group = self.waiting[0]
            place = bisect_left(self.running, group.rank, key=_by_rank)
            ahead = [other for other in self.running[counted:place] if not other.paused]
            taken, counted = taken + sum(other.width for other in ahead), place
            must_fit = taken > 0 and not group.paused
            if must_fit and taken + group.width > self.config.max_num_seqs:
                return
            promised += [each for other in ahead for each in _expected_lengths(other)]
            if must_fit:
                self._reuse_prefix(group, group.live[0])
                if not self._fits_beside(promised, group):
                    self.cache.truncate(group.live[0].table, 0)
                    return
            self.running.insert(place, self.waiting.pop(0))

    def _fits_beside(self, promised: list[tuple[BlockTable, int]], group: SequenceGroup) -> bool:
        takeable = (sequence.table for victim in self._victims(group) for sequence in victim.live)
        return self.cache.can_hold(promised + _expected_lengths(group), takeable)

    def _reserve(self, active: list[SequenceGroup], target_tokens: int | None) -> tuple[int, list[int]]:
        """Returns the budget, and what each request is sure of whatever those before it want.

        Decoding comes first. Half of the rest is kept for the prompts nearest their end, so that a short
        one does not wait behind a long one; the other half goes by rank, so that a long one is not starved.
        """
        gaps = [_gap(group) for group in active]
        reservations = [gap if gap == len(group.live) else 0 for gap, group in zip(gaps, active, strict=True)]
        decoding = sum(reservations)
        budget = self.config.max_num_batched_tokens
        if target_tokens is not None:
            budget = min(budget, max(target_tokens, decoding + _LEAST_PROMPT_TOKENS))
        spare = max(0, budget - decoding) // 2
        for gap, index in sorted((gap, index) for index, gap in enumerate(gaps) if not reservations[index]):
            reservations[index] = min(gap, spare)
            spare -= reservations[index]
        return budget, reservations

    def _schedule_group(self, group: SequenceGroup, allowance: int, output: SchedulerOutput) -> bool:
        """Returns False if the request ran out of blocks."""
        # What it recomputed would only be taken again, and some caches then lose all of it.
        if group.metrics.num_preemptions and output.groups and _gap(group) > len(group.live):
            ahead = [each for other, _, _ in output.groups for each in _expected_lengths(other)]
            if not self._fits_beside(ahead, group):
                return False
        # Beams are ranked against each other, so they take their last token all together or not at all.
        withheld = 0
        if group.params.num_beams > 1 and len(group.live) > 1:
            for sequence in group.live:
                self._reuse_prefix(group, sequence)
            if _gap(group) > len(group.live) or allowance < len(group.live):
                withheld = 1
            elif not self._make_room_for_beams(group, output):
                return False
        scheduled = ScheduledGroup(group, [], [])
        has_room = True
        for sequence in group.live:
            if allowance <= 0 or not has_room:
                break
            table = sequence.table
            self._reuse_prefix(group, sequence)
            count = self._chunk(len(sequence.token_ids) - table.num_tokens - withheld, allowance, output)
            if count > 1:
                count = self.cache.shorter_chunk(table, count)
            if count > self.cache.room_for(table):
                while count > (room := self.cache.room_for(table)) and self._preempt_a_block(group, output):
                    pass
                count, has_room = min(count, room), count <= room
            if count > 0:
                scheduled.sequences.append(sequence)
                scheduled.starts.append(table.num_tokens)
                output.copies += self.cache.extend(table, sequence.token_ids, count, group.cache_scope)
                allowance -= count
                output.num_tokens += count
        if scheduled.sequences:
            output.groups.append(scheduled)
        return has_room

    def _schedule_drafts(self, drafts: Mapping[Sequence, list[int]], budget: int, output: SchedulerOutput) -> None:
        """They get only the budget and the blocks that are left."""
        for sequence in (each for _, sequences, _ in output.groups for each in sequences):
            wanted = drafts.get(sequence, [])[: max(0, budget - output.num_tokens)]
            if wanted and sequence.table.num_tokens == len(sequence.token_ids):
                sequence.drafts = wanted[: self.cache.hold_drafts(sequence.table, len(wanted))]
                output.num_tokens += len(sequence.drafts)

    def _chunk(self, gap: int, allowance: int, output: SchedulerOutput) -> int:
        if gap <= allowance or self.config.enable_chunked_prefill:
            return min(gap, allowance)
        # Unchunked, one prompt in a step may overrun the budget.
        return gap if output.num_tokens <= self.config.max_num_batched_tokens else 0

    def _reuse_prefix(self, group: SequenceGroup, sequence: Sequence) -> None:
        before = sequence.table.num_tokens
        if 0 < before == len(sequence.token_ids) - 1:
            return
        self.cache.reuse_prefix(sequence.table, sequence.token_ids, group.reusable_tokens(sequence), group.cache_scope)
        if not group.metrics.num_preemptions and not sequence.num_generated:
            group.num_cached_tokens = (before and group.num_cached_tokens) + sequence.table.num_tokens - before

    def _make_room_for_beams(self, group: SequenceGroup, output: SchedulerOutput) -> bool:
        while not self.cache.has_room_for_a_token_each([each.table for each in group.live]):
            if not self._preempt_a_block(group, output):
                return False
        return True

    def _victims(self, group: SequenceGroup) -> Iterator[SequenceGroup]:
        """Paused requests, and then those ranked after `group`, the last first."""
        yield from (other for other in reversed(self.running) if other.paused)
        yield from (other for other in reversed(self.running) if other.rank > group.rank and not other.paused)

    def _preempt_a_block(self, group: SequenceGroup, output: SchedulerOutput) -> bool:
        """Takes one block from a victim's tail, a private one if there is one. The victim keeps its tokens."""
        for victim in self._victims(group):
            if tables := [sequence.table for sequence in victim.live if sequence.table.blocks]:
                table = max(tables, key=lambda table: (self.cache.owns_tail(table), len(table.blocks)))
                self.cache.truncate(table, len(table.blocks) - 1)
                if victim not in output.preempted:
                    output.preempted.add(victim)
                    victim.metrics.num_preemptions += 1
                return True
        return False
