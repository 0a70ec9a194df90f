"""Qwen3.5's layer for multi-token prediction, against one that is composed of transformers' layers."""

import numpy as np
import pytest

from tests.predictors import guess_logits, save_with_predictor
from tests.support import all_logits, edit_json, edit_tensors, random_ids, save_tiny_model, step_inputs
from treadle import LLM, CheckpointError, ConfigError, EngineArgs, InferEngine

MTP = {"speculative_config": {"method": "mtp"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictor")
    save_with_predictor(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"tie_word_embeddings": True}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_5_moe_text", {"stacks_experts": True}),
    ],
    ids=str,
)
def test_its_guesses_match_the_reference(tmp_path, engine_options, model_type, options):
    reference = save_with_predictor(tmp_path, model_type, agrees=False, **options)
    engine = InferEngine.from_pretrained(tmp_path, **MTP | engine_options | {"dtype": "float32"})
    for length in (2, 3, 16, 300):
        token_ids, guessed_ids = random_ids(length), random_ids(3, seed=1)
        expected = reference.guesses(token_ids, guessed_ids)
        np.testing.assert_allclose(guess_logits(engine, token_ids, guessed_ids), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_ranks_share_it(tmp_path, model_type):
    reference = save_with_predictor(tmp_path, model_type, agrees=False)
    engine = InferEngine.from_pretrained(tmp_path, dtype="float32", tensor_parallel_size=2, **MTP)
    expected = reference.guesses(random_ids(40), [7])
    np.testing.assert_allclose(guess_logits(engine, random_ids(40), [7]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"quantization": "q8"}, {"quantization": "q4"}], ids=str)
def test_it_changes_neither_a_logit_nor_the_fingerprint(folder, options):
    plain, predicting = (InferEngine.from_pretrained(folder, **options, **more) for more in ({}, MTP))
    assert (all_logits(plain, random_ids(50)) == all_logits(predicting, random_ids(50))).all()
    assert plain.fingerprint() == predicting.fingerprint()


def test_a_layer_of_another_type_has_no_say_in_the_models_format(tmp_path):
    save_with_predictor(tmp_path)
    edit_tensors(
        tmp_path / "model.safetensors",
        lambda tensors: {name: each.bfloat16() if "mtp" in name else each for name, each in tensors.items()},
    )
    assert InferEngine.from_pretrained(tmp_path, backend="torch", **MTP).plan.formats.default == "f32"


def test_it_is_loaded_and_planned_for_only_if_asked_and_adds_no_embedding_or_head(folder):
    plain, predicting = (
        InferEngine.from_pretrained(folder, num_kv_blocks=9, num_state_slots=5, **more) for more in ({}, MTP)
    )
    (names,), (tensors,) = plain.state_dict(), predicting.state_dict()
    added = tensors.keys() - names.keys()
    assert added == {name for name in tensors if name.startswith("mtp.")} > {"mtp.fc.weight"}
    added_bytes = sum(tensors[name].nbytes for name in added if tensors[name].ndim == 2)
    assert predicting.weight_bytes - plain.weight_bytes == added_bytes
    assert predicting.plan.ranks[0].weight_bytes == predicting.weight_bytes
    # In float16, the keys and values of two heads of size 32. In float32, one output for each slot.
    cache_bytes = 9 * 16 * 2 * 2 * 32 * 2 + 5 * 64 * 4
    assert predicting.plan.cache_bytes - plain.plan.cache_bytes == cache_bytes
    with pytest.raises(ValueError, match="no layer for multi-token prediction is loaded"):
        plain.forward(step_inputs([([5], 0, [0])], for_predictor=True))


@pytest.mark.parametrize("method", ["mtp", "qwen3_next_mtp", "qwen3_5_mtp"])
def test_vllms_names_for_the_method_are_taken(folder, method):
    engine = LLM(folder, speculative_config={"method": method, "model": str(folder), "num_speculative_tokens": 2})
    assert "mtp.fc.weight" in engine.llm_engine.infer_engine.state_dict()[0]


@pytest.mark.parametrize(
    ("model_type", "config", "error", "cause"),
    [
        ("llama", {}, ConfigError, "this llama checkpoint has none"),
        ("qwen3_5_text", {"mtp_num_hidden_layers": 0}, ConfigError, "this qwen3_5_text checkpoint has none"),
        # transformers keeps the field when it saves a model, and drops the tensors.
        ("qwen3_5_text", {"mtp_num_hidden_layers": 1}, CheckpointError, "no tensor mtp.*fine-tuned copies often lack"),
        ("qwen3_5_text", {"mtp_num_hidden_layers": "1"}, CheckpointError, "unusable mtp_num_hidden_layers"),
        ("qwen3_5_text", {"mtp_use_dedicated_embeddings": True}, CheckpointError, "mtp_use_dedicated_embeddings"),
    ],
)
def test_a_checkpoint_without_a_usable_layer_is_refused_only_if_that_is_asked_for(
    tmp_path, model_type, config, error, cause
):
    save_tiny_model(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **config)
    LLM(tmp_path)
    with pytest.raises(error, match=cause):
        LLM(tmp_path, **MTP)


def test_what_cannot_go_with_it_is_refused_by_name(folder):
    with pytest.raises(ConfigError, match="'mtp' cannot go with pipeline_parallel_size"):
        LLM(folder, pipeline_parallel_size=2, **MTP)
    with pytest.raises(ConfigError, match="takes no other model"):
        LLM(folder, speculative_config={"method": "mtp", "model": "another"})
    with pytest.raises(ConfigError, match="takes no quantization"):
        EngineArgs("any", speculative_config={"method": "mtp", "quantization": "q4"})
