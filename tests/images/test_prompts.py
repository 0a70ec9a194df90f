"""The forms of a prompt with images, and the layouts of an engine that serves one."""

import pytest

from tests.images.asking import PARAMS, ask, prompt_with, spans_of
from tests.images.tiny import picture
from tests.support import Nearly, generate_one, ids_prompt
from treadle import LLM, InvalidRequestError
from treadle.executor import machine


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3", "gemma4", "qwen3_5"])
def test_ids_may_have_a_placeholder_for_each_image_or_all_their_tokens(vlm_folder, model_type):
    llm, prompt = LLM(vlm_folder(model_type)), prompt_with(0, picture(40, 90), model_type=model_type)
    # Two line breaks that meet in a text become one token, and those of ids do not.
    prompt["prompt"] = prompt["prompt"].replace("<start_of_image>", "<start_of_image> ")
    expected, images = generate_one(llm, prompt, PARAMS), prompt["multi_modal_data"]
    for token_ids in (llm.get_tokenizer().encode(prompt["prompt"]), expected.prompt_token_ids):
        result = generate_one(llm, ids_prompt(token_ids, multi_modal_data=images), PARAMS)
        assert (result.prompt_token_ids, result.outputs) == (expected.prompt_token_ids, expected.outputs)
        with pytest.raises(InvalidRequestError, match="once for each of its 1 images"):
            ask(llm, ids_prompt(token_ids, multi_modal_data={"image": picture()}))


def test_truncation_drops_all_of_an_image_that_it_cuts(vlm_folder):
    llm, prompt = LLM(vlm_folder("qwen3_5")), prompt_with(0, 1, model_type="qwen3_5")
    token_ids, (first, second) = generate_one(llm, prompt, PARAMS).prompt_token_ids, spans_of(llm, prompt)
    for cut, start, seeds in [
        (first.start, first.start, [0, 1]),
        (first.start + 1, first.end, [1]),
        (second.end - 1, second.end, []),
    ]:
        result = generate_one(llm, prompt, PARAMS.replace(truncate_prompt_tokens=len(token_ids) - cut))
        llm.reset_prefix_cache()
        rest = ids_prompt(token_ids[start:], multi_modal_data={"image": [picture(seed=seed) for seed in seeds]})
        assert (result.prompt_token_ids, result.outputs) == (token_ids[start:], ask(llm, rest).outputs)


def test_a_pooling_call_refuses_an_image_by_name(vlm_folder):
    llm = LLM(vlm_folder(), runner="pooling")
    with pytest.raises(InvalidRequestError, match="multi_modal_data"):
        llm.embed(prompt_with(0), use_tqdm=False)


def test_a_tile_that_memory_could_not_hold_is_refused(vlm_folder, monkeypatch):
    llm = LLM(vlm_folder("qwen3_5"), max_model_len=512)
    planned = sum(llm.llm_engine.infer_engine.plan.ram_by_host().values())
    monkeypatch.setattr(machine, "usable_memory", lambda: planned + (3 << 20))
    large = prompt_with(picture(320, 320), model_type="qwen3_5", mm_processor_kwargs={"max_pixels": 320**2})
    with pytest.raises(InvalidRequestError, match="encoding 320 by 320 pixels at once takes about"):
        ask(llm, large)
    assert ask(llm, prompt_with(0, model_type="qwen3_5")).num_encoded_tiles == 1


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("gemma4", {"tensor_parallel_size": 2}),
        ("qwen3_5", {"tensor_parallel_size": 2}),
        pytest.param("gemma3", {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
        ("gemma3", {"backend": "torch", "num_threads": 1}),
    ],
    ids=str,
)
def test_ranks_stages_and_torch_see_what_one_native_rank_sees(vlm_folder, model_type, layout):
    prompts = [prompt_with(0, 1, model_type=model_type), "Only text", prompt_with(0, model_type=model_type)]

    def answers(**options):
        with LLM(vlm_folder(model_type), dtype="float32", max_num_batched_tokens=16, **options) as llm:
            return [each.outputs for each in llm.generate(prompts, PARAMS, use_tqdm=False)]

    expected = answers()
    assert answers(**layout) == (expected if "pipeline_parallel_size" in layout else Nearly(expected))
