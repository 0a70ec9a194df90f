"""The estimates of a step's working memory, against the buffers that the native back end records."""

import re

import pytest

from tests.executor.test_plan import GIB, SIZES, plan
from tests.pooling.tiny_families import ENCODER_CONFIGS, tiny_config
from tests.support import ROOT
from treadle import ConfigError, DistConfig
from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import CpuBackend
from treadle.executor.activations import native_activation_bytes
from treadle.executor.demand import Demand
from treadle.models import build_model
from treadle.models.model import Stage
from treadle.pooling_recipe import PoolingRecipe
from treadle.quant.choice import Formats

MEAN = PoolingRecipe(task="embed", modes=("mean",), activation="normalise")
DECODERS = ["gemma3_text", "gpt2", "llama", "phi3", "qwen3", "qwen3_moe"]


@pytest.mark.parametrize("model_type", [*ENCODER_CONFIGS, *DECODERS])
def test_the_estimate_for_a_model_without_a_cache_is_close_above_its_buffers(model_type, monkeypatch):
    widths = []

    class CountingPlan(_native.Plan):
        def add_buffer(self, width):
            widths.append(width)
            return super().add_buffer(width)

    monkeypatch.setattr(_native, "Plan", CountingPlan)
    config = tiny_config(model_type)
    model = build_model(config.to_dict(), pooling=MEAN)
    stage = Stage(model, range(len(model.layers)))
    CpuBackend(stage, Formats("f32"), _native.Device("portable", 1)).close()

    staged_input = max(weight.inputs for weight in stage.weights if weight.is_layer_matrix)
    if model_type == "qwen3_moe":
        # The experts' own rows lie outside the recorded buffers.
        widths.append(config.num_experts_per_tok * (config.moe_intermediate_size + config.hidden_size))
    least_bytes = 4 * 1000 * (sum(widths) + staged_input)
    assert least_bytes < native_activation_bytes(stage, 1000, num_threads=1) < 2 * least_bytes


def test_a_refusal_names_the_longest_text_that_fits():
    def plan_for(context):
        model = build_model({**SIZES, "model_type": "llama", "max_position_embeddings": 1 << 20}, context, pooling=MEAN)
        return plan(model, 2 * GIB, demand=Demand(max_model_len=context, pooling=MEAN))

    with pytest.raises(ConfigError, match="1048576 tokens in one step") as refusal:
        plan_for(None)
    longest = int(re.search(r"max_model_len of at most (\d+)", str(refusal.value))[1])
    assert plan_for(longest).max_model_len == longest
    with pytest.raises(ConfigError):
        plan_for(longest + 1)


def test_each_thread_has_room_for_a_band_of_an_experts_rows():
    band_rows = int(re.search(r"kMaxBandRows = (\d+)", (ROOT / "csrc/kernels.h").read_text())[1])
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = build_model({**SIZES, **experts, "model_type": "qwen3_moe", "max_position_embeddings": 4096})
    (few,), (many,) = (plan(model, dist=DistConfig(backend="native", num_threads=count)).ranks for count in (1, 101))
    assert many.activation_bytes - few.activation_bytes == 100 * band_rows * SIZES["hidden_size"] * 4
