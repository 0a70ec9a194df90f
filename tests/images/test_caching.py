"""What the caches share between requests with images, and what they keep apart."""

from dataclasses import replace

import numpy as np
import pytest

from tests.images.asking import PARAMS, ask, prompt_with, spans_of
from tests.images.tiny import picture, save_tiny_vlm
from tests.support import copy_model, edit_tensors, generate_one, ids_prompt, run_to_end
from treadle import LLM, CacheEvictionConfig, CheckpointError, InvalidRequestError

# Full attention, sliding windows and recurrent states.
KINDS = ["idefics3", "gemma3", "qwen3_5"]
TENSOR = "model.vision_model.post_layernorm.bias"


@pytest.mark.parametrize("cache", ["paged", "static", "disk"])
@pytest.mark.parametrize("model_type", KINDS)
def test_an_image_is_computed_once_and_shared_with_no_other(vlm_folder, tmp_path, model_type, cache):
    options = {"prefix_cache_dir": tmp_path} if cache == "disk" else {"cache_type": cache}
    # Only the prefix cache can then spare the encoder.
    options["image_cache_bytes"] = 0
    llm, alone = LLM(vlm_folder(model_type), **options), LLM(vlm_folder(model_type), enable_prefix_caching=False)

    def check(prompt):
        nonlocal llm
        if cache == "disk":
            llm.close()
            llm = LLM(vlm_folder(model_type), **options)
        answer = ask(llm, prompt)
        assert answer.outputs == ask(alone, prompt).outputs
        return answer

    # The image ends early in a block, which the question fills.
    padding = (3 - spans_of(alone, prompt_with(0, model_type=model_type, before=""))[-1].end) % 16
    first = prompt_with(0, model_type=model_type, before="a" * (32 + padding))
    spans = spans_of(alone, first)
    assert spans[-1].end % 16 == 3
    answer = check(first)
    assert answer[1:] == (0, len(spans))

    second = check(first | {"prompt": first["prompt"].replace("What is", "Who else is")})
    assert (second.num_cached_tokens >= spans[-1].end, second.num_encoded_tiles) == (True, 0)

    other_image = check(first | {"multi_modal_data": {"image": picture(seed=1)}})
    assert (other_image.num_cached_tokens <= spans[0].start, other_image.num_encoded_tiles) == (True, len(spans))
    no_image = check(ids_prompt(generate_one(alone, first, PARAMS).prompt_token_ids))
    assert no_image.num_cached_tokens <= spans[0].start
    assert answer.outputs != other_image.outputs != no_image.outputs != answer.outputs


def test_an_image_after_other_text_is_not_encoded_again_unless_the_request_is_kept_apart(vlm_folder):
    llm, private = LLM(vlm_folder()), LLM(vlm_folder(), enable_prefix_caching=False)
    first = ask(llm, prompt_with(0))
    assert first.num_encoded_tiles == 5
    moved = prompt_with(0, before="See: ")
    assert ask(llm, moved) == (ask(private, moved).outputs, 0, 0)
    assert ask(private, moved)[1:] == (0, 5)
    assert ask(llm, prompt_with(0, cache_salt="a")) == first
    assert ask(llm, prompt_with(0, cache_salt="a")).num_encoded_tiles == 0
    assert ask(llm, prompt_with(0, mm_processor_kwargs={"image_mean": 0.1}))[1:] == (0, 5)
    llm.reset_prefix_cache()
    assert ask(llm, prompt_with(0)) == first


def test_requests_that_come_together_share_the_encoding(vlm_folder):
    llm = LLM(vlm_folder())
    llm.generate([prompt_with(0, before=text) for text in "abc"], PARAMS, use_tqdm=False)
    assert llm.llm_engine.stats.num_encoded_tiles == 5


def test_another_encoder_finds_no_image_on_the_disk(tmp_path):
    """The encoder has a file of its own, so the text model is the same."""
    folder = tmp_path / "model"
    save_tiny_vlm(folder, max_shard_size="1KB")
    prompt = prompt_with(0, before="A text of more than one block: ")

    def after_a_start():
        with LLM(folder, prefix_cache_dir=tmp_path) as llm:
            return ask(llm, prompt)

    first = after_a_start()
    assert after_a_start().num_encoded_tiles == 0
    for path in folder.glob("*.safetensors"):
        if b'"model.connector' in path.read_bytes():
            edit_tensors(path, lambda tensors: {name: -each for name, each in tensors.items()})
    changed = after_a_start()
    assert (changed.outputs != first.outputs, *changed[1:]) == (True, 32, 5)


