"""Runs a real engine on a simulated machine: its models follow a script, and their steps only advance a clock."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support import greedy, ids_prompt
from treadle.decoding.rows import _POSITION_STRIDE
from treadle.engine import core
from treadle.engine.speculation import draft_model
from treadle.ops import SCORED_TOKEN, SampledTokens

# The seconds of a step by its rows.
MACHINES: dict[str, Callable[[int], float]] = {
    "a sharp roofline": lambda rows: max(0.05, 0.004 * rows),
    "little arithmetic to spare": lambda rows: max(0.05, 0.0085 + 0.0105 * rows),
    "no arithmetic to spare": lambda rows: 0.005 + 0.045 * rows,
    "no overlap": lambda rows: 0.05 + 0.003 * rows,
    "tiles of four rows": lambda rows: 0.03 + 0.02 * math.ceil(rows / 4),
    "experts": lambda rows: 0.01 + 0.6 * (1 - (15 / 16) ** rows) + 0.003 * rows,
}


@dataclass
class Script:
    prompt: list[int]
    answer: list[int]
    # For each token of the answer, the draft model's guess and its log-probability.
    guesses: list[tuple[int, float]]
    salt: str | None = None


class Replay:
    """`seconds` counts the steps' times without the drift and the noise that the engine sees in them."""

    def __init__(self, engine, monkeypatch, seconds_of, draft_share=0.08):
        self.engine, self.seconds_of, self.draft_share = engine, seconds_of, draft_share
        self.seconds = self.clock = 0.0
        self.num_draft_steps = 0
        self._rng, self._scripted = random.Random(0), {}
        for module in (core, draft_model):
            monkeypatch.setattr(module, "perf_counter", lambda: self.clock)
        engine.core.executor.forward = lambda inputs: self._step(inputs, is_draft=False)
        if executor := getattr(engine.core.drafter, "executor", None):
            executor.forward = lambda inputs: self._step(inputs, is_draft=True)

    def run(self, scripts):
        """Serves them all at once. Returns the seconds that this took."""
        start, handles = self.seconds, []
        for index, script in enumerate(scripts):
            prompt = ids_prompt(script.prompt, cache_salt=script.salt)
            params = greedy(len(script.answer), ignore_eos=True, detokenize=False, seed=index)
            handles.append(self.engine.add_request(str(index), prompt, params))
            # A row's noise key tells its request and its position.
            for position, each in enumerate(zip(script.answer, script.guesses, strict=True), len(script.prompt)):
                self._scripted[(handles[-1].request.rules.noise_seed + position * _POSITION_STRIDE) % 2**64] = each
        while self.engine.has_unfinished_requests():
            self.engine.step()
        assert [list(handle.read_all()[0].token_ids) for handle in handles] == [script.answer for script in scripts]
        return self.seconds - start

    def _step(self, inputs, is_draft):
        self.num_draft_steps += is_draft
        seconds = self.seconds_of(len(inputs.input_ids)) * (self.draft_share if is_draft else 1)
        self.seconds += seconds
        stall = 3 if self._rng.random() < 0.01 else 1
        self.clock += seconds * (1 + 0.3 * math.sin(self.seconds / 3)) * self._rng.uniform(0.93, 1.07) * stall
        rows = [self._scripted[key] for key in inputs.sampling.noise_keys.tolist()]
        chosen = [(*guess, 1, 0) if is_draft else (token_id, 0, 1, 0) for token_id, guess in rows]
        return SampledTokens(np.array(chosen, SCORED_TOKEN), *np.empty((2, 0), SCORED_TOKEN))
