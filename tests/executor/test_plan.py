"""`plan_load` on made-up models and machines. Nothing is loaded."""

import random
from dataclasses import replace

import pytest

from treadle import CacheConfig, CacheEvictionConfig, ConfigError, DistConfig
from treadle.config import SchedulerConfig
from treadle.executor.budget import AddressSpace, MemoryBudget, Resources
from treadle.executor.demand import Demand
from treadle.executor.plan import LoadOptions, plan_load
from treadle.executor.sharding import split_model
from treadle.models import build_model
from treadle.models.model import Stage

GIB = 1 << 30
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
FAMILIES = {
    "full": {"model_type": "llama"},
    "windowed": {
        "model_type": "gemma3_text",
        "sliding_window": 500,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    },
    "recurrent": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 2},
}
# Keys and values, of 8 heads of 64, in float16.
LAYER_BYTES_PER_TOKEN = 2 * 8 * 64 * 2


def model_of(kind, context):
    if kind == "all":
        windowed = model_of("windowed", context)
        return replace(windowed, layers=windowed.layers + model_of("recurrent", context).layers)
    return build_model({**SIZES, **FAMILIES[kind], "max_position_embeddings": context})


def plan(model, memory=16 * GIB, *, others=0, space=None, device="cpu", dist=None, demand=None, **cache):
    dist = dist or DistConfig(backend="native")
    stages = split_model(model, dist)
    place = Resources(host="a", process_id=1, cores=4, device=device, memory_bytes=memory, address_space=space)
    options = LoadOptions(dist=dist, cache=CacheConfig(**cache), weight_format="bf16", demand=demand or Demand())
    whole = Stage(model, range(len(model.layers)))
    return plan_load(whole, stages, {}, options, MemoryBudget((place,) * len(stages), {"a": others}))


def random_cases(seed, count=25):
    """Models and keywords for `plan`, with its result, of those that are not refused."""
    draw = random.Random(seed)
    while count:
        model = model_of(draw.choice([*FAMILIES, "all"]), draw.choice([300, 4096, 1 << 15, 1 << 20]))
        scheduler = SchedulerConfig(draw.choice([16, 512]), draw.choice([1, 40, 256]))
        options = {
            "memory": int(2 ** draw.uniform(-1, 7) * GIB),
            "dist": DistConfig(tensor_parallel_size=draw.choice([1, 1, 2]), backend="native"),
            "demand": Demand(scheduler, draw.choice([None, None, 200, 30000])),
            "block_size": draw.choice([16, 48, 256]),
            "kv_format": draw.choice(["f16", "f32", "q8", "q8r"]),
            "cache_type": draw.choice(["paged"] * 5 + ["static"]),
        }
        try:
            result = plan(model, **options)
        except ConfigError:
            continue
        count -= 1
        yield draw, model, options, result


def total_bytes(result):
    return result.cache_bytes + sum(rank.weight_bytes + rank.activation_bytes for rank in result.ranks)


@pytest.mark.parametrize("seed", range(3))
def test_a_default_plan_fits_and_can_serve_its_context(seed):
    for _, model, options, result in random_cases(seed):
        cache = result.cache
        assert total_bytes(result) < options["memory"]
        assert cache.num_blocks * cache.block_size >= result.max_model_len >= min(200, model.max_positions)
        assert result.max_model_len == (options["demand"].max_model_len or result.max_model_len)
        assert cache.num_window_blocks * cache.block_size >= min(cache.window, result.max_model_len)
        assert (cache.num_state_slots >= 2) == bool(result.whole.state_specs)
        assert plan(model, **options).cache == cache
        assert plan(model, **options | {"memory": 2 * options["memory"]}).cache.num_blocks >= cache.num_blocks


@pytest.mark.parametrize("seed", range(3))
def test_other_engines_shrink_a_default_cache_but_not_its_context(seed):
    num_shrunk = 0
    for draw, model, options, alone in random_cases(seed):
        others = int(options["memory"] * draw.uniform(0, 1.5))
        result = plan(model, others=others, **options)
        assert result.max_model_len == alone.max_model_len
        assert result.cache.num_blocks <= alone.cache.num_blocks
        holds_one_context = (result.cache.num_blocks - 1) * result.cache.block_size < result.max_model_len
        assert holds_one_context or total_bytes(result) + others < options["memory"]
        num_shrunk += result.cache.num_blocks < alone.cache.num_blocks
    assert num_shrunk


