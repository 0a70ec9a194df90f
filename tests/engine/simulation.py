"""Runs the scheduler and the caches against a fake model, and checks every account after every step.

Blocks are tiny and there are few different tokens, so that shared prefixes, block edges and full pools are the rule.
"""

import threading
from array import array
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from treadle.cache.keys import CacheScope
from treadle.cache.manager import CacheManager
from treadle.cache.recurrent import NO_SLOT
from treadle.engine.batch import Batch
from treadle.engine.disk_cache.restorer import Restorer
from treadle.engine.disk_cache.saver import Saver
from treadle.engine.image_feed import ImageFeed
from treadle.engine.observer import EngineStats
from treadle.engine.scheduler import Scheduler
from treadle.images.spans import EncodedImages, PromptImages
from treadle.ops import DRAFT_PLACES
from treadle.sequence import PriorityKey, Sequence, SequenceGroup

TURN_END, NUM_TOKENS = 0, 6


def prefix_hashes(scope, token_ids, image_keys):
    """What the fake model computes for each position. It depends on the scope and on all that is up to there."""
    inputs = [(token, image_keys.get(position)) for position, token in enumerate(token_ids)]
    return list(accumulate(inputs, lambda before, each: hash((before, each)), initial=hash(scope)))[1:]


class FakeTile(NamedTuple):
    key: bytes
    num_tokens: int


class FeedWithoutThread(ImageFeed):
    def __init__(self):
        super().__init__(SimpleNamespace(cache_bytes=1 << 28), None, nullcontext(), EngineStats(), lambda: None)

    def _start_thread(self):
        self._thread = threading.current_thread()

    def encode_a_tile(self):
        if next_up := self._take_next():
            self._deliver(next_up[0], np.zeros(1))


