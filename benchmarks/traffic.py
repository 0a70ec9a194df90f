"""The bytes that cross the loopback interface for each token, between two ranks in processes. Nothing else may use it.

python -m benchmarks.traffic
"""

import psutil

from treadle import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LAYOUTS = {
    "two stages": {"pipeline_parallel_size": 2},
    "two torch ranks": {"tensor_parallel_size": 2, "backend": "torch"},
}


def bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


if __name__ == "__main__":
    for name, layout in LAYOUTS.items():
        with LLM(MODEL, enable_prefix_caching=False, **layout) as llm:
            for kind, prompt_length, answer_length in (("generated", 1, 64), ("prompt", 512, 1)):
                before, params = bytes_sent(), SamplingParams(max_tokens=answer_length, ignore_eos=True)
                llm.generate({"prompt_token_ids": [1] * prompt_length}, params, use_tqdm=False)
                each = (bytes_sent() - before) / max(prompt_length, answer_length)
                print(f"{name}: {each:,.0f} bytes for a {kind} token")
