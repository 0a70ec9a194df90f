"""What eviction and the integer caches save, and what they cost. See docs/performance.md.

python -m benchmarks.long_context --text wiki.test.raw
"""

import argparse
import math
import time
from pathlib import Path
from statistics import fmean, median

from treadle import LLM, CacheConfig, CacheEvictionConfig, SamplingParams

EVICTIONS = {
    "none": None,
    "norm_sum": CacheEvictionConfig(),
    "sum": CacheEvictionConfig(aggregation="sum"),
    "only start and recent": CacheEvictionConfig(recent_size=640),
}
WINDOW, NUM_WINDOWS = 2048, 4


def steady_speed(llm: LLM, text_ids: list[int]) -> None:
    engine = llm.llm_engine
    engine.reset_cache(CacheConfig(num_blocks=1000 // 16, eviction=CacheEvictionConfig()))
    engine.add_request(
        "long", {"prompt_token_ids": text_ids[:16]}, SamplingParams(max_tokens=4000, ignore_eos=True, seed=0)
    )
    for first in range(0, 4000, 500):
        start = time.perf_counter()
        for _ in range(500):
            engine.core.step()
        print(f"tokens {first} to {first + 500}: {500 / (time.perf_counter() - start):.1f} a second", flush=True)
    assert not engine.has_unfinished_requests()


def perplexities(llm: LLM, text_ids: list[int]) -> None:
    """Over the second half of each window, all of which is past the cap."""
    windows = [{"prompt_token_ids": text_ids[index * WINDOW :][:WINDOW]} for index in range(NUM_WINDOWS)]
    for name, eviction in EVICTIONS.items():
        llm.llm_engine.reset_cache(CacheConfig(eviction=eviction))
        results = llm.generate(windows, SamplingParams(max_tokens=0), use_tqdm=False)
        scores = [
            next(iter(entry.values())).logprob for each in results for entry in each.prompt_logprobs[WINDOW // 2 :]
        ]
        print(f"perplexity with {name}: {math.exp(-fmean(scores)):.3f}", flush=True)


def cache_speeds(llm: LLM, text_ids: list[int]) -> None:
    """An engine for each kind of cache. They take turns at every step."""
    args = llm.llm_engine.args
    engines = {dtype: type(llm.llm_engine)(args.replace(kv_cache_dtype=dtype)) for dtype in ("float16", "auto", "int8")}
    print(*(engine.infer_engine.describe() for engine in engines.values()), sep="\n")
    for turn in range(3):
        prompt = {"prompt_token_ids": text_ids[turn * 4096 :][:4096]}
        seconds: dict[str, list[float]] = {dtype: [] for dtype in engines}
        for engine in engines.values():
            engine.add_request("long", prompt, SamplingParams(max_tokens=129, ignore_eos=True))
        while engines["float16"].has_unfinished_requests():
            for dtype, engine in engines.items():
                start = time.perf_counter()
                engine.core.step()
                seconds[dtype].append(time.perf_counter() - start)
        for dtype in ("auto", "int8"):
            prompt_ratio = sum(seconds["float16"][:-128]) / sum(seconds[dtype][:-128])
            decode_ratio = median(seconds["float16"][-128:]) / median(seconds[dtype][-128:])
            print(f"{dtype} over float16: prompt {prompt_ratio:.2f}x, decode {decode_ratio:.2f}x", flush=True)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (steady_speed, perplexities, cache_speeds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--only", default=",".join(measures))
    options = parser.parse_args()
    llm = LLM(options.model, quantization="q8")
    text_ids = llm.get_tokenizer().encode(options.text.read_text(encoding="utf-8"), add_special_tokens=False)
    for name in options.only.split(","):
        measures[name](llm, text_ids)
