"""What programs written for vLLM use beside its main classes: import paths, flags and a few arguments."""

import argparse
import dataclasses
import importlib
import subprocess
import sys
import weakref

import pytest
from treadle.distributed import cleanup_dist_env_and_memory
from treadle.utils import random_uuid
from treadle.utils.argparse_utils import FlexibleArgumentParser

import treadle
from tests.support import copy_model, edit_json, generate_one, greedy, run_to_end
from treadle import LLM, ConfigError, EngineArgs, InvalidRequestError, SamplingParams

pytestmark = pytest.mark.backend("native")

HOMES = {
    "engine.arg_utils": ["AsyncEngineArgs", "EngineArgs"],
    "engine.async_llm_engine": ["AsyncLLMEngine"],
    "engine.llm_engine": ["LLMEngine"],
    "entrypoints.llm": ["LLM"],
    "inputs": ["PromptType", "TextPrompt", "TokensPrompt"],
    "logprobs": ["Logprob"],
    "outputs": ["CompletionOutput", "RequestOutput"],
    "sampling_params": ["BeamSearchParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"],
    "v1.engine.async_llm": ["AsyncLLM"],
    "v1.engine.llm_engine": ["LLMEngine"],
}


@pytest.mark.parametrize("path", HOMES)
def test_a_class_is_where_vllm_has_it(path):
    module = importlib.import_module(f"treadle.{path}")
    assert all(getattr(module, name) is getattr(treadle, name) for name in HOMES[path])


@pytest.mark.parametrize("path", ["treadle.lora.resolver", "treadle.v1.metrics", "treadle.utils.torch_utils"])
def test_other_paths_are_missing_by_name(path):
    with pytest.raises(ModuleNotFoundError, match=path):
        importlib.import_module(path)


def test_a_path_may_be_the_first_import_and_the_others_are_not_loaded():
    script = (
        "from treadle.v1.engine.async_llm import AsyncLLM; import sys;"
        "assert not {'treadle.utils', 'treadle.vllm_compat.helpers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("parser_type", [argparse.ArgumentParser, FlexibleArgumentParser])
def test_a_parser_without_flags_gives_the_defaults(parser_type):
    parser = EngineArgs.add_cli_args(parser_type())
    parser.set_defaults(model="a/model", max_num_seqs=7)
    parsed = parser.parse_args([])
    assert EngineArgs.from_cli_args(parsed) == EngineArgs(**vars(parsed)) == EngineArgs("a/model", max_num_seqs=7)
    assert (parsed.tensor_parallel_size, parsed.enable_prefix_caching) == (1, True)
    assert "--max-model-len" in parser.format_help()


def test_flags_of_every_type_reach_the_arguments():
    parser = FlexibleArgumentParser()
    EngineArgs.add_cli_args(parser)
    parser.add_argument("--num-prompts", type=int)
    parser.add_argument("words", nargs="*")
    flags = [
        *("--model=my_org/my_model", "--max_model_len", "2k", "-tp", "2", "-q", "q8", "--no-enable-prefix-caching"),
        *("--gpu_memory_utilization=0.5", "--speculative-config", '{"method": "ngram"}', "--enforce-eager"),
        *("--num_prompts", "3", "--", "--not_a_flag"),
    ]
    parsed = parser.parse_args(flags)
    assert (parsed.num_prompts, parsed.words) == (3, ["--not_a_flag"])
    assert EngineArgs.from_cli_args(parsed) == EngineArgs(
        "my_org/my_model",
        max_model_len=2000,
        tensor_parallel_size=2,
        quantization="q8",
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
        speculative_config={"method": "ngram"},
    )
    with pytest.raises(ConfigError, match="skip_tokenizer_init"):
        EngineArgs.from_cli_args(parser.parse_args(["--skip-tokenizer-init"]))


def test_parsed_flags_and_a_dictionary_of_arguments_make_an_llm(tiny_folder, tiny):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", str(tiny_folder), "--max-model-len", "64"])
    expected = generate_one(tiny(), "one", greedy()).outputs
    for keywords in (vars(parsed), dataclasses.asdict(EngineArgs.from_cli_args(parsed))):
        llm = LLM(**keywords)
        assert (llm.llm_engine.max_model_len, generate_one(llm, "one", greedy()).outputs) == (64, expected)


@pytest.mark.parametrize("automatic", [-1, "-1", "auto"])
def test_an_automatic_context_is_the_longest_that_fits(tiny, automatic):
    assert tiny(max_model_len=automatic).llm_engine.max_model_len == 1024
    assert tiny(max_model_len=automatic, num_kv_blocks=4).llm_engine.max_model_len == 64


def test_vllms_generation_config_leaves_out_the_models_defaults_but_not_its_end_tokens(tiny_folder, tmp_path):
    folder = copy_model(tiny_folder, tmp_path)
    second_token = generate_one(LLM(folder), "one", greedy()).outputs[0].token_ids[1]
    edit_json(folder / "generation_config.json", top_k=1, max_new_tokens=7, eos_token_id=second_token)
    own, neutral = LLM(folder), LLM(folder, generation_config="vllm")
    assert own.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=7)
    assert neutral.get_default_sampling_params() == SamplingParams()
    assert generate_one(neutral, "one", greedy()).outputs[0].finish_reason == "stop"
    assert own.llm_engine.fingerprint() != neutral.llm_engine.fingerprint()
    with pytest.raises(ConfigError, match="generation_config"):
        EngineArgs(folder, generation_config=str(folder))


