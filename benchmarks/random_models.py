"""Saves a model of a real size with random weights, since speed does not depend on their values.

    python -m benchmarks.random_models FOLDER

That makes one with the shapes of Qwen3.5-0.8B, for llama.cpp's converter and benchmarks.compare.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from treadle.checkpoint.hub import Repository
from treadle.models import build_model, is_mxfp4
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


def save_model(folder: Path, config: dict[str, Any]) -> int:
    """It gets SmolLM2's tokenizer. Returns the size of the weights' file."""
    model, generator, tensors = build_model(config), np.random.default_rng(0), {}
    for weight in Stage(model, range(len(model.layers))).weights:
        for source in weight.sources:
            if weight.num_experts and weight.inputs and is_mxfp4(config):
                shape = weight.num_experts, weight.rows, weight.inputs // 32
                tensors[f"{source.name}_blocks"] = generator.integers(256, size=(*shape, 16), dtype=np.uint8)
                tensors[f"{source.name}_scales"] = np.full(shape, 120, np.uint8)
            else:
                spread = 1 if "norm" in source.name else 0.02
                tensors[source.name] = np.float16(
                    spread * generator.standard_normal(weight.shape_of(source), np.float32)
                )
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Repository("HuggingFaceTB/SmolLM2-135M-Instruct").folder_with(name) / name, folder)
    return (folder / "model.safetensors").stat().st_size


if __name__ == "__main__":
    save_model(Path(sys.argv[1]), QWEN3_5)
