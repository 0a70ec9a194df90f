"""No call from Python may crash the process: what is out of bounds has to raise."""

import contextlib
import os
import random
import sys
import time
from dataclasses import fields, replace

import numpy as np
import pytest

from tests.backends.harness import ISAS
from tests.backends.test_sampler import sampling_for
from tests.support import TINY_CONFIGS, TINY_VOCAB, all_logits, ints, random_ids, step_inputs
from treadle import ConfigError, InferEngine
from treadle.backends.cpu import _native
from treadle.ops import ImageInputs

REFUSALS = (ValueError, TypeError, RuntimeError, MemoryError)
HOSTILE = [-(2**31), -2, -1, 0, 1, 15, 16, 17, 128, TINY_VOCAB, 2**24, 2**30, 2**31 - 1]


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def engine(request, tiny_folder):
    return InferEngine.from_pretrained(tiny_folder, num_kv_blocks=8, num_threads=4, tensor_parallel_size=request.param)


def good_inputs():
    sampling = sampling_for(2, TINY_VOCAB, {5: 1.0}, [7, 8], num_top=2, masks=np.ones((1, 9), np.uint32))
    images = ImageInputs(
        rows=ints([3, 4, 5]),
        vectors=np.ones((3, TINY_CONFIGS["llama"]["hidden_size"]), np.float32),
        axis_positions=np.zeros((21, 3), np.int32),
        lookaheads=ints([0, 0, 0, 2, 1, *[0] * 16]),
    )
    chunks = [(random_ids(20), 0, [3, 1]), ([9], 0, [2])]
    return step_inputs(chunks, logit_rows=ints([19, 20]), sampling=sampling, images=images)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": ints([TINY_VOCAB] * 21)}, "outside its embedding"),
        ({"slot_mapping": ints([128] * 21)}, "outside the cache"),
        ({"block_tables": ints([[3, 8], [2, -1]])}, "outside the cache"),
        ({"block_tables": ints([[3, -1], [2, -1]])}, "outside the cache"),
        ({"past_kv_lengths": ints([20, 0])}, "longer than its block table"),
        ({"input_offsets": ints([0, 22, 21])}, "offsets"),
        ({"logit_rows": ints([19, 21])}, "logit row"),
        ({"position_ids": ints([0])}, "position"),
        ({"input_ids": ints([])}, "at least one token"),
        ({"block_tables": ints([3, 1])}, "block_tables"),
    ],
)
def test_a_bad_step_is_refused_by_name(engine, change, message):
    with pytest.raises(ValueError, match=message):
        engine.forward(replace(good_inputs(), **change))


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}], ids=["native", "torch"])
def test_bad_images_in_a_step_are_refused_by_name(tiny_folder, options):
    engine = InferEngine.from_pretrained(tiny_folder, num_kv_blocks=8, **options)
    engine.forward(good_inputs())
    for name, value, message in [
        ("rows", ints([3, 4, 21]), "rows"),
        ("rows", ints([-1, 4, 5]), "rows"),
        ("rows", ints([3, 3, 5]), "out of order"),
        ("rows", None, "rows"),
        ("vectors", np.ones((3, 71), np.float32), "vectors"),
        ("vectors", None, "vectors"),
        ("axis_positions", np.zeros((20, 3), np.int32), "positions"),
        ("lookaheads", ints([0] * 20), "lookahead"),
        ("lookaheads", ints([2, *[0] * 20]), "ends early"),
        ("lookaheads", ints([*[0] * 19, 1, 0]), "outside its sequence"),
        ("table_rows", np.zeros((21, 1), np.int32), "images"),
    ]:
        inputs = good_inputs()
        setattr(inputs.images, name, value)
        with pytest.raises(ValueError, match=message):
            engine.forward(inputs)


