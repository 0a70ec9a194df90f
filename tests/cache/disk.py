"""What the tests of the prefix cache on disk share."""

from tests.support import generate_one, greedy, ids_prompt, random_ids
from treadle import LLM

# Nine whole blocks can be skipped.
PROMPT, NUM_SKIPPABLE = random_ids(150), 144
PARAMS = greedy(5, ignore_eos=True, logprobs=3)
# The source of a registered family, with a place for its scale of attention.
FAMILY = """
from treadle import register_model
from treadle.modeling import DecoderConfig, decoder_layer, decoder_model, read_config, read_rope, self_attention

@register_model("llama")
def build(hf_config):
    config = read_config(DecoderConfig, hf_config)
    rope = read_rope(hf_config, config.head_size)
    return decoder_model(config, lambda at: decoder_layer(config, at, self_attention(config, at, rope, scale=%s)))
"""


def answer(llm, token_ids=PROMPT, params=PARAMS, **fields):
    return generate_one(llm, ids_prompt(token_ids, **fields), params)


def run_once(model, cache_dir, token_ids=PROMPT, params=PARAMS, cache_salt=None, **options):
    """One request on a new engine."""
    with LLM(model, prefix_cache_dir=cache_dir, **{"num_kv_blocks": 64, **options}) as llm:
        return answer(llm, token_ids, params, cache_salt=cache_salt)


def pieces_in(cache_dir):
    """The files that were used last come first. Those of one sequence are in the order of their positions."""
    return sorted(cache_dir.glob("*/" + "?" * 64), key=lambda path: -path.stat().st_mtime_ns)