@pytest.mark.parametrize("seed", range(3))
def test_explicit_sizes_are_honoured_whatever_other_engines_hold(seed):
    for _, model, options, default in random_cases(seed, 12):
        options["others"] = 2 * options["memory"]
        assert plan(model, memory_bytes=default.cache_bytes, **options).cache == default.cache
        options["memory"] *= 4
        assert plan(model, num_blocks=default.cache.num_blocks, **options).cache.num_blocks == default.cache.num_blocks
        share = plan(model, memory_utilization=0.25, **options)
        assert total_bytes(share) < options["memory"] / 4
        assert share.cache == plan(model, memory_utilization=0.25, **options | {"others": 0}).cache


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_fits_the_address_space_or_is_refused(seed):
    outcomes = set()
    for draw, model, options, unlimited in random_cases(seed):
        space = AddressSpace(free_bytes=int(2 ** draw.uniform(-3, 4) * GIB), stack_bytes=8 << 20, num_cpus=8)
        options["dist"] = replace(options["dist"], num_threads=draw.choice([2, 64]))
        try:
            result = plan(model, space=space, **options)
        except ConfigError as error:
            outcomes.add("refused" if "ulimit -v" in str(error) else str(error))
            continue
        stacks = (options["dist"].num_threads - len(result.ranks)) * space.stack_bytes
        assert total_bytes(result) + stacks <= space.free_bytes
        outcomes.add("shrunk" if result.cache.num_blocks < unlimited.cache.num_blocks else "same")
    assert outcomes == {"refused", "shrunk", "same"}


def test_a_default_cache_takes_half_of_the_spare_ram_or_nine_tenths_of_a_gpu():
    model = model_of("full", 1 << 20)
    for device, share in [("cpu", 0.5), ("a GPU", 0.9)]:
        small, large = (plan(model, memory * GIB, device=device) for memory in (16, 26))
        assert large.cache_bytes - small.cache_bytes == pytest.approx(10 * GIB * share, rel=1e-4)
    assert plan(model, device="a GPU", others=8 * GIB).cache == plan(model, device="a GPU").cache


def test_a_cache_is_no_larger_than_its_sequences_can_fill():
    model = model_of("full", 4096)
    assert plan(model, 100 * GIB, demand=Demand(SchedulerConfig(max_num_seqs=20))).cache.num_blocks * 16 == 20 * 4096
    assert plan(model, cache_type="static").cache.num_blocks * 16 == 4096
    evicting = plan(model, eviction=CacheEvictionConfig(16, 16, 64))
    assert (evicting.cache.num_blocks * 16, evicting.max_model_len) == (256 * (64 + 16), 4096)


def test_all_three_kinds_of_cache_share_one_size():
    result = plan(model_of("all", 1 << 15), memory_bytes=GIB)
    cache = result.cache
    slot_bytes = 4 * sum(spec.state_floats for spec in result.whole.state_specs)
    # Three layers attend to everything, and three have a window.
    kv_bytes = 3 * (cache.num_blocks + cache.num_window_blocks) * cache.block_size * LAYER_BYTES_PER_TOKEN
    assert 0.999 * GIB < result.cache_bytes == kv_bytes + cache.num_state_slots * slot_bytes <= GIB
    assert cache.num_window_blocks * cache.block_size > cache.window == 500
    assert cache.num_state_slots > 4


def test_the_smallest_host_sizes_the_cache_and_each_host_is_claimed_apart():
    model = model_of("full", 4096)
    dist = DistConfig(pipeline_parallel_size=2, backend="native")
    options = LoadOptions(dist=dist, cache=CacheConfig(), weight_format="bf16", demand=Demand())

    def on_hosts(*gigabytes):
        places = tuple(
            Resources(host=f"host {index}", process_id=1, cores=4, device="cpu", memory_bytes=size * GIB)
            for index, size in enumerate(gigabytes)
        )
        return plan_load(Stage(model, range(4)), split_model(model, dist), {}, options, MemoryBudget(places))

    uneven = on_hosts(64, 2)
    assert uneven.cache == on_hosts(32, 2).cache != on_hosts(64, 4).cache
    assert sum(uneven.ram_by_host().values()) == total_bytes(uneven)
    assert uneven.ram_by_host()["host 1"] < 2 * GIB


@pytest.mark.parametrize("cache", [{"kv_format": "q8"}, {"kv_format": "q8r"}, {"eviction": CacheEvictionConfig()}])
def test_what_a_back_end_cannot_do_is_refused(cache):
    with pytest.raises(ConfigError, match="needs the native back end"):
        plan(model_of("full", 4096), dist=DistConfig(backend="torch"), **cache)
