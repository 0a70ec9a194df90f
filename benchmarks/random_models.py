"""Saves a model of a real size with random weights, for timing.

    python -m benchmarks.random_models FOLDER
    python -m benchmarks.random_models --shape 4B 4B-Q4_K_M.gguf

A folder has safetensors, which llama.cpp's converter can read too. A name that ends in .gguf gives a Q4_K_M file.
"""

import argparse
import json
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file
from tokenizers.decoders import ByteLevel

from benchmarks.random_weights import RandomWeights
from treadle.checkpoint.gguf.config import MODEL_TYPES
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.quantised import is_mxfp4
from treadle.models import build_model
from treadle.models.model import Stage

QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}
_QWEN3 = {
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
QWEN3_4B = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# Six of Qwen3-30B-A3B's 48 layers, with a third of its vocabulary.
QWEN3_EXPERTS = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 6,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
SHAPES = {"Hybrid": QWEN3_5, "4B": QWEN3_4B, "Experts": QWEN3_EXPERTS}

_TOKENIZER = Repository("HuggingFaceTB/SmolLM2-135M-Instruct")
_SPREAD = 0.02
# A token's own embedding must outweigh what attention adds, which is much the same for all the tokens of a text, or
# they would all choose the same experts. A tied embedding stays small, since it gives the logits.
_UNTIED_EMBEDDING_SPREAD = 2.0


class _Tensor(NamedTuple):
    """One tensor of a checkpoint, and the normal distribution of its values."""

    shape: tuple[int, ...]
    mean: float
    spread: float
    is_quantisable: bool
    # Of its layer, whether this tensor holds one expert or all.
    num_experts: int


def _tensors(config: dict[str, Any]) -> dict[str, _Tensor]:
    """By their Hugging Face names."""
    model, tensors = build_model(config, with_predictor="mtp_num_hidden_layers" in config), {}
    for weight in Stage(model, range(len(model.layers))).weights:
        spread = _UNTIED_EMBEDDING_SPREAD if weight == model.embedding != model.head else _SPREAD
        for source in weight.sources:
            mean = 1.0 if "norm" in source.name else 0.0
            tensors[source.name] = _Tensor(
                weight.shape_of(source), mean, spread, weight.is_quantisable, weight.num_experts
            )
    return tensors


def _tokenizer_file(name: str) -> Path:
    return _TOKENIZER.folder_with(name) / name


def _tokenizer(vocab_size: int) -> dict[str, Any]:
    """SmolLM2's tokenizer.json, cut or filled to size. Treadle never samples padding, so the filling is plain words."""
    description = json.loads(_tokenizer_file("tokenizer.json").read_text(encoding="utf-8"))
    pairs = description["model"]
    vocabulary = {token: index for token, index in pairs["vocab"].items() if index < vocab_size}
    pairs["vocab"] = vocabulary | {f"word{index}": index for index in range(len(vocabulary), vocab_size)}
    pairs["merges"] = [merge for merge in pairs["merges"] if merge.replace(" ", "") in vocabulary]
    return description


def save_model(folder: Path, config: dict[str, Any]) -> int:
    """Only one shard is in memory at a time. Returns the size of the weights' files."""
    tensors, random = _tensors(config), RandomWeights()

    def stored(name: str) -> dict[str, np.ndarray]:
        tensor = tensors[name]
        if tensor.num_experts and tensor.is_quantisable and is_mxfp4(config):
            num_experts, inputs, rows = tensor.shape
            codes, scales = random.mxfp4((num_experts, rows, inputs))
            return {f"{name}_blocks": codes, f"{name}_scales": scales}
        return {name: random.floats(tensor.shape, tensor.mean, tensor.spread)}

    shards = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: 2 * math.prod(tensor.shape),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size="1GB",
    )
    folder.mkdir(parents=True, exist_ok=True)
    # Left by an earlier model, either would be read in place of the new files.
    for entry in ("model.safetensors", "model.safetensors.index.json"):
        (folder / entry).unlink(missing_ok=True)
    weight_map = {}
    for filename, names in shards.filename_to_tensors.items():
        shard = dict(pair for name in names for pair in stored(name).items())
        save_file(shard, folder / filename)
        weight_map |= dict.fromkeys(shard, filename)
    if shards.is_sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(config["vocab_size"])))
    shutil.copyfile(_tokenizer_file("tokenizer_config.json"), folder / "tokenizer_config.json")
    return sum((folder / filename).stat().st_size for filename in shards.filename_to_tensors)


