"""A request's bits depend on its own adapter, and on no other."""

import functools

import pytest

from tests.backends.harness import ISAS
from tests.engine.mixes import Variation, check_mixes
from tests.lora.adapter_files import ATTENTION, EVERYTHING, LAYERS, lora_request, write_adapter
from tests.support import greedy, ids_prompt, random_ids, save_tiny_model
from treadle import LLM

pytestmark = pytest.mark.filterwarnings("ignore:a structured output was cut off")

PARAMS = greedy(12, logprobs=2, prompt_logprobs=1, ignore_eos=True)


def three_adapters(base, folder):
    """They differ in their matrices, and in whether their ranks fill a strip."""
    kinds = [(EVERYTHING, 5), (ATTENTION, 16), (("v_proj", "up_proj", "down_proj"), 19)]
    return [
        lora_request(write_adapter(folder / f"adapter-{seed}", base, targets, rank=rank, seed=seed), 1 + seed)
        for seed, (targets, rank) in enumerate(kinds)
    ]


def answers(llm, loras, params=PARAMS):
    prompts = [ids_prompt(random_ids(40))] * len(loras)
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=loras)
    return [(each.outputs, each.prompt_logprobs) for each in results]


class WithAdapters(Variation):
    """The prompts share prefixes, whatever their adapters."""

    def __init__(self, loras):
        self.loras = loras

    def vary(self, rng, requests):
        choices = [None, self.loras[0], *self.loras]
        return [asked._replace(options={"lora_request": rng.choice(choices)}) for asked in requests]

    def events(self, asked, result):
        if asked.options["lora_request"] is None:
            return {"without an adapter": 1}
        return {
            "hits with an adapter": result.num_cached_tokens > 0,
            "preempted with an adapter": result.metrics.num_preemptions > 0,
            "groups with an adapter": len(result.outputs) > 1,
        }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "layout", "options", "num_mixes"),
    [
        ("llama", {"quantization": "q8"}, {"speculative_config": {"method": "ngram"}}, 16),
        ("llama", {"tensor_parallel_size": 2}, {"max_loras": 1}, 10),
        ("qwen3_moe", {"quantization": "q4"}, {"max_loras": 2}, 8),
        ("qwen3_5_text", {"quantization": "q8"}, {"max_loras": 2}, 8),
    ],
    ids=str,
)
@pytest.mark.usefixtures("eager_drafts")
def test_any_mix_of_adapters_gives_what_each_request_gives_alone(tmp_path, model_type, layout, options, num_mixes):
    base = tmp_path / "base"
    save_tiny_model(base, model_type)
    make = functools.partial(LLM, base, enable_lora=True, **layout)
    check_mixes(make, model_type, num_mixes, variation=WithAdapters(three_adapters(base, tmp_path)), **options)


@pytest.mark.parametrize("layout", [{}, {"quantization": "q8"}, {"dtype": "float32"}], ids=str)
def test_a_request_without_an_adapter_has_the_bits_of_an_engine_without_lora(tiny, tiny_folder, tmp_path, layout):
    first, second, third = three_adapters(tiny_folder, tmp_path)
    (expected,) = answers(tiny(**layout), [None])
    llm = tiny(enable_lora=True, **layout)
    results = answers(llm, [first, None, second, third, None])
    assert [each == expected for each in results] == [False, True, False, False, True]
    # One step for the prompts, and one for each further token.
    assert llm.llm_engine.stats.num_steps == PARAMS.max_tokens


@pytest.mark.parametrize("layout", [{"quantization": "q8"}, {"dtype": "float32"}], ids=str)
def test_adapters_give_the_same_bits_on_every_instruction_set(tiny, tiny_folder, tmp_path, monkeypatch, layout):
    loras = three_adapters(tiny_folder, tmp_path)
    results = []
    for isa in ISAS:
        monkeypatch.setenv("TREADLE_ISA", isa)
        results.append(answers(tiny(enable_lora=True, **layout), loras))
    assert results == [results[0]] * len(ISAS)


def test_the_prefix_cache_goes_by_an_adapters_content(tiny, tiny_folder, tmp_path):
    def num_cached(llm, folder):
        lora = lora_request(tmp_path / folder) if folder else None
        (result,) = llm.generate(ids_prompt(random_ids(40)), greedy(1), use_tqdm=False, lora_request=lora)
        return result.num_cached_tokens

    write_adapter(tmp_path / "first", tiny_folder, LAYERS)
    write_adapter(tmp_path / "copy", tiny_folder, LAYERS)
    write_adapter(tmp_path / "rescaled", tiny_folder, LAYERS, lora_alpha=1)
    with tiny(enable_lora=True, prefix_cache_dir=tmp_path / "disk") as llm:
        assert [num_cached(llm, each) for each in ("first", "copy", "rescaled", None)] == [0, 32, 0, 0]
    write_adapter(tmp_path / "first", tiny_folder, LAYERS, seed=1)
    with tiny(enable_lora=True, prefix_cache_dir=tmp_path / "disk") as llm:
        assert [num_cached(llm, each) for each in ("first", "copy")] == [0, 32]


def test_the_least_recently_used_adapter_gives_up_its_slot(tiny, tiny_folder, tmp_path):
    first, second, third = three_adapters(tiny_folder, tmp_path)
    llm = tiny(enable_lora=True, max_loras=2)
    num_loads = []
    for lora in (first, second, first, third, first, second):
        answers(llm, [lora], greedy(1))
        num_loads.append(llm.llm_engine.stats.num_adapter_loads)
    assert num_loads == [1, 2, 2, 3, 3, 4]
