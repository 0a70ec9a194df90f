"""Prompts for the tiny checkpoints, and what an engine does for them."""

from typing import NamedTuple

from tests.images.tiny import FAMILIES, picture
from tests.support import generate_one, greedy

PARAMS = greedy(4, logprobs=1, ignore_eos=True)


def prompt_with(*images, model_type="idefics3", before="Look: ", question="What is in it?", **fields):
    """An image is a picture, or the seed of one."""
    pictures = [picture(seed=each) if isinstance(each, int) else each for each in images]
    text = before + FAMILIES[model_type].image_text * len(images) + question
    return {"prompt": text, "multi_modal_data": {"image": pictures}, **fields}


def spans_of(llm, prompt):
    return llm.llm_engine.front_end.make_request("", prompt, PARAMS).images.spans


class Answer(NamedTuple):
    outputs: list
    num_cached_tokens: int
    num_encoded_tiles: int


def ask(llm, prompt, params=PARAMS):
    before = llm.llm_engine.stats.num_encoded_tiles
    result = generate_one(llm, prompt, params)
    return Answer(result.outputs, result.num_cached_tokens, llm.llm_engine.stats.num_encoded_tiles - before)
