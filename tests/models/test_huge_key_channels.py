"""Some checkpoints have a few channels in their keys that dwarf the rest. Integer attention has to survive them."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import SMOL, all_logits, reference_logits
from treadle import InferEngine

TEXT = (
    "A loom holds the warp under tension while the weft is passed across it. On a floor loom the weaver presses a "
    "treadle, which lifts some of the threads and opens a gap for the shuttle. The flying shuttle of 1733 let one "
    "person weave wider cloth, and sixty years later the mills of Lancashire were driven by water and then by steam. "
    "Jacquard's punched cards chose the threads to lift, one card for each row, so that a pattern could be stored, "
    "copied and woven again by someone who had never seen it. Babbage borrowed the idea for his engine."
)
# Rope turns channels i and i + 32 of a head together, and these the most slowly.
SLOWEST = [30, 31, 62, 63]


def add_biases(attention):
    """As in Qwen2.5."""
    attention.k_proj.bias.view(-1, 64)[:, SLOWEST] = torch.tensor([300.0, -150, 80, -400])


def scale_channels(attention):
    """As large weights in a norm of the keys do. The queries shrink to match."""
    attention.k_proj.weight.view(-1, 64, 576)[:, SLOWEST] *= 64
    attention.q_proj.weight.view(-1, 64, 576)[:, SLOWEST] /= 64


def smol_as_qwen2(change):
    smol = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    settings = {name: value for name, value in smol.config.to_dict().items() if name != "model_type"}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**settings)).eval()
    # Qwen2 adds only the biases, which start as zeros.
    model.load_state_dict(smol.state_dict(), strict=False)
    with torch.no_grad():
        for layer in model.model.layers:
            change(layer.self_attn)
    return model


def divergence(expected, found):
    expected, found = (torch.log_softmax(torch.tensor(np.array(each)), dim=1) for each in (expected, found))
    return (expected.exp() * (expected - found)).sum(dim=1).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("change", [add_biases, scale_channels])
def test_the_default_cache_keeps_the_accuracy_that_plain_bytes_lose(tmp_path, change):
    model = smol_as_qwen2(change)
    model.save_pretrained(tmp_path)
    token_ids = transformers.AutoTokenizer.from_pretrained(SMOL).encode(TEXT)
    expected = reference_logits(model, token_ids)
    divergences = {}
    for dtype in ("float32", "auto", "int8"):
        engine = InferEngine.from_pretrained(tmp_path, quantization="q8", kv_cache_dtype=dtype, max_model_len=256)
        divergences[dtype] = divergence(expected, all_logits(engine, token_ids))
    assert divergences["auto"] < 1.5 * divergences["float32"]
    assert divergences["int8"] > 5 * divergences["auto"]
