"""Seeded random traffic through the scheduler and every combination of caches. `Simulation` does the checking."""

import math
import random
from collections import Counter

import pytest

from tests.engine.simulation import NUM_TOKENS, FakeStore, FakeTile, Job, Simulation
from treadle.cache import blocks, disk, pool, prefix, recurrent, windowed
from treadle.cache_layout import CacheLayout
from treadle.config import CacheEvictionConfig, SchedulerConfig
from treadle.images.spans import ImageSpan, PromptImages
from treadle.ops import DRAFT_PLACES

NUM_SEEDS, MAX_STEPS = 60, 3000
KINDS = [
    "full",
    "full window",
    "full state",
    "full window state",
    "full evicting",
    "static",
    "static window",
    "static window state",
    "full disk",
    "full window disk",
    "full state disk",
    "full window state disk",
    "full state images",
    "static window whole images",
    "full window disk whole images",
]


def random_jobs(rng, may_fork):
    def tokens(count):
        return rng.choices(range(NUM_TOKENS), k=count)

    stems, jobs = [tokens(9), tokens(30)], []
    for _ in range(rng.randint(4, 12)):
        stem = rng.choice(stems)
        prompt = stem[: rng.choice([0, rng.randint(0, len(stem)), 99, 99])] + tokens(rng.randint(1, 9))
        # A later prompt may go on from this one, as the next turn of a conversation does.
        stems.append(prompt[:40])
        width = rng.choice([1, 1, 2, 3]) if may_fork else 1
        in_lockstep = width > 1 and rng.random() < 0.5
        salt = rng.choice([None, None, None, "salt"])
        priority, client = rng.choice([0, 0, 0, 1, 2]), rng.choice([None, None, "a", "b"])
        jobs.append(Job(prompt, rng.randint(1, 14), width, in_lockstep, priority, salt, client))
    return jobs


def add_images(rng, jobs, are_seen_whole):
    """Their ids are like any others, so only their keys tell them from each other and from text."""
    bounds = sorted(rng.sample(range(28), 6))
    for job in jobs:
        spans = tuple(
            ImageSpan(start, FakeTile(b"%d %d" % (end - start, rng.random() < 0.08), end - start))
            for start, end in zip(bounds[::2], bounds[1::2], strict=True)
            if end < len(job.prompt) and rng.random() < 0.95
        )
        job.images = PromptImages(spans, are_seen_whole, have_axes=False) if spans else None


def tight_layout(rng, kinds, jobs):
    """Each pool can hold the most demanding job alone, and often no more."""
    size, window = rng.choice([2, 4, 5]), rng.randint(1, 12) if "window" in kinds else 0
    eviction = CacheEvictionConfig(size, size, 4 * size) if "evicting" in kinds else None

    def blocks_for(job):
        length = math.ceil((len(job.prompt) + job.max_tokens) / size)
        if eviction and length > 5:
            return job.width * 5
        # Samples fork before the last token of the prompt.
        shared = (len(job.prompt) - 1) // size
        return shared + job.width * (length - shared)

    def spare():
        return rng.choice([0, 0, 2, 40])

    widest = max(job.width for job in jobs)
    whole = [span for job in jobs if job.images and job.images.are_seen_whole for span in job.images.spans]
    image_blocks = max([0, *(math.ceil(span.tile.num_tokens / size) for span in whole)])
    return CacheLayout(
        block_size=size,
        num_blocks=max(map(blocks_for, jobs)) + spare(),
        window=window,
        num_window_blocks=widest * (math.ceil(window / size) + 2) + max(1, image_blocks) + spare() if window else 0,
        num_state_slots=2 * widest + spare() if "state" in kinds else 0,
        cache_type="static" if "static" in kinds else "paged",
        enable_prefix_caching=rng.random() < 0.85,
        eviction=eviction,
    )


def run_traffic(kinds, seed):
    """Returns what happened. With a disk, the prompts come again after a restart, and so do some answers."""
    rng = random.Random(f"{kinds}{seed}")
    jobs = random_jobs(rng, may_fork="static" not in kinds)
    if "images" in kinds:
        add_images(rng, jobs, "whole" in kinds)
    layout = tight_layout(rng, kinds, jobs)
    if "disk" not in kinds:
        return serve(rng, layout, jobs).seen
    store = FakeStore(rng)
    first = serve(rng, layout, jobs.copy(), store)
    return first.seen + serve(rng, layout, jobs + first.sequels[:9], store).seen