class FakeModel:
    """It stores values where `ModelInputs` says, and insists that all it would read holds the right ones."""

    def __init__(self, layout):
        self.layout = layout
        # By whether the layer has a window, then by slot: (position, value).
        self.kv = {False: {}, True: {}}
        self.states = {}
        # By place, for the drafts of the last step only: the state that each goes on from, and the one after it.
        self.drafts = {}

    def run(self, copies, inputs, expected):
        """`expected` has, for each sequence, the value of each of its positions."""
        size = self.layout.block_size
        for source, target, windowed in copies:
            for offset in range(size):
                self.kv[windowed][target * size + offset] = self.kv[windowed].get(source * size + offset)
        tables = {False: inputs.block_tables.tolist()}
        if inputs.window_block_tables is not None:
            tables[True] = inputs.window_block_tables.tolist()
        positions, offsets = inputs.position_ids.tolist(), inputs.input_offsets.tolist()
        rows = [range(offsets[index], offsets[index + 1]) for index in range(len(expected))]
        past, total = inputs.past_kv_lengths.tolist(), inputs.total_kv_lengths.tolist()

        def slot(windowed, index, place):
            block = tables[windowed][index][place // size]
            assert 0 <= block < (self.layout.num_window_blocks if windowed else self.layout.num_blocks)
            return block * size + place % size

        # As in a real step, all sequences write before any reads.
        for index, values in enumerate(expected):
            for place, row in enumerate(rows[index], past[index]):
                assert inputs.slot_mapping[row] == slot(False, index, place)
                for windowed in tables:
                    self.kv[windowed][slot(windowed, index, place)] = positions[row], values[positions[row]]
        for index, values in enumerate(expected):
            for windowed in tables:
                first = max(0, past[index] + 1 - self.layout.window) if windowed else 0
                seen = [self.kv[windowed].get(slot(windowed, index, place)) for place in range(first, total[index])]
                if total[index] == len(values):
                    assert seen == list(enumerate(values))[first:]
                else:
                    # It has evicted some tokens, and must see the others in order.
                    assert seen == [(at, values[at]) for at in sorted({at for at, _ in seen})]
        if self.layout.num_state_slots:
            self._run_states(inputs, rows, expected)

    def _run_states(self, inputs, rows, expected):
        for slot, first_place, count in [] if inputs.kept_drafts is None else inputs.kept_drafts.tolist():
            for place in range(first_place, first_place + count):
                assert place in self.drafts
                before, after = self.drafts.pop(place)
                assert self.states[slot] == before
                self.states[slot] = after
        self.drafts = {}
        reads, writes = inputs.past_state_slots.tolist(), inputs.state_slots.tolist()
        places = [-1] * len(writes) if inputs.draft_places is None else inputs.draft_places.tolist()
        for index, values in enumerate(expected):
            start = inputs.position_ids[rows[index][0]]
            assert reads[index] == NO_SLOT if start == 0 else self.states[reads[index]] == values[start - 1]
            # Sequences run side by side, so none may write where another reads or writes.
            others = {*reads[:index], *reads[index + 1 :], *writes[: rows[index].start], *writes[rows[index].stop :]}
            assert not others & {writes[row] for row in rows[index]}
        for index, values in enumerate(expected):
            for row in rows[index]:
                position = inputs.position_ids[row]
                assert 0 <= writes[row] < self.layout.num_state_slots
                if places[row] < 0:
                    self.states[writes[row]] = values[position]
                else:
                    assert places[row] not in self.drafts
                    assert places[row] < DRAFT_PLACES
                    self.drafts[places[row]] = values[position - 1], values[position]

    def entry_bytes(self, kind):
        return 8 if kind == "state" else 16 * self.layout.block_size

    def read_entries(self, kind, entries):
        if kind == "state":
            rows = [[self.states.get(slot, 0)] for slot in entries]
        else:
            rows = [[self.kv[kind == "window"].get(at) or (-1, 0) for at in self._slots_of(block)] for block in entries]
        return np.array(rows, np.int64).reshape(len(entries), -1).view(np.uint8)

    def write_entries(self, kind, entries, rows):
        for entry, row in zip(entries, rows.view(np.int64).tolist(), strict=True):
            if kind == "state":
                (self.states[entry],) = row
            else:
                pairs = zip(row[::2], row[1::2], strict=True)
                self.kv[kind == "window"].update(zip(self._slots_of(entry), pairs, strict=True))

    def _slots_of(self, block):
        return range(block * self.layout.block_size, (block + 1) * self.layout.block_size)


class FakeStore:
    """A disk that falls behind for some steps at a time, and now and then loses a file as it is read."""

    def __init__(self, rng):
        self.rng, self.files, self.room = rng, {}, 0
        self.while_reading = None

    def pass_time(self):
        if self.rng.random() < 0.3:
            self.room = self.rng.choice([0, 1, 9999, 999999, 999999])

    def has(self, name):
        return name in self.files

    def read(self, names, rows):
        self.while_reading()
        for index, name in enumerate(names):
            if self.rng.random() < 0.01:
                self.files.pop(name, None)
            if name not in self.files:
                return index
            rows[index] = self.files[name]
        return len(names)

    def put(self, writes):
        self.files |= {name: data for name, (data, _) in writes.items() if data is not None}


def check_pool(pool, holders):
    """`holders` counts how many tables hold each entry."""
    assert pool._num_holders.tolist() == [holders[entry] for entry in range(pool.size)]
    assert sorted([*pool._blank, *pool._reclaimable, *holders]) == list(range(pool.size))
    assert all(entry in pool._keys for entry in pool._reclaimable)
    assert not any(entry in pool._keys for entry in pool._blank)
    listed = [(entry, key) for key, entries in pool._entries_by_key.items() for entry in entries]
    assert sorted(listed, key=lambda each: each[0]) == sorted(pool._keys.items())


def check_pools(cache_manager, caches):
    """Between steps, every entry is either free or held by exactly the tables that list it."""
    for kind, pool in enumerate(cache_manager.pools):
        holders = Counter()
        for cache in caches:
            table = cache.tables[kind]
            holders.update({table.slot} - {NO_SLOT} if table is cache.state else table.held_blocks)
        check_pool(pool, holders)


@dataclass
class Job:
    prompt: list[int]
    max_tokens: int
    width: int = 1
    in_lockstep: bool = False
    priority: int = 0
    salt: str | None = None
    client: str | None = None
    rules_cost: int = 0
    images: PromptImages | None = None


class Group(SequenceGroup):
    """Samples fork before the prompt's last token. Beams that are computed wait for the others."""

    def __init__(self, first, priority_key, job):
        super().__init__(first, priority_key, job.width, job.max_tokens)
        self.in_lockstep, self.rules_cost, self.client = job.in_lockstep, job.rules_cost, job.client or self.client
        self.is_to_fork, self.computed = job.width > 1 and not job.in_lockstep, set()
        self.request = SimpleNamespace(
            priority=job.priority, cache_scope=first.cache.prefix.scope, images=job.images, adapter=None
        )

    def num_schedulable(self, sequence):
        return 0 if sequence in self.computed else sequence.num_uncomputed - self.is_to_fork

    def num_skippable(self, sequence):
        return super().num_skippable(sequence) - self.is_to_fork


class Simulation:
    """It plays the engine's part. A job with a width forks after its prompt, and one in lockstep in every step."""

    def __init__(self, rng, layout, config, store=None):
        self.rng, self.layout, self.config, self.store = rng, layout, config, store
        self.cache_manager = CacheManager(layout, {TURN_END}, b"model" if store else None)
        self.scheduler = Scheduler(config, self.cache_manager)
        self.model, self.feed = FakeModel(layout), FeedWithoutThread()
        self.groups, self.seen, self._arrivals = [], Counter(), 0
        # For each sequence that has finished, a job whose prompt is all its tokens.
        self.sequels = []
        if store:
            self.stats = EngineStats()
            self.saver = Saver(self.cache_manager.disk, self.model, store)
            self.restorer = Restorer(self.scheduler, self.model, store, nullcontext(), self.stats)
            store.while_reading = self._maybe_cancel

    def add(self, job):
        self._arrivals += 1
        token_ids, eviction = array("i", job.prompt), self.layout.eviction
        scope = CacheScope(job.salt, None if self.layout.enable_prefix_caching else self._arrivals)
        evicts = bool(eviction) and len(token_ids) + job.max_tokens > eviction.max_cache_size + self.layout.block_size
        cache = self.cache_manager.new_sequence(token_ids, scope, evicts, job.images)
        first = Sequence(token_ids, len(token_ids), cache, images=job.images and EncodedImages(job.images))
        group = Group(first, PriorityKey(job.priority, 0, self._arrivals), job)
        group.takes_drafts = not (job.in_lockstep or evicts)
        self._fork_if_due(group)
        self.groups.append(group)
        self.feed.add(group)
        if self.store:
            self.restorer.add(group, self._arrivals)
        self.scheduler.add(group)
        return group

    def end(self, group):
        for sequence in group.live:
            sequence.cache.release()
        group.live = []
        self.groups.remove(group)
        self.scheduler.remove(group)
        self.feed.remove(group)

    def step(self, target_tokens=None, with_drafts=False, cancel_in_flight=None):
        if self.store:
            self._restore()
        if self.feed:
            while self.rng.random() < 0.5:
                self.feed.encode_a_tile()
            self.feed.prepare(self.scheduler)
        schedule = self.scheduler.schedule(target_tokens, self._random_drafts() if with_drafts else None)
        self._check_schedule(schedule)
        if schedule.groups:
            batch, expected = Batch(NUM_TOKENS), []
            for group, sequences, starts in schedule.groups:
                for sequence, start in zip(sequences, starts, strict=True):
                    batch.add(sequence.cache, start, sequence.drafts)
                    computed = [*sequence.token_ids[: sequence.cache.num_tokens], *sequence.drafts]
                    image_keys = group.request.images.keys_by_position if sequence.images else {}
                    expected.append(prefix_hashes(sequence.cache.prefix.scope, computed, image_keys))
                    if sequence.images:
                        self._check_images(group, sequence, start)
            inputs = batch.build()
            assert len(inputs.input_ids) == schedule.num_tokens
            if cancel_in_flight and cancel_in_flight.live:
                self.end(cancel_in_flight)
            self.model.run(schedule.copies, inputs, expected)
            if inputs.kept_drafts is not None:
                absent = {*inputs.kept_drafts[:, 0]} - {*inputs.past_state_slots}
                self.seen["drafts kept for a sequence that is not in the step"] += len(absent)
            if inputs.tally_attention:
                batch.add_attention(np.array([self.rng.randrange(99) for _ in range(inputs.cu_seqlens[-1])]))
            for group, sequences, _ in schedule.groups:
                if group.live:
                    self._advance(group, sequences)
        if self.store:
            self._save()
        check_pools(self.cache_manager, [sequence.cache for group in self.groups for sequence in group.live])
        self.seen.update(preemptions=len(schedule.preempted), copies=len(schedule.copies))
        return schedule

    def _restore(self):
        before = self.stats.num_restored_tokens
        self.restorer.advance(has_time=lambda: self.rng.random() < 0.85)
        num_restored = self.stats.num_restored_tokens - before
        self.seen["restores"] += num_restored > 0
        self.seen["restores within a block"] += num_restored % self.layout.block_size > 0
        self.seen["restores that outlast a step"] += bool(self.restorer._jobs)
        self.seen["restores after a preemption"] += any(group.was_preempted for group in self.restorer._jobs)

    def _save(self):
        self.store.pass_time()
        self.saver.take_notes()
        self.saver.copy_out()
        notes = self.saver.backlog.values()
        self.seen["entries reused before they are saved"] += not all(map(self.cache_manager.disk.is_current, notes))

    def _maybe_cancel(self):
        if self.rng.random() < 0.03:
            self.end(self.rng.choice(self.groups))
            self.seen["cancellations during a read"] += 1

    def _check_schedule(self, schedule):
        groups = [each.group for each in schedule.groups]
        assert schedule.outgrown_group is None
        first = min((each for each in self.groups if not each.paused), key=lambda g: g.priority_key, default=None)
        assert not any(group.paused or group.is_held_up for group in groups)
        assert [group.priority_key for group in groups] == sorted(group.priority_key for group in groups)
        assert sum(len(each.sequences) for each in schedule.groups) <= self.config.max_num_seqs
        # The last chunk may go on to the end of an image.
        whole = [each.request.images for each in groups[-1:] if each.request.images]
        overshoot = max(
            [0, *(span.tile.num_tokens - 1 for each in whole if each.are_seen_whole for span in each.spans)]
        )
        is_within_budget = schedule.num_tokens <= self.config.max_num_batched_tokens + overshoot
        assert is_within_budget or not self.config.enable_chunked_prefill
        # The most urgent request is served unless it is held up, and never loses anything.
        assert first is None or first.is_held_up or groups[0] is first
        assert not schedule.preempted & {first, *groups}

    def _check_images(self, group, sequence, start):
        images, end = sequence.images, sequence.cache.num_tokens
        for span in images.prompt.overlapping(start, end):
            assert span in images.vectors
            assert span.end <= end or not images.prompt.are_seen_whole
            self.seen["chunks that end within an image"] += span.end > end
            self.seen["images after a preemption"] += group.was_preempted
        self.seen["hits up to an image's end"] += start == group.num_cached_tokens == images.prompt.end
        self.seen["steps beside a wait for an image"] += any(each.awaits_image for each in self.groups)

    def _random_drafts(self):
        return {
            sequence: self.rng.choices(range(NUM_TOKENS), k=min(self.rng.randint(1, 6), left))
            for group in self.groups
            for sequence in group.live
            if group.takes_drafts and sequence.num_generated and (left := group.max_tokens - sequence.num_generated - 1)
        }

    def _advance(self, group, sequences):
        for sequence in sequences:
            sequence.cache.settle()
            self.seen["evictions"] += sequence.cache.full.num_evicted > 0
        self._fork_if_due(group)
        ready = [sequence for sequence in sequences if not sequence.num_uncomputed]
        if group.in_lockstep:
            group.computed.update(ready)
            self.seen["beams that wait"] += 0 < len(group.computed) < len(group.live)
            ready = group.live if len(group.computed) == len(group.live) else []
        if not ready:
            return
        is_first_token = not ready[0].num_generated
        self.seen["prefix hits"] += is_first_token and group.num_cached_tokens > 0
        self.seen["hits within a block"] += is_first_token and group.num_cached_tokens % self.layout.block_size > 0
        if group.in_lockstep:
            group.computed.clear()
            ready = self._fork(group, keeps_parent=False)
        for sequence in ready:
            self._generate(sequence)
            if sequence.num_generated == group.max_tokens:
                sequence.cache.release()
                group.live.remove(sequence)
                salt, images = group.request.cache_scope.salt, group.request.images
                self.sequels.append(Job(list(sequence.token_ids), 1, salt=salt, images=images))
        if not group.live:
            self.end(group)

    def _fork_if_due(self, group):
        if group.is_to_fork and group.live[0].num_uncomputed == 1:
            group.is_to_fork = False
            self._fork(group, keeps_parent=True)

    def _fork(self, group, keeps_parent):
        kept = group.live if keeps_parent else []
        children = [self.rng.choice(group.live).fork() for _ in range(group.max_sequences - len(kept))]
        for child in children:
            child.fork_cache()
        for parent in group.live:
            if not keeps_parent:
                parent.cache.release()
        group.live = kept + children
        return group.live.copy()

    def _generate(self, sequence):
        drafts, sequence.drafts = sequence.drafts, []
        num_accepted = self.rng.choice([len(drafts), self.rng.randint(0, len(drafts))])
        sequence.token_ids.extend([*drafts[:num_accepted], self.rng.randrange(NUM_TOKENS)])
        if drafts:
            sequence.cache.keep_drafts(num_accepted)
            assert sequence.num_uncomputed == 1
            self.seen.update(accepted=num_accepted, rejected=len(drafts) - num_accepted)
            self.seen["drafts that were partly right"] += 0 < num_accepted < len(drafts)