def test_steps_with_any_field_spoiled_raise_or_run(engine):
    generator, expected, refused = random.Random(0), engine.forward(good_inputs()).chosen, 0
    for _ in range(3000):
        inputs = good_inputs()
        target = generator.choice([inputs, inputs, inputs.sampling, inputs.sampling, inputs.images])
        name = generator.choice([each.name for each in fields(target) if each.name != "sampling"])
        value = getattr(target, name)
        if not isinstance(value, np.ndarray):
            value = generator.choice(HOSTILE)
        elif generator.random() < 0.3:
            value = generator.choice([value[:-1], value[:0], np.concatenate([value, value]), value[None], "text"])
        else:
            spoiled = generator.choice([np.nan, np.inf, -np.inf, -1, 0] if value.dtype.kind == "f" else HOSTILE)
            value.flat[generator.randrange(value.size)] = np.array(spoiled).astype(value.dtype)
        setattr(target, name, value)
        try:
            engine.forward(inputs)
        except REFUSALS:
            refused += 1
    assert 500 < refused < 2500
    assert engine.forward(good_inputs()).chosen.tobytes() == expected.tobytes()


def test_plans_and_storage_made_at_random_raise_or_run():
    generator, device, runs = random.Random(1), _native.Device(ISAS[-1], 2), 0
    pick, adapted_runs = generator.choice, 0
    for _ in range(800):
        arena, plan = _native.Arena(1 << 20), _native.Plan(device, pick([None, _native.Team(1)]))
        sizes = [pick([1, 4, 12, 32, 33]) for _ in range(2)]
        buffers = [*(plan.add_buffer(size) for size in sizes * 2), -1, 9]
        shapes = [
            (pick(list(_native.Format)), pick(sizes), pick(sizes), pick([False, True]), pick([0, 7])) for _ in range(3)
        ]
        matrices = [None, *(_native.Matrix(arena, *shape) for shape in shapes)]
        vectors = [None, *(_native.Vector(size, False) for size in (*sizes, 1))]
        caches = [pick([None, _native.Cache(_native.CacheFormat.f16, 16, pick([1, 2]), pick([1, 4]), pick([0, 2]))])]
        formats = list(_native.Format)
        extras = [_native.AttentionWeights(pick(vectors), None, pick(vectors)) for _ in range(3)]
        options = [
            _native.AttentionOptions(
                0, 0, True, pick([False, True]), 0.5, period, rope_parts=parts, sees_whole_images=pick([False, True])
            )
            for period, parts in [(0, 1), (1, 1), (1, pick([2, *HOSTILE]))]
        ]
        stacks = [[], *([_native.Projection(each, pick(vectors))] * sizes[0] for each in matrices[1:])]
        adapter = _native.Adapter()
        reducing = [np.ones((rank, size), np.float32) for rank in (0, 17, 17, 17) for size in sizes]
        expanding = [np.ones((size * times, 17), np.float32) for size in sizes for times in (1, 2)]
        update = (adapter.add, matrices, list(_native.MatrixUse), reducing, expanding, [False, True])
        calls = [
            (plan.embed, matrices, list(_native.TableIndex), [-1, 0, 0, 3], [0, 99, 99], [2.0], buffers),
            (plan.all_reduce, buffers, buffers),
            (plan.gather, buffers, [None, *buffers]),
            (plan.hand_over, [-1, 0, 2**30], buffers, [False, True]),
            (plan.add_norm, buffers, [None, *buffers], vectors, vectors, [0.0], [1.0], [True], buffers, buffers),
            (
                plan.linear,
                buffers,
                [[], *([each] for each in matrices), matrices[1:]],
                vectors,
                list(_native.Activation),
                buffers,
            ),
            (plan.rotation, [[], [1.0, 2.0]], [[], [], [0, 1], [1], [0, pick(HOSTILE)]], [1.0], buffers),
            (plan.attention, buffers, [None, *buffers], [-1, 0, 1], [-1, 0, 1, 2], [1.0], extras, options, buffers),
            (plan.gated_convolution, buffers, matrices[1:], vectors, [-1, 0], buffers),
            (plan.add, buffers, buffers, buffers),
            (plan.multiply_rows, buffers, buffers, buffers),
            (plan.scale, buffers, [2.0], vectors, buffers),
            (plan.activate, buffers, list(_native.Activation), buffers),
            (plan.clamp, buffers, vectors, vectors, buffers),
            (plan.broadcast, vectors, buffers),
            (plan.place_vectors, [None, *buffers], [2.0], buffers),
            (plan.blend, matrices, buffers),
            (plan.take_columns, buffers, [0, 1, *HOSTILE], buffers),
            (
                plan.experts,
                buffers,
                buffers,
                stacks,
                stacks,
                list(_native.Activation),
                [-1, 1, 1, 4, 5],
                [False, True],
                vectors,
                buffers,
            ),
            (
                matrices[1].repack,
                [device],
                [0, *HOSTILE],
                [np.ones((n, 40), np.uint8)[::-1] for n in (0, *sizes)],
                [False, True],
            ),
            (matrices[1].pack, [device], HOSTILE, [np.ones((n, n), np.float32)[::-1] for n in (0, *sizes)], formats),
            (vectors[1].write, HOSTILE, [np.ones(n, np.float32) for n in (0, 4, 100)]),
            (_native.Matrix, [arena, None], formats, HOSTILE, HOSTILE, [False, True]),
            (_native.Cache(_native.CacheFormat.f32, 32, 1, 1).copy, HOSTILE, HOSTILE, HOSTILE),
            (_native.Cache, list(_native.CacheFormat), HOSTILE, HOSTILE, HOSTILE),
        ]
        ending = [(plan.start_tail, [[], [0], [1, 0], [-1], [99]]), *calls]
        ending += (
            [(pick([plan.take_rows, plan.join_rows]), buffers, buffers)] * 6 + calls[4:6] + [(plan.sample, buffers)]
        )
        for call, *choices in generator.choices(calls, k=40) + ending + [update] * 12:
            with contextlib.suppress(*REFUSALS):
                call(*map(pick, choices))
        images = ImageInputs(
            rows=ints(range(5)),
            vectors=np.ones((5, pick(sizes)), np.float32),
            axis_positions=np.full((5, pick([1, 2])), pick(HOSTILE), np.int32),
            lookaheads=ints([2, 1, 0, 1, 0]),
            table_rows=np.full((5, 2), pick([0, 0, 0, pick(HOSTILE)]), np.int32),
            table_weights=np.ones((5, 2), np.float32),
        )
        inputs = step_inputs([([0] * 5, 0, [0])], images=images, logit_rows=ints(range(pick([0, 4]), 5)))
        inputs.adapter_slots = pick([None, *[ints([0, 0, -1, 0, 0])] * 4, ints([0, 0, -1, 0, pick(HOSTILE)])])
        with contextlib.suppress(*REFUSALS):
            memory = _native.Memory(caches, [], 16)
            memory.adapters = [adapter, None]
            plan.run_to_logits(inputs, memory, False, np.zeros(pick([0, 60, 165]), np.float32))
            runs += 1
            adapted_runs += inputs.adapter_slots is not None and adapter.num_bytes > 0
    assert runs > 50
    assert adapted_runs > 20


def test_an_isa_that_cannot_run_is_refused(tiny_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"TREADLE_ISA=mmx.*portable"):
        InferEngine.from_pretrained(tiny_folder)


def test_an_idle_pool_uses_no_cpu(engine):
    all_logits(engine, random_ids(100))
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.05


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(engine):
    expected = all_logits(engine, random_ids(100))
    if (child := os.fork()) == 0:
        same = np.array_equal(all_logits(engine, random_ids(100)), expected)
        engine.close()
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("place", range(3))
def test_a_plan_keeps_attentions_weights_alive(place):
    plan = _native.Plan(_native.Device(ISAS[0], 1), None)
    qkv, output = plan.add_buffer(48), plan.add_buffer(16)
    vectors = [_native.Vector(size, False) for size in (16, 16, 1)]
    before = sys.getrefcount(vectors[place])
    options = _native.AttentionOptions(0, 0, False, False, 0, 1)
    plan.attention(qkv, None, 0, 1, 1.0, _native.AttentionWeights(*vectors), options, output)
    after = sys.getrefcount(vectors[place])
    assert after > before
