"""How often a model finds a fact that is placed anywhere in a long prompt. See docs/measuring.md.

python -m benchmarks.needle --text wiki.test.raw [--engine '{"quantization": "q8", "kv_cache_dtype": "float16"}']

A haystack is a stretch of the text with many facts in it, from its first token to its last. It is computed once, and
each question then takes the place of the one before it in the cache.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from treadle import EngineArgs, InferEngine, ModelInputs
from treadle.text.loading import load_tokenizer
from treadle.text.tokenizer import Tokenizer

_TRADES = (
    "baker banker barber butcher carpenter dentist doctor farmer fisherman florist gardener hunter jeweller judge "
    "lawyer librarian miner nurse painter pilot plumber poet potter sailor shepherd singer tailor teacher waiter weaver"
)
OWNERS = _TRADES.split()
_STEP = 512
# Room for the chat template, a question and its answer.
_MAX_AROUND = 128
_HAYSTACK_MARK = "\0"


class Fact(NamedTuple):
    owner: str
    number: int

    @property
    def lead(self) -> str:
        return f"The secret number of the {self.owner} is "


class Trial(NamedTuple):
    # Whether greedy decoding gives every token of the number.
    is_found: bool
    logprob: float


def draw_facts(count: int, seed: int) -> list[Fact]:
    generator = random.Random(seed)
    return list(map(Fact, generator.sample(OWNERS, count), generator.sample(range(10_000, 100_000), count)))


def haystack(tokenizer: Tokenizer, text_ids: list[int], facts: list[Fact], length: int) -> list[int]:
    """`length` tokens: the facts, with equal stretches of the text between them."""
    needles = [tokenizer.encode(f"\n{fact.lead}{fact.number}.\n", add_special_tokens=False) for fact in facts]
    room = length - sum(map(len, needles))
    if not 0 <= room <= len(text_ids):
        raise SystemExit("the haystacks are too short for their facts, or the text is too short for the haystacks")
    token_ids = needles[0]
    for stretch, needle in zip(np.array_split(text_ids[:room], len(facts) - 1), needles[1:], strict=True):
        token_ids += [*stretch.tolist(), *needle]
    return token_ids


def chat_around(tokenizer: Tokenizer, fact: Fact) -> tuple[list[int], list[int]]:
    """The ids before the haystack, and those from its end to where the answer's number would start."""
    question = f"{_HAYSTACK_MARK}\nWhat is the secret number of the {fact.owner}?"
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
    )
    before, after = (
        tokenizer.encode(part, add_special_tokens=False) for part in (chat + fact.lead).split(_HAYSTACK_MARK)
    )
    return before, after


def forward(engine: InferEngine, token_ids: list[int], start: int, num_logit_rows: int = 0) -> np.ndarray:
    """Puts tokens after the first `start` in the cache, and gives the logits of the last few."""
    count = len(token_ids)
    inputs = ModelInputs(
        input_ids=np.int32(token_ids),
        position_ids=np.arange(start, start + count, dtype=np.int32),
        past_kv_lengths=np.int32([start]),
        total_kv_lengths=np.int32([start + count]),
        input_offsets=np.int32([0, count]),
        cu_seqlens=np.int32([0, start + count]),
        logit_rows=np.arange(count - num_logit_rows, count, dtype=np.int32),
    )
    return engine.forward(inputs)


def trials(engine: InferEngine, tokenizer: Tokenizer, haystack_ids: list[int], facts: list[Fact]) -> Iterator[Trial]:
    """Asks for each fact."""
    opening, _ = chat_around(tokenizer, facts[0])
    prompt = opening + haystack_ids
    for start in range(0, len(prompt), _STEP):
        forward(engine, prompt[start : start + _STEP], start)
    for fact in facts:
        _, question = chat_around(tokenizer, fact)
        answer = tokenizer.encode(str(fact.number), add_special_tokens=False)
        logits = np.float64(forward(engine, question + answer[:-1], len(prompt), len(answer)))
        logprobs = logits[range(len(answer)), answer] - np.logaddexp.reduce(logits, axis=1)
        yield Trial(is_found=logits.argmax(axis=1).tolist() == answer, logprob=float(logprobs.sum()))


def _figures(results: list[Trial]) -> str:
    found = sum(each.is_found for each in results)
    return f"found {found} of {len(results)}, mean log-probability {fmean(each.logprob for each in results):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--engine", type=json.loads, default={"quantization": "q8"}, help="engine arguments, as JSON")
    parser.add_argument("--length", type=int, default=8000, help="tokens in a haystack")
    parser.add_argument("--haystacks", type=int, default=3)
    parser.add_argument("--facts", type=int, default=20, choices=range(2, len(OWNERS) + 1), metavar="N")
    options = parser.parse_args()

    tokenizer = load_tokenizer(EngineArgs(options.model))
    text_ids = tokenizer.encode(options.text.read_text(encoding="utf-8"), add_special_tokens=False)
    cache = {"cache_type": "static", "max_model_len": options.length + _MAX_AROUND}
    engine = InferEngine.from_pretrained(options.model, **options.engine, **cache)
    if engine.plan.whole.state_specs:
        raise SystemExit("a recurrent state cannot go back to the end of the haystack")
    print(engine.describe())
    everything = []
    for seed in range(options.haystacks):
        facts = draw_facts(options.facts, seed)
        haystack_ids = haystack(tokenizer, text_ids[seed * options.length :], facts, options.length)
        results = list(trials(engine, tokenizer, haystack_ids, facts))
        by_depth = "".join("+" if each.is_found else "-" for each in results)
        print(f"haystack {seed}, first fact to last: {by_depth} {_figures(results)}", flush=True)
        everything += results
    print(f"in all: {_figures(everything)}")


if __name__ == "__main__":
    main()
