"""Throws seeded mixes of requests at engines of random shapes, and compares each result with the request alone."""

import os
import random
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import pytest

from tests.support import TINY_VOCAB, assert_no_block_is_held, ids_prompt
from treadle import GenerationStatus, RequestOutputKind, SamplingParams
from treadle.frontend.prompts import ChatPrompt
from treadle.text.answers.calls import HERMES
from treadle.text.answers.tools import ToolUse
from treadle.text.answers.turn import Tags, Turn

MAX_STEPS, MAX_WAITS = 5000, 300
# `make mixes` runs several times as many as the tests ask for.
MIXES_FACTOR = int(os.environ.get("TREADLE_MIXES_FACTOR", "1"))
REGEX = "(ab|[a-e]c|é){2,30}"
# Its markers are short, so that a random model can be biased towards them.
TURN_WITH_TOOLS = Turn(
    reasoning=Tags("(", ")"),
    calls=replace(HERMES, opening="<<"),
    tools=ToolUse.from_request([{"function": {"name": "cut"}}], "auto", parallel=True),
)


class Asked(NamedTuple):
    prompt: Any
    params: SamplingParams
    # Keywords that both `add_request` and `generate` take.
    options: dict = {}  # noqa: RUF012


class Variation:
    """Lets a capability join the mixes. This one changes nothing."""

    # The most tokens that a step may have to take at once, whatever its budget.
    longest_chunk = 0

    def vary(self, rng, requests):
        """Takes and returns a list of `Asked`."""
        return requests

    def events(self, asked, result):
        """Counts, by name, what happened to a request that finished. Each has to happen now and then."""
        return {}


def random_params(rng, may_fork):
    def sometimes(**fields):
        return fields if rng.random() < 0.25 else {}

    kinds = [
        {"temperature": 0},
        {"temperature": rng.uniform(0.5, 2), **sometimes(top_k=20), **sometimes(top_p=0.8), **sometimes(min_p=0.05)},
        {"max_tokens": 0, "min_tokens": 0},
        {"n": rng.randint(2, 4)},
        {"num_beams": 3, "n": rng.randint(1, 3), "length_penalty": rng.choice([0.0, 1.0])},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "n": 4},
    ]
    fields = {
        "max_tokens": rng.randint(3, 40),
        "seed": rng.randrange(1000),
        "logprobs": rng.randint(0, 2),
        "output_kind": rng.choice(list(RequestOutputKind)),
        **sometimes(prompt_logprobs=1),
        **sometimes(echo=True),
        **sometimes(stop=[rng.choice("aeiou"), "xy"], min_tokens=2),
        **sometimes(stop_token_ids=rng.sample(range(TINY_VOCAB), 6)),
        **sometimes(repetition_penalty=1.3, frequency_penalty=0.5, no_repeat_ngram_size=2),
        **sometimes(structured_outputs={"regex": REGEX}),
        # With few tokens to choose from, an answer repeats itself, and prompt lookup is often right.
        **sometimes(
            allowed_token_ids=rng.sample(range(TINY_VOCAB), 24),
            logit_bias=dict.fromkeys(rng.sample(range(TINY_VOCAB), 99), 9),
        ),
    }
    if "structured_outputs" in fields:
        fields |= {"allowed_token_ids": None, "no_repeat_ngram_size": 0}
    return SamplingParams(**fields | rng.choice(kinds if may_fork else kinds[:3]))


def request_with_tools(rng, token_ids, may_fork, tokenizer, favourite):
    """The model may reason, repeating itself, and then chooses between a call and an answer."""
    *liked, favourite_id = tokenizer.encode("()<az" + favourite, add_special_tokens=False)
    params = random_params(rng, may_fork).replace(
        structured_outputs={"regex": REGEX},
        logit_bias=dict.fromkeys(liked, 12) | {favourite_id: rng.choice([14, 40, 40])},
        allowed_token_ids=None,
        no_repeat_ngram_size=0,
        thinking_token_budget=rng.randint(0, 8),
    )
    return ChatPrompt(None, token_ids, replace(TURN_WITH_TOOLS, is_open=rng.random() < 0.5)), params


def random_requests(rng, may_fork, tokenizer):
    prefixes = [rng.choices(range(TINY_VOCAB), k=length) for length in (40, rng.choice([70, 280]))]

    def random_prompt():
        prefix = rng.choice(prefixes)[: rng.choice([0, 33, 999, 999])]
        return prefix + rng.choices(range(TINY_VOCAB), k=rng.randint(1, 25))

    requests = [(ids_prompt(random_prompt()), random_params(rng, may_fork)) for _ in range(rng.randint(5, 12))]
    requests += [request_with_tools(rng, random_prompt(), may_fork, tokenizer, favourite) for favourite in "<z"]
    rng.shuffle(requests)
    return [Asked(*each) for each in requests]


def is_call(answer):
    return "<<\n" in answer.text


