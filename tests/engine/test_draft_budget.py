"""Whether drafts pay, on simulated machines."""

import math
import random

import pytest

from tests.engine.replay import MACHINES, Replay, Script
from tests.support import TINY_VOCAB
from treadle import EngineArgs, LLMEngine
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.estimates import StepCost
from treadle.engine.speculation.lookup import Lookup


def tokens_per_second(seconds_of, acceptance, num_streams, num_drafts):
    tokens = num_streams * sum(acceptance**place for place in range(num_drafts + 1))
    return tokens / seconds_of(num_streams * (num_drafts + 1))


# With experts, rows get cheap again in large batches, but the engine takes them to be dear and does not try.
@pytest.mark.parametrize("machine", [name for name in MACHINES if name != "experts"])
@pytest.mark.parametrize(("acceptance", "num_streams"), [(0.95, 1), (0.6, 1), (0.2, 1), (0.8, 4), (0.6, 32)])
def test_drafts_come_near_the_best_fixed_length_on_a_noisy_machine(machine, acceptance, num_streams):
    seconds_of, rng, cost = MACHINES[machine], random.Random(0), StepCost()
    chances = [acceptance**place for place in range(1, 17) for _ in range(num_streams)]
    gains = [
        chance / (1 + sum(chances[: index - index % num_streams]) / num_streams) for index, chance in enumerate(chances)
    ]
    tokens = seconds = 0
    for step in range(400):
        # Lookup has a guess in only some steps.
        has_guesses = step % 4 != 0
        num_drafts = DraftBudget(cost, num_streams, 512).add_best(gains) if has_guesses else 0
        num_rows, drift = num_streams + num_drafts, 1 + 0.3 * math.sin(step / 40)
        cost.observe(num_rows, seconds_of(num_rows) * drift * rng.uniform(0.95, 1.05))
        if has_guesses and step >= 200:
            tokens, seconds = tokens + num_streams + sum(chances[:num_drafts]), seconds + seconds_of(num_rows)
    rates = [tokens_per_second(seconds_of, acceptance, num_streams, length) for length in range(17)]
    assert tokens / seconds >= max(0.85 * max(rates), 0.97 * rates[0])


def chat(seed, length=100):
    """A text that repeats only by chance. Its draft model is right seven times in ten, and knows when it is unsure."""
    rng = random.Random(seed)
    prompt, answer = (rng.choices(range(3, TINY_VOCAB), k=count) for count in (30, length))
    chances = rng.choices([0.25, 0.6, 0.98], [3, 3, 5], k=length)
    guesses = [
        (each if rng.random() < chance else 2, math.log(chance)) for each, chance in zip(answer, chances, strict=True)
    ]
    return Script(prompt, answer, guesses)


def copying(seed):
    script = chat(seed)
    return Script(script.answer, script.answer, [(each, 0.0) for each in script.answer])


@pytest.fixture
def replay(tiny_folder, monkeypatch):
    def start(method, machine, **options):
        config = {"method": method, "model": str(tiny_folder) if method == "draft_model" else None}
        engine = LLMEngine(EngineArgs(tiny_folder, speculative_config=config, num_threads=1, num_kv_blocks=500))
        return Replay(engine, monkeypatch, MACHINES[machine], **options)

    return start


@pytest.mark.parametrize("machine", MACHINES)
def test_no_number_of_streams_loses_speed(replay, machine):
    batches = [[chat(100 * count + seed) for seed in range(count)] for count in (1, 2, 4, 8, 24)]
    batches += [[copying(count), *(chat(-seed) for seed in range(1, count))] for count in (2, 4)]
    seconds = {}
    for method in ("none", "ngram", "draft_model"):
        seconds[method] = list(map(replay(method, machine).run, batches))
        ratios = [plain / own for plain, own in zip(seconds["none"], seconds[method], strict=True)]
        assert min(ratios) >= 0.97, (method, ratios)


def test_a_draft_model_doubles_the_speed_of_one_stream_and_leaves_a_copy_to_lookup(replay):
    plain = replay("none", "a sharp roofline").run([chat(0, 300)])
    drafting = replay("draft_model", "a sharp roofline")
    assert plain / drafting.run([chat(0, 300)]) > 2
    drafting.num_draft_steps = 0
    drafting.run([copying(1)])
    assert drafting.num_draft_steps < 20


@pytest.mark.parametrize("num_slow_steps", [1, 5])
def test_a_draft_model_that_was_slow_at_first_is_used_all_the_same(replay, num_slow_steps):
    drafting = replay("draft_model", "a sharp roofline")
    executor = drafting.engine.core.drafter.executor
    forward = executor.forward

    def stall_at_first(inputs):
        drafting.clock += 5 * (drafting.num_draft_steps < num_slow_steps)
        return forward(inputs)

    executor.forward = stall_at_first
    drafting.run([chat(0, 300)])
    assert drafting.engine.stats.num_accepted_tokens > (150 if num_slow_steps == 1 else 100)


def test_a_stall_in_the_first_step_with_drafts_does_not_put_an_end_to_them(replay):
    drafting = replay("draft_model", "a sharp roofline")
    executor, stalls = drafting.engine.core.executor, [drafting.seconds_of(1)]
    forward = executor.forward

    def stall_once(inputs):
        if stalls and 1 < len(inputs.input_ids) < 10:
            drafting.clock += stalls.pop()
        return forward(inputs)

    executor.forward = stall_once
    drafting.run([chat(0, 12)])
    assert not stalls
    for _ in range(2):
        drafting.run([chat(seed, 50) for seed in (1, 2)])
    assert drafting.engine.stats.num_accepted_tokens > 40


def test_a_draft_model_that_is_slower_than_its_target_is_tried_ever_less(replay):
    drafting, counts = replay("draft_model", "a sharp roofline", draft_share=2), []
    for seed in range(3):
        drafting.num_draft_steps = 0
        drafting.run([chat(seed, 900)])
        counts.append(drafting.num_draft_steps)
    assert 0 < counts[0] < 20
    assert counts[-1] < 5


def test_beside_quick_steps_lookup_rests_while_it_finds_nothing_and_wakes_for_a_copy(replay, monkeypatch):
    looking, looks, advance = replay("ngram", "a sharp roofline"), [], Lookup.advance
    looking.seconds_of = lambda rows: 0.002
    monkeypatch.setattr(Lookup, "advance", lambda *arguments: looks.append(None) or advance(*arguments))
    answer = [*range(3, 203)] * 2
    looking.run([Script([2], answer, [(0, 0.0)] * len(answer))])
    assert len(looks) < 70
    assert looking.engine.stats.num_accepted_tokens > 170


def test_a_step_looks_at_a_few_of_many_streams_and_comes_to_each(replay, monkeypatch):
    looking, looks, advance = replay("ngram", "no arithmetic to spare"), [], Lookup.advance
    monkeypatch.setattr(Lookup, "advance", lambda *arguments: looks.append(arguments[0]) or advance(*arguments))
    looking.run([chat(seed, 20) for seed in range(40)])
    assert len(looks) <= 8 * looking.engine.stats.num_steps
    assert len(set(looks)) == 40
