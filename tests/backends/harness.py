"""Runs single ops on a back end. Their input arrives through a float32 table, one row for each token."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import step_inputs
from treadle import CacheConfig
from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.torch.backend import TorchBackend
from treadle.executor.cores import Cores
from treadle.ops import AttentionSpec
from treadle.quant.choice import Formats
from treadle.weights import Source, Weight

ISAS = _native.supported_isas()
ROTATED_FORMATS = ["q8", "q6", "q5", "q4"]
FORMATS = ["f32", "f16", "bf16", *ROTATED_FORMATS]
every_isa = pytest.mark.parametrize("isa", ISAS)
# A torch device in place of an ISA chooses the torch back end.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
every_isa_and_device = pytest.mark.parametrize("isa", [*ISAS, *TORCH_DEVICES])


def declare(values, **options):
    return Weight((Source("weight", (len(values),)),), values.shape[1] if values.ndim == 2 else None, **options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Harness:
    def __init__(
        self, isa, rows, body, weights=(), weight_format="f32", specs=(), num_threads=2, stored=None, head=None
    ):
        table = declare(rows, role="positions" if weight_format != "f32" else "layer")
        values = {table: rows, **dict(weights)}

        network = SimpleNamespace(
            weights=list(values),
            attention_specs=[spec for spec in specs if isinstance(spec, AttentionSpec)],
            state_specs=[spec for spec in specs if not isinstance(spec, AttentionSpec)],
            ropes=[spec.rope for spec in specs if isinstance(spec, AttentionSpec)],
            guesser=None,
            run_body=lambda ops: body(ops, ops.embed(table)),
            run_head=head or (lambda ops, rows: ops.sample(ops.take_rows(rows))),
        )
        if isa in ISAS:
            with mock.patch.dict(os.environ, TREADLE_ISA=isa):
                self.backend = CpuBackend(network, Formats(weight_format, stored or {}), Cores().device(num_threads))
        else:
            self.backend = TorchBackend(network, weight_format, num_threads, isa)
        for weight, value in values.items():
            if value is not None:
                self.backend.weights.write(weight, 0, value)
        self.backend.allocate_cache(CacheConfig(kv_format="f32", num_blocks=1, num_window_blocks=1, num_state_slots=8))
        self.num_rows = len(rows)

    def inputs(self, picks=None, **fields):
        picks = range(self.num_rows) if picks is None else picks
        inputs = step_inputs([(picks, 0, [0] * -(-len(picks) // 16))], **fields)
        inputs.position_ids = inputs.input_ids
        return inputs

    def run(self, picks=None, **fields):
        return self.backend.forward(self.inputs(picks, **fields))