def serve(rng, layout, jobs, store=None):
    """Jobs arrive late, pause, stall, resume and are cancelled, also during a step."""
    is_static = layout.cache_type == "static"
    config = SchedulerConfig(
        rng.choice([3, 7, 20, 200]), 1 if is_static else rng.choice([2, 5, 99]), rng.random() < 0.85
    )
    simulation, with_drafts = Simulation(rng, layout, config, store), rng.random() < 0.5
    for _ in range(MAX_STEPS):
        while jobs and rng.random() < 0.3:
            simulation.add(jobs.pop(0))
        if not (simulation.groups or jobs):
            assert simulation.cache_manager.usage == 0
            return simulation
        for group in simulation.groups:
            group.paused = rng.random() < (0.8 if group.paused else 0.03)
            group.is_stalled = rng.random() < (0.6 if group.is_stalled else 0.03)
        cancelled = rng.choice(simulation.groups) if simulation.groups and rng.random() < 0.02 else None
        simulation.step(rng.choice([None, None, 1, 30]), with_drafts, cancel_in_flight=cancelled)
    pytest.fail("the jobs did not end")


@pytest.mark.parametrize("kinds", KINDS)
def test_every_step_reads_the_right_values_and_leaves_the_pools_whole(kinds):
    seen = Counter()
    for seed in range(NUM_SEEDS):
        try:
            seen += run_traffic(kinds, seed)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    wanted = {"prefix hits", "accepted", "rejected", "drafts that were partly right"}
    if "static" not in kinds:
        wanted |= {"preemptions", "copies", "beams that wait"}
    if "static" in kinds or "state" in kinds:
        wanted.add("hits within a block")
    if "state" in kinds:
        wanted.add("drafts kept for a sequence that is not in the step")
    if "evicting" in kinds:
        wanted.add("evictions")
    if "disk" in kinds:
        wanted |= {"restores", "restores that outlast a step", "restores after a preemption"}
        wanted |= {"entries reused before they are saved", "cancellations during a read"}
    if "state disk" in kinds:
        wanted.add("restores within a block")
    if "images" in kinds:
        wanted |= set() if "whole" in kinds else {"chunks that end within an image"}
        if "static" not in kinds:
            wanted |= {"hits up to an image's end", "steps beside a wait for an image", "images after a preemption"}
    assert all(seen[event] >= 10 for event in wanted), seen


def test_a_stalled_request_gives_up_its_slot_but_not_its_place():
    simulation = Simulation(random.Random(0), CacheLayout(block_size=4, num_blocks=99), SchedulerConfig(max_num_seqs=1))
    first, second = simulation.add(Job([1, 2], 9)), simulation.add(Job([3, 4], 9))
    served = []
    for first.is_stalled in (False, True, True, False):
        served += [each.group for each in simulation.step().groups]
    assert served == [first, second, second, first]


def test_a_request_with_an_image_does_not_take_the_static_buffer_from_a_more_urgent_one():
    layout = CacheLayout(block_size=4, num_blocks=99, cache_type="static")
    simulation = Simulation(random.Random(0), layout, SchedulerConfig(max_num_batched_tokens=4, max_num_seqs=1))
    simulation.add(Job([1] * 30, 1, priority=1, images=PromptImages((ImageSpan(9, FakeTile(b"", 9)),), False, False)))
    simulation.step()
    urgent = simulation.add(Job([2] * 12, 1))
    for _ in range(3):
        simulation.step()
    assert not urgent.live


def test_a_step_of_a_hybrid_model_takes_as_many_drafts_as_it_can_remember_without_a_free_slot():
    layout = CacheLayout(block_size=4, num_blocks=999, num_state_slots=40)
    simulation = Simulation(random.Random(0), layout, SchedulerConfig())
    for _ in range(40):
        simulation.add(Job([1], 30))
    simulation.step()
    assert simulation.cache_manager.usage == 1
    assert [simulation.step(with_drafts=True).num_tokens for _ in range(3)] == [40 + DRAFT_PLACES] * 3


