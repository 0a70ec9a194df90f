"""What is particular to the torch back end. The tests of the engine's behaviour run on it too."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.backends.harness import TORCH_DEVICES, needs_gpu
from tests.backends.test_attention import F16_TOLERANCE, make_backend, make_spec, plain_attention, random_qkv
from tests.backends.test_bindings import good_inputs
from tests.backends.test_sampler import sampling_for
from tests.support import SMOL, TINY_VOCAB, all_logits, generate_one, greedy, ints, random_ids, step_inputs
from treadle import LLM, ConfigError, InferEngine
from treadle.backends.torch import attention

every_device = pytest.mark.parametrize("device", TORCH_DEVICES)
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
SHAPES = [(1, 1, 2, 2), (6, 2, 20, 12), (18, 1, 80, 0), (4, 2, 16, 16, 21, True), (2, 1, 16, 4, None, False, True)]


def check_mixed_step(backend, spec, kv_format):
    """Prompts, a continued prompt and decoding rows in one step, over blocks that held NaN."""
    for cache in backend._caches.values():
        cache.fill_(torch.nan)
    expected, tables = plain_attention(spec, random_qkv(spec, 150), kv_format), np.arange(50)[::-1].reshape(5, 10)
    runs = [range(1), range(149, 150), range(83), range(37, 55), range(16, 17)]
    backend.forward(step_inputs([(range(run.start), 0, blocks) for run, blocks in zip(runs, tables, strict=True)]))
    found = backend.forward(step_inputs([(run, run.start, blocks) for run, blocks in zip(runs, tables, strict=True)]))
    np.testing.assert_allclose(
        found, expected[np.concatenate(runs)], atol=1e-5 if kv_format == "f32" else F16_TOLERANCE
    )


@every_device
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("max_values", [1, 1 << 24])
def test_a_mixed_step_of_attention_matches_numpy(device, shape, max_values, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_VALUES", max_values)
    spec = make_spec(*shape)
    check_mixed_step(make_backend(device, spec, random_qkv(spec, 150), "f32"), spec, "f32")


def check_triton_kernel():
    from treadle.backends.torch import triton_attention

    for shape in SHAPES:
        for kv_format in ("f32", "f16"):
            spec = make_spec(*shape)
            backend = make_backend("cpu", spec, random_qkv(spec, 150), kv_format)
            backend._attention = triton_attention
            check_mixed_step(backend, spec, kv_format)


@needs_triton
def test_the_triton_kernel_matches_numpy_in_the_interpreter():
    # Triton reads the variable when it is imported.
    command = [sys.executable, "-c", "import tests.backends.test_torch as m; m.check_triton_kernel()"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=Path(__file__).parents[2], check=True)


@needs_triton
@pytest.mark.parametrize(
    ("shape", "max_rows", "element"),
    [((15, 5, 64, 0), 1, "fp16"), ((32, 8, 128, 0, 128, True), 16, "fp16"), ((8, 1, 256, 0), 16, "fp32")],
)
def test_the_triton_kernel_compiles_for_sm_90(shape, max_rows, element, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from treadle.backends.torch.triton_attention import attention_kernel, kernel_constants

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = kernel_constants(make_spec(*shape), 16, max_rows, int(element[2:]) // 8)
    kinds = [f"*{element}"] * 5 + ["*i32", "*i32", "i32", "fp32"] + ["constexpr"] * len(constants)
    signature = dict(zip(attention_kernel.arg_names, kinds, strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    source = triton.compiler.ASTSource(attention_kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]
    assert ("mma" in compiled.asm["ptx"]) == (element == "fp16")
    assert compiled.metadata.shared <= 227 << 10


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        is_transfer = function is torch.Tensor.to and isinstance(arguments[1], torch.device)
        self.names.append("transfer" if is_transfer else function.__name__)
        return function(*arguments, **keywords or {})


def test_a_step_makes_one_transfer_each_way_and_no_more_calls_for_more_sequences(tiny_folder):
    engine, calls = InferEngine.from_pretrained(tiny_folder, backend="torch"), []
    for count in (2, 60):
        chunks = [(random_ids(1 + index % 2 * 20), 0, [2 * index, 2 * index + 1]) for index in range(count)]
        sampling = sampling_for(count, TINY_VOCAB, {5: 1.0}, [7, 8], top_p=0.9, num_top=2)
        with Calls() as recorded:
            engine.forward(step_inputs(chunks, logit_rows=ints(range(count)), sampling=sampling))
        calls.append(recorded.names)
    assert calls[0] == calls[1]
    assert [name for name in calls[0] if name in ("transfer", "cpu", "item", "tolist", "__bool__")] == [
        "transfer",
        "cpu",
    ]


@every_device
@pytest.mark.parametrize(("dtype", "precision"), [("auto", 2**-8), ("bfloat16", 2**-8), ("float16", 2**-11)])
def test_half_types_stay_near_float32(tiny_folder, device, dtype, precision):
    token_ids = random_ids(100)
    expected = all_logits(InferEngine.from_pretrained(tiny_folder, dtype="float32"), token_ids)
    engine = InferEngine.from_pretrained(tiny_folder, backend="torch", device=device, dtype=dtype, num_kv_blocks=8)
    # Some twenty roundings lie between a token and its logits.
    error = np.sqrt(np.square(all_logits(engine, token_ids) - expected).mean()) / expected.std()
    assert precision / 4 < error < 20 * precision


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": ints([TINY_VOCAB] * 21)}, "input_ids"),
        ({"slot_mapping": ints([128] * 21)}, "slot_mapping"),
        ({"block_tables": ints([[3, -1], [2, -1]])}, "block_tables"),
        ({"past_kv_lengths": ints([20, 0])}, "block_tables"),
        ({"input_offsets": ints([0, 22, 21])}, "input_offsets"),
        ({"logit_rows": ints([19, 21])}, "logit_rows"),
        ({"sampling": sampling_for(2, TINY_VOCAB, {999: 1.0})}, "bias_ids"),
    ],
)
def test_a_bad_index_never_reaches_the_device(tiny_folder, change, message):
    engine = InferEngine.from_pretrained(tiny_folder, backend="torch", num_kv_blocks=8)
    with pytest.raises(ValueError, match=message):
        engine.forward(replace(good_inputs(), **change))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "torch", "quantization": "q4"}, "quantization='q4' needs the native"),
        ({"backend": "native", "device": "cuda"}, "runs on the CPU"),
        ({"device": "loom"}, "torch cannot use device='loom'"),
        ({"device": "cuda:99"}, "torch cannot use device='cuda:99'"),
        ({"device": "cuda:-1"}, "device='cuda:-1' is not supported"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny_folder, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_folder, **options)


@needs_gpu
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_real_model_on_gpus_gives_the_native_answer(smol, num_ranks):
    if num_ranks > torch.cuda.device_count():
        pytest.skip("there are too few GPUs")
    prompt, params = "The history of weaving begins " * 9, greedy(32, n=2)
    with LLM(SMOL, device="cuda", dtype="float32", tensor_parallel_size=num_ranks, num_kv_blocks=64) as llm:
        found = generate_one(llm, prompt, params).outputs[1]
    expected = generate_one(smol, prompt, params).outputs[1]
    assert found.token_ids == expected.token_ids
    assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-2)
