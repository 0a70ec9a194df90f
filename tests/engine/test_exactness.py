"""Whatever the engine does to share, to save memory or to guess ahead never shows in a result."""

import functools

import pytest

from tests.engine.mixes import check_mixes
from tests.predictors import save_with_predictor
from tests.support import TINY_CONFIGS, save_tiny_model
from treadle import LLM, CacheEvictionConfig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:a structured output was cut off")]


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"quantization": "q8"},
        {"quantization": "q4"},
        {"quantization": "q8", "kv_cache_dtype": "int8"},
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 3, "quantization": "q8"},
    ],
    ids=str,
)
def test_any_mix_of_requests_gives_what_each_gives_alone(tiny_folder, layout):
    check_mixes(functools.partial(LLM, tiny_folder, **layout), str(layout), num_mixes=10)


@pytest.mark.parametrize("model_type", sorted(TINY_CONFIGS.keys() - {"llama"}))
def test_every_family_gives_what_each_request_gives_alone(tmp_path, model_type):
    save_tiny_model(tmp_path, model_type)
    # phi3's context is short unless it is asked for, and these caches are too small to ask.
    overrides = {"original_max_position_embeddings": 512} if model_type == "phi3" else {}
    check_mixes(functools.partial(LLM, tmp_path, quantization="q8", hf_overrides=overrides), model_type, num_mixes=8)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("model_type", ["gpt_oss", "lfm2"])
def test_on_torch_windows_experts_and_states_give_the_same_tokens_in_a_mix(tmp_path, engine_options, like, model_type):
    save_tiny_model(tmp_path, model_type)
    check_mixes(functools.partial(LLM, tmp_path, **engine_options), model_type, num_mixes=4, like=like)


@pytest.mark.backend("torch")
def test_on_torch_a_mix_gives_the_same_tokens_and_nearly_the_same_numbers(tiny, like):
    check_mixes(tiny, "torch", num_mixes=10, like=like)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "qwen3_5_text"])
@pytest.mark.usefixtures("eager_drafts")
def test_speculation_changes_no_result(tmp_path, model_type, method):
    save_tiny_model(tmp_path, model_type)
    # At four bits, the model is often right about itself and often wrong.
    speculation = {"method": method} | (
        {"model": str(tmp_path), "quantization": "q4"} if method == "draft_model" else {}
    )
    check_mixes(functools.partial(LLM, tmp_path), model_type + method, 10, speculative_config=speculation)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
@pytest.mark.usefixtures("eager_drafts")
def test_speculation_changes_no_result_with_quantised_hybrid_models(tmp_path, model_type):
    save_tiny_model(tmp_path, model_type)
    speculation = {"model": str(tmp_path), "quantization": "q4"}
    check_mixes(functools.partial(LLM, tmp_path, quantization="q8"), "states", 8, speculative_config=speculation)


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("qwen3_5_text", {"quantization": "q8"}), ("qwen3_5_moe_text", {"tensor_parallel_size": 2})],
    ids=str,
)
@pytest.mark.usefixtures("eager_drafts")
def test_multi_token_prediction_changes_no_result(tmp_path, model_type, layout):
    save_with_predictor(tmp_path, model_type)
    speculation = {"method": "mtp", "num_speculative_tokens": 4}
    check_mixes(functools.partial(LLM, tmp_path, **layout), model_type, 8, speculative_config=speculation)


@pytest.mark.backend("torch")
@pytest.mark.usefixtures("eager_drafts")
def test_on_torch_speculation_gives_the_same_tokens(tiny, like):
    check_mixes(tiny, "torch drafts", 4, like, speculative_config={"method": "ngram"})


@pytest.mark.backend("torch")
@pytest.mark.usefixtures("eager_drafts")
def test_on_torch_speculation_gives_the_same_tokens_with_states(tmp_path, engine_options, like):
    save_tiny_model(tmp_path, "lfm2")
    make = functools.partial(LLM, tmp_path, **engine_options)
    check_mixes(make, "torch drafts", 4, like, speculative_config={"method": "ngram"})


@pytest.mark.usefixtures("eager_drafts")
def test_even_what_eviction_gives_does_not_depend_on_the_mix(tiny_folder):
    make = functools.partial(LLM, tiny_folder, cache_eviction=CacheEvictionConfig(16, 16, 64))
    check_mixes(make, "eviction", 10, speculative_config={"method": "ngram"})