def hog(rng):
    """The jobs of a client that could fill every slot and every step for long."""
    client, rules_cost = object(), rng.choice([0, 0, 12])

    def job(length, width=1, in_lockstep=False):
        prompt = rng.choices(range(NUM_TOKENS), k=length)
        return Job(prompt, 99, width, in_lockstep, client=client, rules_cost=rules_cost)

    return rng.choice([[job(5, 80)], [job(5, 40, True)], [job(900)], [job(rng.randint(1, 9)) for _ in range(60)]])


def roomy_simulation(rng, max_num_seqs):
    return Simulation(rng, CacheLayout(block_size=16, num_blocks=1500), SchedulerConfig(64, max_num_seqs))


@pytest.mark.parametrize("seed", range(16))
def test_a_short_request_is_served_at_once_beside_any_hogs_and_they_go_on_too(seed):
    rng = random.Random(seed)
    simulation, target_tokens = roomy_simulation(rng, rng.choice([4, 32, 256])), rng.choice([None, 24, 200])
    clients = {simulation.add(job).client for _ in range(rng.randint(1, 3)) for job in hog(rng)}
    served = set()
    # Long prompts are read one after the other, so the last may have to wait for some time.
    for number in range(150):
        if number >= 20 and clients <= served:
            return
        short = simulation.add(Job(rng.choices(range(NUM_TOKENS), k=rng.randint(1, 8)), 1))
        schedules = [simulation.step(target_tokens) for _ in range(2)]
        assert not short.live
        served |= {each.group.client for schedule in schedules for each in schedule.groups}
    pytest.fail("a client was never served")


def test_wide_requests_get_equal_slots():
    simulation = roomy_simulation(random.Random(0), max_num_seqs=21)
    for width in (90, 3, 30):
        simulation.add(Job([1], 9, width))
    assert [len(each.sequences) for each in simulation.step().groups] == [3, 9, 9]


def test_an_urgent_wide_request_keeps_every_slot():
    simulation = roomy_simulation(random.Random(0), max_num_seqs=8)
    later, urgent = simulation.add(Job([2], 1, priority=1)), simulation.add(Job([1], 3, width=24))
    while urgent.live:
        assert [each.group for each in simulation.step().groups] == [urgent]
    assert [each.group for each in simulation.step().groups] == [later]


def test_a_wide_request_is_not_overtaken_for_ever():
    simulation = roomy_simulation(random.Random(0), max_num_seqs=1)
    wide = simulation.add(Job([1], 1, width=10))
    for _ in range(25):
        simulation.add(Job([2], 1))
        simulation.step()
    assert not wide.live


@pytest.mark.parametrize("short_goes_first", [True, False])
def test_a_paced_step_is_cut_for_a_short_prompt_beside_a_long_one(short_goes_first):
    simulation = roomy_simulation(random.Random(0), max_num_seqs=8)
    jobs = [Job([1] * 500, 1), Job([2] * 9, 1, priority=-short_goes_first)]
    _, short = map(simulation.add, jobs)
    assert (simulation.step(60).num_tokens, short.live, simulation.step(60).num_tokens) == (18, [], 60)


FAULTS = {
    "no copy on write": ("full", blocks.BlockTable, "_copy_on_write", lambda self: []),
    "a key that outlives its values": ("full state", pool.Pool, "unregister", lambda self, entry: None),
    "a window that is rewound too far": ("full window", windowed.WindowTable, "can_rewind_to", lambda *_: True),
    "a state that misses its right drafts": ("full state", recurrent.StateTable, "keep_drafts", lambda *_: None),
    "drafts that share a place": ("full state", recurrent.StateTable, "hold_drafts", lambda *_: None),
    "a leaked slot": ("full state", recurrent.StateTable, "_release", lambda *_: None),
    "an entry that is saved after its reuse": ("full disk", pool.Pool, "generation", lambda *_: 0),
    "a state that is saved without its drafts": ("full state disk", recurrent.DraftLog, "kept_for", lambda *_: None),
    "a restored state that gets another's drafts": ("full state disk", recurrent.DraftLog, "forget", lambda *_: None),
    "names that ignore the earlier blocks": ("full disk", disk, "_hash", lambda *parts: b"".join(parts[1:])),
    "keys that ignore images": ("full state images", prefix.Prefix, "images_between", lambda *_: b""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_finds_a_planted_fault(monkeypatch, fault):
    kinds, *patch = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError):
        list(map(run_traffic, [kinds] * NUM_SEEDS, range(NUM_SEEDS)))
