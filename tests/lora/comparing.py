"""Runs an adapter on an `InferEngine`, whose whole logits can be compared with PEFT's."""

import warnings

import numpy as np

from tests.lora.adapter_files import save_peft_adapter
from tests.support import random_ids, reference_logits, step_inputs
from treadle import EngineArgs, InferEngine
from treadle.checkpoint.adapters import adapter_files, read_adapter

IDS = random_ids(45)
TOLERANCE = 2e-4


def load(folder, **options):
    threads = {"num_threads": options.get("tensor_parallel_size", options.get("pipeline_parallel_size", 1))}
    return InferEngine.from_pretrained(folder, **{"dtype": "float32", "max_model_len": 64, **threads, **options})


def matched(engine, path):
    return engine.match_adapter(read_adapter(adapter_files(str(path), EngineArgs("unused"))), max_rank=512)


def adapted_logits(engine, path):
    engine.set_adapter(0, matched(engine, path))
    return engine.forward(step_inputs([(IDS, 0, range(3))], adapter_slots=np.zeros(len(IDS), np.int32)))


def every_target(model):
    """The settings by which PEFT adapts every matrix and every stack of experts."""
    # Gemma 4's table for all its layers stays in its file.
    matrices = {name: each for name, each in model.named_parameters(remove_duplicate=False) if each.ndim > 1}
    names = [name for name in matrices if not name.endswith(("_bias", "conv1d.weight", "conv.weight", "layer.weight"))]
    kinds = {name: type(model.get_submodule(name.rpartition(".")[0])).__name__ for name in names}
    is_module = {name: kind.endswith(("Linear", "Conv1D", "Embedding")) for name, kind in kinds.items()}
    return {
        "target_modules": [name.removesuffix(".weight") for name in names if is_module[name]],
        "target_parameters": [name for name in names if not is_module[name]] or None,
    }


def peft_logits(folder, model, **config):
    """Has PEFT save an adapter, and returns its logits. The model is then as it was."""
    bare = reference_logits(model, IDS)
    with warnings.catch_warnings(action="ignore"):
        adapted = save_peft_adapter(folder, model, **config)
        logits = reference_logits(adapted, IDS)
        adapted.unload()
    assert np.abs(logits - bare).max() > 0.1
    return logits


def assert_agrees(engine, path, expected):
    logits = adapted_logits(engine, path)
    print(f"largest difference: {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE, rtol=0)
