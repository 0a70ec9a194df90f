"""Sorts sentences from the most natural to the least, by scoring them without generating anything.

python examples/rank_sentences.py [MODEL]
"""

import math
import sys

from treadle import LLM, SamplingParams

SENTENCES = [
    "Loom the at sat weaver the.",
    "The weaver sat at the loom.",
    "The loom sat at the weaver.",
]

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8")
perplexities = {}
for result in llm.generate(SENTENCES, SamplingParams(max_tokens=0)):
    # The first token has nothing before it, and so no probability.
    scored = list(zip(result.prompt_token_ids, result.prompt_logprobs, strict=True))[1:]
    perplexities[result.prompt] = math.exp(-sum(entry[token].logprob for token, entry in scored) / len(scored))
for sentence in sorted(perplexities, key=perplexities.get):
    print(f"{perplexities[sentence]:8.1f}  {sentence}")
