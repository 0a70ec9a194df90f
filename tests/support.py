"""Helpers that tests share."""

import copy
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import fields, is_dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import tokenizers

from treadle import ModelInputs, SamplingParams

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TREADLE = str(Path(sys.executable).with_name("treadle"))

# The tiny tokenizer has three special tokens and then one token for each byte.
TINY_BOS, TINY_EOS, TINY_VOCAB = 0, 1, 259
TINY_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def samples(name):
    """A file of other people's data, which the repository does not hold."""
    if not os.environ.get("TREADLE_SAMPLES"):
        pytest.skip("TREADLE_SAMPLES is not set")
    return Path(os.environ["TREADLE_SAMPLES"]) / name


class Nearly:
    """Equals a result that has the same ids and text, floats within 1e-4, and tokens' ranks within one."""

    def __init__(self, expected):
        self.expected = expected

    def __eq__(self, actual):
        return _nearly_equal(actual, self.expected)

    def __repr__(self):
        return f"nearly {self.expected!r}"


def _nearly_equal(actual, expected, name=None):
    if type(actual) is not type(expected):
        return False
    if is_dataclass(expected):
        names = [each.name for each in fields(expected)]
        return all(_nearly_equal(getattr(actual, each), getattr(expected, each), each) for each in names)
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(_nearly_equal(actual[key], expected[key]) for key in expected)
    if isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(_nearly_equal, actual, expected))
    if isinstance(expected, float):
        return actual == pytest.approx(expected, abs=1e-4)
    # Two tokens that nearly tie may swap places.
    return actual == pytest.approx(expected, abs=1) if name == "rank" and expected else actual == expected


def greedy(max_tokens=16, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


def ids_prompt(token_ids, **fields):
    return {"prompt_token_ids": [int(each) for each in token_ids], **fields}


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, TINY_VOCAB, count).tolist()


def generate_one(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0]


def run_to_end(engine):
    """Returns each request's last output."""
    outputs = {}
    while engine.has_unfinished_requests():
        outputs.update({output.request_id: output for output in engine.step()})
    return outputs


def assert_no_block_is_held(engine):
    assert engine.core.scheduler.cache_manager.usage == 0


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def ints(values):
    return np.array(values, np.int32)


def step_inputs(chunks, block_size=16, **fields):
    """`chunks` has, for each sequence, its new token ids, how many are already cached, and its blocks."""
    past, total = [start for _, start, _ in chunks], [start + len(ids) for ids, start, _ in chunks]
    places = [(blocks, start + offset) for ids, start, blocks in chunks for offset in range(len(ids))]
    width = max(len(blocks) for _, _, blocks in chunks)
    return ModelInputs(
        input_ids=ints([token for ids, _, _ in chunks for token in ids]),
        position_ids=ints([position for _, position in places]),
        past_kv_lengths=ints(past),
        total_kv_lengths=ints(total),
        input_offsets=ints(np.cumsum([0, *(len(ids) for ids, _, _ in chunks)])),
        cu_seqlens=ints(np.cumsum([0, *total])),
        block_tables=ints([[*blocks, *[-1] * (width - len(blocks))] for _, _, blocks in chunks]),
        slot_mapping=ints([blocks[at // block_size] * block_size + at % block_size for blocks, at in places]),
        **{"logit_rows": ints(range(len(places))), **fields},
    )


def all_logits(infer_engine, token_ids):
    return infer_engine.forward(step_inputs([(token_ids, 0, range(-(-len(token_ids) // 16)))]))


def save_tiny_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    specials = ["<|begin|>", "<|end|>", "<|pad|>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(specials + alphabet)}, []))
    backend.add_special_tokens(specials)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|begin|> $A", None, [("<|begin|>", TINY_BOS)])
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "chat_template": TINY_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **config}))


_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 16.0, "original_max_position_embeddings": 64}
_QWEN35 = _DECODER | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA4_EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
# Every special feature of each family is in play. Windows and original contexts are shorter than the tests' prompts.
TINY_CONFIGS = {
    "llama": _DECODER | {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6},
    "gpt2": {"n_embd": 60, "n_layer": 2, "n_head": 3, "n_positions": 1024},
    "mistral": _DECODER | {"sliding_window": 37, "head_dim": 24},
    "qwen2": _DECODER
    | {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1, "rope_parameters": _YARN},
    "qwen3": _DECODER | {"head_dim": 24, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": _DECODER
    | {
        "num_hidden_layers": 3,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "smollm3": _DECODER | {"num_hidden_layers": 4},
    "phi3": _DECODER
    | {
        "original_max_position_embeddings": 64,
        "sliding_window": 270,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    },
    "gemma3_text": _DECODER
    | {
        "num_hidden_layers": 6,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 20,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "gpt_oss": _DECODER
    | {
        "head_dim": 16,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 9,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "lfm2": _DECODER | {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 96},
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
    "gemma4_text": _DECODER
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 20,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 5.0,
    },
    "gemma4_unified_text": _DECODER
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 20,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "ministral3": _DECODER
    | {"head_dim": 24, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
}


def save_tiny_model(folder, model_type="llama", dtype="float32", shard_size="1GB", **overrides):
    """Has transformers make and save a random model, with every weight large enough to matter. Returns the model."""
    import torch
    import transformers

    settings = {"vocab_size": TINY_VOCAB, "bos_token_id": TINY_BOS, "eos_token_id": TINY_EOS, "pad_token_id": 2}
    if model_type == "gemma4_text":
        settings["vocab_size_per_layer_input"] = overrides.get("vocab_size", TINY_VOCAB)
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(settings | TINY_CONFIGS[model_type] | overrides)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in [
            *model.named_parameters(),
            *(each for each in model.named_buffers() if "scalar" in each[0]),
        ]:
            is_norm_weight = weight.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
            # gpt-oss's gates have to reach their limit, and its sinks have to rival the scores.
            spread = 4 if name.endswith(("gate_up_proj_bias", "sinks")) else 0.2
            # A recurrent state has to outlast a few tokens.
            mean = -3.0 if name.endswith("A_log") else float(is_norm_weight)
            weight.copy_(weight.normal_(mean, spread).to(getattr(torch, dtype)))
    model.save_pretrained(folder, max_shard_size=shard_size)
    for path in folder.glob("*.safetensors"):
        edit_tensors(path, lambda tensors: {name: each.to(getattr(torch, dtype)) for name, each in tensors.items()})
    save_tiny_tokenizer(folder)
    return model


def save_mxfp4_gpt_oss(folder, **overrides):
    """Saves random MXFP4 experts. Returns the model, with those experts as transformers decodes them."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, packed = save_tiny_model(folder, "gpt_oss", **overrides), {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = packed[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales).float()
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {name: each for name, each in tensors.items() if f"{name}_blocks" not in packed} | packed,
    )
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


def edit_tensors(path, change):
    from safetensors.torch import load, save_file

    save_file(change(load(path.read_bytes())), path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def copy_model(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / "model"))


def reference_logits(model, token_ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].numpy()


def run_cli(*arguments, **options):
    return subprocess.run([TREADLE, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def loopback_client(port, **options):
    # There is no TLS here, and reading the certificates would take longer than most tests do.
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False, **options)


def interrupted_step(step, calls_left, is_counted):
    """Runs the step, with a Ctrl-C at the counted call for which `calls_left` gives 0."""

    def count_down(frame, *_):
        if is_counted(frame) and not next(calls_left):
            raise KeyboardInterrupt

    sys.settrace(count_down)
    try:
        return step()
    finally:
        sys.settrace(None)