def blocks_needed(prompt, params, block_size, eviction):
    if eviction:
        return max(params.n, params.num_beams) * (eviction.max_cache_size // block_size + 1)
    length = len(prompt["prompt_token_ids"])
    shared = length // block_size
    return shared + max(params.n, params.num_beams) * (-(-(length + params.max_tokens) // block_size) - shared)


def starve_the_window_blocks(engine, longest_chunk):
    """Leaves enough for the widest request and one step."""
    cache, args = engine.infer_engine.cache_config, engine.args
    step = max(args.max_num_batched_tokens, longest_chunk) + (0 if args.enable_chunked_prefill else 1024)
    count = 4 * (-(-engine.infer_engine.sliding_window // cache.block_size) + 2) + -(-step // cache.block_size)
    engine.reset_cache(replace(cache, num_window_blocks=count))


def join(whole, delta):
    for index, piece in delta.items():
        text, token_ids, logprobs = whole.get(index, ("", [], []))
        whole[index] = text + piece.text, token_ids + piece.token_ids, logprobs + piece.logprobs


def run_mix(rng, engine, requests, with_priorities):
    """Requests arrive late, pause, resume and are cancelled. Returns the handles and their joined deltas."""
    handles, deltas, paused = [], [], []
    for _ in range(MAX_STEPS):
        while len(handles) < len(requests) and rng.random() < 0.6:
            prompt, params, options = requests[len(handles)]
            priority = rng.randint(0, 2) * with_priorities
            handles.append(engine.add_request(str(len(handles)), prompt, params, priority, **options))
            deltas.append({})
        live = [handle for handle in handles if handle.status is GenerationStatus.RUNNING]
        if not live and len(handles) == len(requests):
            return handles, deltas
        if live and rng.random() < 0.05:
            paused.append(rng.choice(live))
            paused[-1].pause()
        if paused and rng.random() < 0.08:
            paused.pop(0).resume()
        if live and rng.random() < 0.006:
            rng.choice(live).cancel()
        can_progress = any(handle.status is GenerationStatus.RUNNING and handle not in paused for handle in live)
        steps_before = engine.stats.num_steps
        # A step returns early if all that could run are waiting for another thread.
        for _ in range(MAX_WAITS):
            if engine.core.step() is None or engine.stats.num_steps > steps_before:
                break
        assert engine.stats.num_steps > steps_before or not can_progress
        for handle, joined in zip(handles, deltas, strict=True):
            join(joined, handle.read())
    pytest.fail("the run did not end")


def check_mixes(make, name, num_mixes, like=lambda expected: expected, variation=None, **options):
    """It goes on beyond `num_mixes` while an event is still too rare.

    `like` wraps what is expected, as the fixture does. `options` are for the engines that get the mixes.
    """
    variation, num_mixes = variation or Variation(), num_mixes * MIXES_FACTOR
    alone = make(enable_prefix_caching=False, num_threads=1)
    seen, seen_in_variation, evicts = Counter(), Counter(), alone.llm_engine.args.cache_eviction
    is_hybrid = alone.llm_engine.infer_engine.cache_config.num_state_slots
    for seed in range(4 * num_mixes):
        rng = random.Random(f"{name}{seed}")
        static, block_size, with_priorities = seed % 10 == 9, rng.choice([16, 16, 32, 48]), rng.random() < 0.4
        if evicts:
            static, block_size = False, 16
        requests = variation.vary(rng, random_requests(rng, may_fork=not static, tokenizer=alone.get_tokenizer()))
        engine = make(
            cache_type="static" if static else "paged",
            block_size=block_size,
            num_kv_blocks=max(blocks_needed(each.prompt, each.params, block_size, evicts) for each in requests)
            + rng.choice([0, 0, 3, 100]),
            max_num_batched_tokens=rng.choice([4, 7, 30, 64, 512]),
            max_num_seqs=rng.choice([2, 6, 256]),
            enable_prefix_caching=rng.random() < 0.8,
            enable_chunked_prefill=rng.random() < 0.85,
            scheduling_policy="priority" if with_priorities else "fcfs",
            num_threads=rng.randint(1, 3),
            num_state_slots=rng.choice([8, 11, 60]) if is_hybrid else None,
            **options,
        ).llm_engine
        if engine.infer_engine.sliding_window:
            starve_the_window_blocks(engine, variation.longest_chunk)
        handles, deltas = run_mix(rng, engine, requests, with_priorities)

        for asked, handle, joined in zip(requests, handles, deltas, strict=True):
            prompt, params, keywords = asked
            if handle.status is GenerationStatus.CANCEL:
                seen["cancellations"] += 1
                continue
            result, expected = handle.whole_output(), alone.generate(prompt, params, use_tqdm=False, **keywords)[0]
            assert handle.status is GenerationStatus.FINISHED, seed
            assert (result.outputs, result.prompt_logprobs) == like((expected.outputs, expected.prompt_logprobs)), seed
            whole = {each.index: (each.text, each.token_ids, each.logprobs) for each in expected.outputs}
            assert joined == like(whole), seed
            assert result.metrics.num_generation_tokens == expected.metrics.num_generation_tokens, seed
            if isinstance(prompt, ChatPrompt) and params.num_beams == 1:
                seen["calls"] += any(map(is_call, result.outputs))
                seen["answers beside tools"] += not all(map(is_call, result.outputs))
            for event, count in variation.events(asked, result).items():
                seen_in_variation[event] += count
            seen["prefix hits"] += result.num_cached_tokens > 0
            seen["preempted groups"] += len(result.outputs) > 1 and result.metrics.num_preemptions > 0
        assert_no_block_is_held(engine)
        stats = engine.stats
        seen.update(preemptions=stats.num_preemptions, copies=stats.num_block_copies)
        if "speculative_config" in options:
            seen.update(accepted=stats.num_accepted_tokens, rejected=stats.num_draft_tokens - stats.num_accepted_tokens)
        rarest = min([*seen.values(), *seen_in_variation.values()], default=0)
        has_every_event = len(seen) == 7 + 2 * ("speculative_config" in options)
        if seed + 1 >= num_mixes and has_every_event and rarest >= max(1, num_mixes // 8):
            return
    pytest.fail(f"an event is too rare: {seen}, {seen_in_variation}")