def _q4_k_m_type(name: str, config: dict[str, Any]) -> str:
    """The type that llama-quantize's Q4_K_M gives to a matrix of these shapes, by its GGUF name."""
    if name == ("token_embd.weight" if config["tie_word_embeddings"] else "output.weight"):
        return "Q6_K"
    if ".attn_v." in name or ".ffn_down" in name:
        layer, num_layers = int(name.split(".")[1]), config["num_hidden_layers"]
        # The first and last eighths of the layers, and every third between.
        if layer < num_layers // 8 or layer >= 7 * num_layers // 8 or (layer - num_layers // 8) % 3 == 2:
            return "Q6_K"
    return "Q4_K"


def _token_type(token: str) -> gguf.TokenType:
    """llama-server fails a request whose answer is not UTF-8, as a random one may be. It prints no unused token."""
    is_part_of_a_character = "\N{REPLACEMENT CHARACTER}" in ByteLevel().decode([token])
    return gguf.TokenType.UNUSED if is_part_of_a_character else gguf.TokenType.NORMAL


def _describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])

    tokenizer = _tokenizer(config["vocab_size"])
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {added["content"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else _token_type(token) for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(vocabulary["<|im_start|>"])
    writer.add_eos_token_id(vocabulary["<|im_end|>"])
    writer.add_add_bos_token(False)


def save_q4_k_m(path: Path, config: dict[str, Any]) -> None:
    """A Qwen3, with or without experts, as a GGUF file. Only one tensor is in memory at a time."""
    if config["model_type"] not in ("qwen3", "qwen3_moe"):
        raise SystemExit("save this shape as a folder, and convert that with llama.cpp")
    (architecture,) = (
        kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if MODEL_TYPES.get(name) == config["model_type"]
    )
    gguf_names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, config)
    contents = []
    for name, tensor in _tensors(config).items():
        shape = tensor.shape
        if tensor.num_experts:
            # GGUF stacks a layer's experts, so the first stands for all.
            if ".experts.0." not in name:
                continue
            name, shape = name.replace(".experts.0.", ".experts."), (tensor.num_experts, *shape)
        gguf_name = gguf_names.get_name(name, try_suffixes=(".weight",))
        kind = gguf.GGMLQuantizationType[_q4_k_m_type(gguf_name, config) if tensor.is_quantisable else "F32"]
        num_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(gguf_name, shape, np.dtype(np.float32), num_bytes, raw_dtype=kind)
        contents.append((kind, tensor._replace(shape=shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = RandomWeights()
    for kind, tensor in contents:
        if tensor.is_quantisable:
            writer.write_tensor_data(random.k_blocks(kind, tensor.shape, tensor.spread))
        else:
            writer.write_tensor_data(np.float32(random.floats(tensor.shape, tensor.mean, tensor.spread)))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument(
        "--shape", choices=SHAPES, default="Hybrid", help="Qwen3.5-0.8B, Qwen3-4B, or six layers of Qwen3-30B-A3B"
    )
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--vocab-size", type=int, help="likewise")
    parser.add_argument("--mtp", action="store_true", help="gives Qwen3.5 its layer for multi-token prediction")
    options = parser.parse_args()
    changes = {
        "num_hidden_layers": options.layers,
        "vocab_size": options.vocab_size,
        "mtp_num_hidden_layers": int(options.mtp),
    }
    config = SHAPES[options.shape] | {name: value for name, value in changes.items() if value}
    save = save_q4_k_m if options.path.suffix == ".gguf" else save_model
    save(options.path, config)


if __name__ == "__main__":
    main()
