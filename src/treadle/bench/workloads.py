"""The five workloads by which generation is measured. Answers have a fixed length, and are greedy by default."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

# Gives the next stretch of token ids, so that no two prompts share a prefix by accident.
Take = Callable[[int], list[int]]


@dataclass(frozen=True)
class Workload:
    """The requests to time, and how many of them run at once."""

    # (prompt ids, tokens to generate)
    requests: list[tuple[list[int], int]]
    concurrency: int = 1
    # Whether the rate counts the prompts' tokens, and not the generated ones.
    rates_prompt: bool = False
    temperature: float = 0

    @property
    def num_rated_tokens(self) -> int:
        return sum(len(prompt) if self.rates_prompt else count for prompt, count in self.requests)

    @property
    def longest(self) -> int:
        return max(len(prompt) + count for prompt, count in self.requests)


@dataclass
class Measurement:
    """The result of one run of a workload."""

    seconds: float
    tokens_per_second: float
    # Each step reads the weights once.
    weight_bytes_per_second: float | None = None
    # Seconds by kind of work.
    profile: dict[str, float] = field(default_factory=dict)
    # By unit: what the run reached, and what the machine can.
    peaks: dict[str, tuple[float, float]] = field(default_factory=dict)
    # For each request, the seconds to its first token, and the mean seconds between its later ones.
    first_token_seconds: list[float] = field(default_factory=list)
    between_token_seconds: list[float] = field(default_factory=list)
    # Of the prompts' tokens, those that a server says it found in its cache.
    num_cached_tokens: int = 0


def batch(take: Take, concurrency: int = 16) -> Workload:
    return Workload([(take(16), 128) for _ in range(concurrency)], concurrency)


def _serve(take: Take) -> Workload:
    """Eight clients of a small assistant, whose 24 turns share one system prompt."""
    lengths = random.Random(0)
    system_prompt = take(512)
    requests = []
    for _ in range(24):
        prompt = system_prompt + take(lengths.randint(32, 160))
        requests.append((prompt, lengths.randint(32, 128)))
    return Workload(requests, concurrency=8)


def warm_up(take: Take) -> Workload:
    return Workload([(take(32), 4)])


WORKLOADS: dict[str, Callable[[Take], Workload]] = {
    "decode": lambda take: Workload([(take(8), 128)]),
    "prefill": lambda take: Workload([(take(512), 1)], rates_prompt=True),
    "long": lambda take: Workload([(take(4096), 1)], rates_prompt=True),
    "batch": batch,
    "serve": _serve,
}


def token_source(text_ids: list[int], vocab_size: int) -> Take:
    """The text's ids and then, when they run out, random ones. Speed does not depend on which."""
    generator = random.Random()
    ids: Iterator[int] = itertools.chain(text_ids, (generator.randrange(vocab_size) for _ in itertools.count()))
    return lambda count: list(itertools.islice(ids, count))
