"""Memory and speed at gpt-oss-20b's true layer shapes, with random weights and a small vocabulary.

python -m benchmarks.experts
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.random_models import save_model
from benchmarks.servers import resident_bytes
from treadle import ModelInputs, TokenGenerator
from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import choose_isa
from treadle.executor.machine import usable_cores

WIDTH, NUM_EXPERTS, TOP_K = 2880, 32, 4
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": 512,
    "max_position_embeddings": 131072,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": NUM_EXPERTS,
    "num_experts_per_tok": TOP_K,
    "quantization_config": {"quant_method": "mxfp4"},
}


def stream(folder: str) -> None:
    """In a process of its own, whose memory is then the model's."""
    generator = TokenGenerator(folder)
    tokens = generator.generate([1, 2, 3], max_tokens=65)
    next(tokens)
    start = time.perf_counter()
    rate = sum(1 for _ in tokens) / (time.perf_counter() - start)
    print(rate, generator.llm_engine.infer_engine.weight_bytes, resident_bytes("self", "VmRSS"))


def share_of_bandwidth() -> tuple[float, float]:
    """The bytes a second that the experts op reads for one token, and those that the machine can."""
    device = _native.Device(choose_isa(), usable_cores())
    mxfp4 = _native.Format.mxfp4
    sizes = [_native.Matrix.bytes_for(mxfp4, WIDTH, WIDTH, gated) for gated in (True, False)]
    room_for_tables = 64 << 20
    arena = _native.Arena(NUM_EXPERTS * sum(sizes) + room_for_tables)
    generator = np.random.default_rng(0)
    # Any of these bytes is a moderate exponent, as well as a pair of codes.
    row_bytes = WIDTH // _native.GROUP_SIZE * _native.traits(mxfp4).stored_block_bytes
    stored = generator.integers(115, 125, size=(2 * WIDTH, row_bytes), dtype=np.uint8)

    def expert(gated: bool) -> _native.Projection:
        matrix = _native.Matrix(arena, mxfp4, WIDTH, WIDTH, gated)
        matrix.repack(device, 0, stored if gated else stored[:WIDTH], False)
        return _native.Projection(matrix, None)

    plan = _native.Plan(device)
    rows, logits, output = map(plan.add_buffer, (WIDTH, NUM_EXPERTS, WIDTH))
    # Each token chooses other experts than the last seven did, so that none is read from the CPU's cache.
    for buffer, values in ((rows, generator.normal(size=(8, WIDTH))), (logits, np.eye(8).repeat(TOP_K, axis=1))):
        table = _native.Matrix(arena, _native.Format.f32, *values.shape, False)
        table.pack(device, 0, np.float32(values), _native.Format.f32)
        plan.embed(table, _native.TableIndex.id, 0, 8, 1.0, buffer)
    ups, downs = ([expert(gated) for _ in range(NUM_EXPERTS)] for gated in (True, False))
    plan.experts(rows, logits, ups, downs, _native.Activation.clamped_swiglu, TOP_K, True, None, output)

    def rates() -> tuple[float, float]:
        zero = np.int32([0])
        one = np.int32([0, 1])
        start = time.perf_counter()
        for token in range(200):
            inputs = ModelInputs(
                np.int32([token % 8]), zero, zero, one[1:], one, one, zero[None], zero, logit_rows=zero
            )
            plan.run_to_logits(inputs, _native.Memory([], [], 16), False)
        return 200 * TOP_K * sum(sizes) / (time.perf_counter() - start), device.bytes_read_per_second()

    return tuple(map(median, zip(*(rates() for _ in range(9)), strict=True)))


def main() -> None:
    figures = []
    for num_layers in (2, 6):
        with tempfile.TemporaryDirectory() as folder:
            on_disk = save_model(Path(folder), CONFIG | {"num_hidden_layers": num_layers})
            command = [sys.executable, "-c", "import sys, benchmarks.experts as m; m.stream(sys.argv[1])", folder]
            rate, packed, resident = map(float, subprocess.check_output(command).split())
        print(
            f"{num_layers} layers: {on_disk / 1e6:.0f} MB on disk, {resident / 1e6:.0f} MB in RAM, {rate:.1f} tokens/s"
        )
        figures.append((on_disk, packed, resident))
    on_disk, packed, resident = np.subtract(figures[1], figures[0])
    print(f"an added layer costs {packed / on_disk:.3f} times its bytes on disk, and {resident / on_disk:.3f} in RSS")
    reached, peak = share_of_bandwidth()
    print(f"the experts op reads {reached / 1e9:.1f} of {peak / 1e9:.1f} GB/s ({reached / peak:.0%})")


if __name__ == "__main__":
    main()