def test_load_weights_takes_a_whole_state_dict_and_nothing_cached_outlives_it(vlm_folder, tmp_path):
    from safetensors.numpy import load_file

    changed = copy_model(vlm_folder(), tmp_path)
    edit_tensors(changed / "model.safetensors", lambda tensors: tensors | {TENSOR: tensors[TENSOR] + 1})
    tensors, expected = load_file(changed / "model.safetensors"), ask(LLM(changed), prompt_with(0))
    llm = LLM(vlm_folder(), prefix_cache_dir=tmp_path)
    engine, before, fingerprint = llm.llm_engine, ask(llm, prompt_with(0)), llm.llm_engine.fingerprint()

    with pytest.raises(CheckpointError, match=TENSOR):
        llm.load_weights({TENSOR: tensors[TENSOR][1:]})
    with pytest.raises(CheckpointError, match="has no tensor"):
        llm.load_weights({TENSOR + "es": tensors[TENSOR]})
    assert engine.fingerprint() == fingerprint
    llm.load_weights({TENSOR: tensors[TENSOR]})
    assert ask(llm, prompt_with(0)) == expected != before
    assert engine.fingerprint() != fingerprint

    unused = LLM(vlm_folder())
    unused.load_weights(tensors)
    assert ask(unused, prompt_with(0)) == expected


def test_a_request_that_is_kept_across_new_weights_sees_with_the_new_encoder(vlm_folder):
    weights = {TENSOR: np.ones(64, np.float32)}
    llm, fresh = LLM(vlm_folder(), max_num_batched_tokens=8), LLM(vlm_folder())
    engine = llm.llm_engine
    engine.add_request("kept", prompt_with(0), PARAMS)
    while engine.stats.num_encoded_tiles < 2:
        engine.core.step()
    engine.sleep(0, "keep")
    for each in (llm, fresh):
        each.load_weights(weights)
    engine.wake_up()
    assert run_to_end(engine)["kept"].outputs == ask(fresh, prompt_with(0)).outputs


def test_an_image_that_is_computed_whole_fits_the_least_default_cache_and_is_refused_by_a_smaller(vlm_folder):
    options = {"max_model_len": 400, "max_num_batched_tokens": 4}
    prompt = prompt_with(0, model_type="gemma4", before="a" * 70, mm_processor_kwargs={"max_soft_tokens": 280})
    llm = LLM(vlm_folder("gemma4"), **options)
    expected, engine = ask(llm, prompt).outputs, llm.llm_engine
    assert (expected[0].finish_reason, len(expected[0].token_ids)) == ("length", 4)

    # With hardly more bytes than one context needs.
    engine.reset_cache(replace(engine.args.cache_config(), num_blocks=25))
    least = LLM(vlm_folder("gemma4"), kv_cache_memory_bytes=engine.infer_engine.plan.cache_bytes, **options)
    assert least.llm_engine.infer_engine.num_kv_blocks < 30
    assert ask(least, prompt).outputs == expected

    (span,) = spans_of(llm, prompt)
    num_needed = -(-span.end // 16) - (span.start - 19) // 16
    engine.reset_cache(replace(engine.infer_engine.cache_config, num_window_blocks=num_needed))
    assert ask(llm, prompt).outputs == expected
    engine.reset_cache(replace(engine.infer_engine.cache_config, num_window_blocks=num_needed - 1))
    with pytest.raises(InvalidRequestError, match=f"needs {num_needed} blocks for its sliding windows"):
        ask(llm, prompt)


def test_what_eviction_gives_for_images_does_not_depend_on_the_chunks(vlm_folder):
    eviction = CacheEvictionConfig(16, 16, 48)
    whole, chunked = (
        ask(LLM(vlm_folder(), cache_eviction=eviction, max_num_batched_tokens=budget), prompt_with(0, 1))
        for budget in (512, 5)
    )
    assert whole.outputs == chunked.outputs != ask(LLM(vlm_folder()), prompt_with(0, 1)).outputs