def test_tokenization_kwargs_keep_the_end_of_a_prompt_or_a_chat(tiny):
    llm, params, text = tiny(), greedy(4), "warp and weft " * 4000
    options = {"tokenization_kwargs": {"truncate_prompt_tokens": 9, "truncation_side": "left"}, "use_tqdm": False}
    decode = llm.get_tokenizer().decode
    (completion,) = llm.generate(text, params, **options)
    assert decode(completion.prompt_token_ids) == "and weft "
    chat = [{"role": "user", "content": text}]
    for (answer,) in llm.chat(chat, **options), llm.chat(chat, greedy(4, truncate_prompt_tokens=9)):
        assert decode(answer.prompt_token_ids) == "sistant: "
    assert params == greedy(4)


@pytest.mark.parametrize(
    ("name", "value"), [("truncation_side", "right"), ("padding", 1), ("truncate_prompt_tokens", "")]
)
def test_other_tokenization_kwargs_are_refused_by_name(tiny, name, value):
    with pytest.raises(InvalidRequestError, match=name):
        tiny().generate("one", tokenization_kwargs={name: value})


def test_the_cache_is_not_reset_under_running_requests_and_says_so(tiny, caplog):
    llm = tiny()
    engine = llm.llm_engine
    engine.add_request("a", "one", greedy())
    engine.step()
    assert not engine.reset_prefix_cache(reset_running_requests=True)
    assert "was not reset" in caplog.text
    assert run_to_end(engine)["a"].outputs == generate_one(llm, "one", greedy()).outputs
    assert llm.reset_prefix_cache(reset_running_requests=True)


def test_trusting_special_tokens_shows_in_the_fingerprint(tiny):
    assert tiny().llm_engine.fingerprint() != tiny(trust_special_tokens=True).llm_engine.fingerprint()


def test_mistrals_own_format_gives_way_with_a_warning(caplog):
    options = dict.fromkeys(["config_format", "load_format", "tokenizer_mode"], "mistral")
    assert EngineArgs("model", **options) == EngineArgs("model")
    assert all(f"{name}='mistral' is ignored" in caplog.text for name in options)


@pytest.mark.parametrize("method", ["awq", "gptq_marlin", "compressed-tensors", "fp8"])
def test_naming_how_a_checkpoint_is_quantised_changes_nothing(method, caplog):
    assert EngineArgs("model", quantization=method) == EngineArgs("model")
    assert f"quantization={method!r} is ignored" in caplog.text


def test_cleaning_up_frees_a_dropped_engine(tiny):
    llm = tiny()
    generate_one(llm, "one", greedy())
    executor = weakref.ref(llm.llm_engine.infer_engine)
    # A program's own objects may hold it in a cycle.
    llm.itself = llm
    del llm
    cleanup_dist_env_and_memory()
    assert executor() is None


def test_random_ids_are_distinct_words():
    ids = {random_uuid() for _ in range(100)}
    assert len(ids) == 100
    assert all(each.isalnum() for each in ids)
