"""`load_weights` takes what a trainer has, all of it or nothing."""

import os
import signal
import time
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.images.tiny import FAMILIES, picture, save_tiny_vlm
from tests.support import (
    TINY_CONFIGS,
    edit_json,
    edit_tensors,
    generate_one,
    greedy,
    save_tiny_model,
    save_tiny_tokenizer,
)
from treadle import LLM
from treadle.errors import CheckpointError, EngineStateError
from treadle.executor.rank_worker import RankWorker

pytestmark = pytest.mark.backend("native")
PROMPT = "a prompt that is longer than a block"
NORM = "model.norm.weight"


def answer(llm):
    return generate_one(llm, PROMPT, greedy(4, logprobs=2)).outputs


def state(llm):
    return answer(llm), llm.llm_engine.fingerprint()


@pytest.fixture
def doubled(tiny_folder):
    return {name: 2 * tensor for name, tensor in load_file(tiny_folder / "model.safetensors").items()}


def then_raising(weights):
    yield from weights.items()
    raise OSError("the trainer has gone")


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "q8", "tensor_parallel_size": 2}, {"backend": "torch"}], ids=["one", "q8", "torch"]
)
def test_a_failed_call_changes_nothing(tmp_path, options):
    model = save_tiny_model(tmp_path, "qwen3")
    doubled = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    llm = LLM(tmp_path, **options)
    # On torch, a hit in the prefix cache changes the last bits.
    answer(llm)
    before = state(llm)
    width = len(doubled[NORM])
    for last, cause in [
        (("model.norm.wieght", torch.ones(width)), "no tensor model.norm.wieght"),
        (("model.layers.2.mlp.up_proj.weight", torch.ones(width)), "no tensor"),
        (("lm_head.bias", torch.ones(width)), "no tensor"),
        ((NORM, torch.ones(width + 1)), "has shape"),
        ((NORM, np.ones(width, np.int32)), "floating-point"),
        ((NORM, None), "floating-point"),
        ((NORM, torch.ones(width, device="meta")), "cannot be read"),
        (("lm_head.weight", -doubled["lm_head.weight"]), "one tensor in this model"),
        (torch.ones(2), "pair"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            llm.load_weights([*doubled.items(), last])
    with pytest.raises(OSError, match="has gone"):
        llm.load_weights(then_raising(doubled))
    with pytest.raises(CheckpointError, match="not Qwen3ForCausalLM"):
        llm.load_weights(model)
    assert state(llm) == before
    llm.load_weights(doubled)
    assert all(now != then for now, then in zip(state(llm), before, strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_values_that_are_not_finite_are_refused_and_the_largest_finite_ones_are_not(tiny, doubled, dtype):
    def with_value(value):
        tensor = doubled[NORM].to(dtype, copy=True)
        tensor[5] = value
        return {**doubled, NORM: tensor}

    llm = tiny()
    before = state(llm)
    # The last is finite only as float64, which no weight is kept in.
    for value in (np.nan, -np.nan, np.inf, -np.inf, *([1e300] if dtype is torch.float64 else [])):
        with pytest.raises(CheckpointError, match=f"{NORM} has values that are not finite"):
            llm.load_weights(with_value(value))
    assert state(llm) == before
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    for value in (largest, -largest):
        llm.load_weights(with_value(value))


def test_the_bounds_of_gemmas_encoder_may_be_infinite(tmp_path):
    weights = save_tiny_vlm(tmp_path, "gemma4", vision={"use_clipped_linears": True}).model.state_dict()
    llm, name = LLM(tmp_path), next(name for name in weights if name.endswith("input_max"))
    llm.load_weights({name: torch.tensor(np.inf)})
    with pytest.raises(CheckpointError, match="not finite"):
        llm.load_weights({name: torch.tensor(np.nan)})


def test_a_generator_may_reuse_its_buffer(tiny, doubled):
    def in_one_buffer():
        buffer = torch.empty(max(map(torch.numel, doubled.values())), dtype=torch.bfloat16)
        for name, tensor in doubled.items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    first, second = tiny(), tiny()
    first.load_weights(in_one_buffer())
    second.load_weights({name: tensor.float().numpy() for name, tensor in doubled.items()})
    assert state(first) == state(second)


def test_a_dictionary_is_not_copied_and_bf16_is_not_widened(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, hidden_size=192, intermediate_size=1024, num_hidden_layers=4).bfloat16()
    llm, num_bytes = LLM(tmp_path, num_kv_blocks=8), sum(each.nbytes for each in model.parameters())
    # tracemalloc sees NumPy's memory, but not torch's.
    monkeypatch.setattr(torch.Tensor, "float", lambda _: pytest.fail("a tensor was widened"))
    for weights, most in [(model.state_dict(), 0.1), (model.named_parameters(), 1.1)]:
        tracemalloc.start()
        llm.load_weights(weights)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < most * num_bytes


def before_third_write(monkeypatch, action):
    write, calls = RankWorker.load_param, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            action()
        write(*arguments)

    monkeypatch.setattr(RankWorker, "load_param", counted)


def test_ctrl_c_comes_once_every_tensor_is_written(tiny, doubled, monkeypatch):
    def press_twice():
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

    llm, undisturbed = tiny(), tiny()
    undisturbed.load_weights(doubled)
    answer(llm)
    before_third_write(monkeypatch, press_twice)
    with pytest.raises(KeyboardInterrupt):
        llm.load_weights(doubled)
    assert state(llm) == state(undisturbed)


def test_after_a_write_has_failed_nothing_is_answered_until_the_rest_is_given(tiny, doubled, monkeypatch):
    def run_out():
        raise MemoryError

    llm, undisturbed = tiny(), tiny()
    undisturbed.load_weights(doubled)
    before_third_write(monkeypatch, run_out)
    with pytest.raises(MemoryError):
        llm.load_weights(doubled)
    for call in (lambda: answer(llm), llm.wake_up, llm.llm_engine.fingerprint):
        with pytest.raises(EngineStateError, match=f"failed midway.* {len(doubled) - 2} more tensors"):
            call()
    llm.load_weights(doubled)
    assert llm.wake_up()
    assert state(llm) == state(undisturbed)


def halve_checkpoint(folder):
    edit_tensors(folder / "model.safetensors", lambda tensors: {name: each / 2 for name, each in tensors.items()})


@pytest.mark.parametrize("model_type", TINY_CONFIGS)
def test_a_state_dict_of_transformers_is_taken_as_it_is(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type)
    expected = answer(LLM(tmp_path))
    halve_checkpoint(tmp_path)
    for weights in (model.state_dict(), [*model.named_parameters(), *model.named_buffers()]):
        llm = LLM(tmp_path)
        assert answer(llm) != expected
        llm.load_weights(weights)
        assert answer(llm) == expected


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_vision_encoder_is_replaced_with_the_rest_or_passed_over_if_it_is_off(tmp_path, model_type):
    original = save_tiny_vlm(tmp_path, model_type)
    prompt = {"prompt": f"See {original.image_text} here", "multi_modal_data": {"image": picture()}}

    def look(llm):
        return generate_one(llm, prompt, greedy(2, logprobs=1)).outputs

    untouched, weights = LLM(tmp_path), original.model.state_dict()
    expected = look(untouched), answer(untouched)
    halve_checkpoint(tmp_path)
    llm, blind = LLM(tmp_path), LLM(tmp_path, limit_mm_per_prompt={"image": 0})
    before = look(llm), llm.llm_engine.fingerprint()
    of_encoder = [name for name in weights if "vis" in name][-1]
    for last in [(of_encoder, torch.ones(3)), (of_encoder + "s", weights[of_encoder])]:
        with pytest.raises(CheckpointError, match=of_encoder):
            llm.load_weights([*weights.items(), last])
    assert (look(llm), llm.llm_engine.fingerprint()) == before
    llm.load_weights(weights)
    blind.load_weights(weights)
    assert (look(llm), answer(blind)) == expected


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert", "mpnet"])
def test_an_embedder_passes_over_the_heads_of_other_tasks(tmp_path, model_type):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=259, **sizes, **ids)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    save_tiny_tokenizer(tmp_path)
    llm = LLM(tmp_path, dtype="float32", pooler_config={"pooling_type": "CLS", "use_activation": False})
    for kind in ("AutoModel", "AutoModelForMaskedLM", "AutoModelForSequenceClassification"):
        model = getattr(transformers, kind).from_config(config).eval()
        llm.load_weights(model.state_dict() | dict(model.named_buffers()))
        (result,) = llm.embed({"prompt_token_ids": [5, 6, 7]}, use_tqdm=False)
        expected = model.base_model(torch.tensor([[5, 6, 7]])).last_hidden_state[0, 0]
        assert result.outputs.embedding == pytest.approx(expected.tolist(), abs=1e-4)
    for name in ("pooler.dense.wieght", "poolr.dense.weight", "embeddings.word_embedings.weight"):
        with pytest.raises(CheckpointError, match="no tensor"):
            llm.load_weights({name: torch.ones(3)})


@pytest.mark.parametrize("is_tiled", [False, True])
def test_a_model_with_ggufs_order_of_value_heads_says_that_it_takes_that_order(tmp_path, caplog, is_tiled):
    model = save_tiny_model(tmp_path, "qwen3_5_text")
    edit_json(tmp_path / "config.json", linear_value_heads_tiled=is_tiled)
    save_tiny_tokenizer(tmp_path)
    with LLM(tmp_path, max_model_len=64) as llm:
        llm.load_weights(model.state_dict())
    assert ("GGUF's order" in caplog.text) == is_tiled
