import json
import re
import signal
import subprocess

import pytest

from tests.support import SMOL, TREADLE, copy_model, edit_json, generate_one, greedy, run_cli, samples


def test_text_goes_to_standard_output_and_the_rest_to_standard_error(smol):
    result = run_cli("generate", SMOL, "Once upon a time", "--dtype", "float32", "--temperature", 0, "--max-tokens", 8)
    assert result.stdout == generate_one(smol, "Once upon a time", greedy(8)).outputs[0].text + "\n"
    assert re.search(r"\w+, \d+ threads, f32 weights .* cache for", result.stderr)


def test_vllms_harmless_flags_change_nothing(tiny_folder):
    command = "generate", tiny_folder, "hi", "--temperature", 0, "--max-tokens", 8
    flags = (
        "--trust-remote-code",
        "--no-enforce-eager",
        "--swap-space",
        4,
        "--load-format",
        "auto",
        "--cpu-offload-gb",
        0,
    )
    result = run_cli(*command, *flags)
    assert (result.returncode, result.stdout) == (0, run_cli(*command).stdout)


def test_the_model_may_be_a_flag_and_flags_may_have_underscores(tiny_folder):
    expected = run_cli("generate", tiny_folder, "hi", "--temperature", 0, "--max-tokens", 8).stdout
    result = run_cli(
        "generate", "--model", tiny_folder, "hi", "--temperature=0", "--max_tokens", 8, "--max-model-len", -1
    )
    assert (result.returncode, result.stdout) == (0, expected)
    assert_one_line(run_cli("chat"), "the model is missing")
    assert_one_line(run_cli("chat", tiny_folder, "--model", tiny_folder), "the model is given twice")


def assert_one_line(result, message):
    *notices, last = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert last.startswith("error: ")
    assert message in last
    assert all("threads" in line for line in notices)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["x" * 2000], "2001 tokens, but the context holds 1024"),
        (["hi", "--hf-overrides", '{"model_type": "t5"}'], "'t5' is not supported"),
        (["hi", "--hf-overrides", '{"hidden_size": 9000000, "intermediate_size": 900000}'], "of memory"),
        (["hi", "--hf-overrides", "{"], "not valid JSON"),
        (["hi", "--temperature", "-1"], "temperature must be"),
        (["hi", "--max-tokens", "many"], "--max-tokens"),
        (["hi", "-q", "q3"], "quantization='q3'"),
        (["hi", "--model", "other"], "the model is given twice"),
        (["hi", "--colour"], "--colour"),
        (["hi", "--skip-tokenizer-init"], "'skip_tokenizer_init' is not supported"),
        ([], "give either a PROMPT"),
    ],
)
def test_a_mistake_gives_one_line(tiny_folder, arguments, message):
    assert_one_line(run_cli("generate", tiny_folder, *arguments), message)


def test_a_model_that_cannot_be_used_gives_one_line(tiny_folder, tmp_path):
    assert_one_line(run_cli("generate", "HuggingFaceTB/no-such-model", "hi"), "give a token")
    assert_one_line(run_cli("generate", tmp_path / "absent", "hi"), "neither a folder, a GGUF file nor")
    folder = copy_model(tiny_folder, tmp_path)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert_one_line(run_cli("chat", folder, input=""), "no chat template")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    assert_one_line(run_cli("generate", folder, "hi"), "truncated")


def start(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([TREADLE, *arguments], text=True, **pipes)


def test_ctrl_c_ends_a_step_that_would_take_minutes(smol, monkeypatch):
    monkeypatch.setenv("TREADLE_ISA", "portable")
    process = start("generate", SMOL, "word " * 8000, "--max-num-batched-tokens", "8192", "--no-stdin")
    # The step begins right after the start-up line.
    assert "cache for" in process.stderr.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 130


def test_ctrl_c_ends_an_answer_but_not_the_chat_whose_cache_is_reused(smol):
    process = start("chat", SMOL, "--temperature", "0", "--ignore-eos", "--stop", "Paris")
    print("Write a long story about a weaver.", file=process.stdin, flush=True)
    assert len(process.stdout.read(100)) == 100
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate("\nWhat is the capital of France?\n", timeout=60)
    first, second = re.findall(r"\[(\d+) tokens in \((\d+) cached\), (\d+) out.* (\w+)\]", errors)
    assert (process.returncode, first[3], second[3]) == (0, "abort", "stop")
    assert int(second[1]) > int(first[0]) + int(first[2]) - 18


def test_bench_prints_rates_and_skips_what_does_not_fit(tiny_folder):
    result = run_cli("bench", tiny_folder, "--repeat", 1)
    assert re.findall(r"^(\w+) .* tokens/s .* GB/s", result.stdout, re.MULTILINE) == [
        "decode",
        "prefill",
        "batch",
        "serve",
    ]
    assert "long: skipped" in result.stderr


def test_bench_accounts_for_all_the_time_and_measures_the_peaks(tiny_folder):
    figures = json.loads(
        run_cli("bench", tiny_folder, "--only", "prefill", "--repeat", 1, "--profile", "--json").stdout
    )
    kinds = {"matmul", "attention", "recurrence", "small ops", "barriers", "sampling", "python"}
    assert figures["profile"].keys() == kinds
    assert min(figures["profile"].values()) >= 0
    assert all(0 < peak < 1e6 for _, peak in figures["reached_and_peak"].values())


@pytest.fixture(scope="module")
def reference_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("float32-logits")


@pytest.mark.parametrize(
    ("flags", "measured"),
    [([], 6.56e-5), (["-q", "q8"], 0.0023), (["-q", "q4"], 0.0371), (["-q", "q4", "--calibration", "none"], 0.109)],
)
def test_bench_measures_the_divergence_of_a_format(smol, flags, measured, tmp_path, reference_dir):
    """The figures are SmolLM2-135M's, which loses more than the 360M model of docs/formats.md.

    Every CPU gives the same bits, so there is no noise to allow for. The margin is for a harmless change of rounding.
    """
    two_windows = tmp_path / "text.txt"
    two_windows.write_text(samples("wikitext-2-test-head.txt").read_text()[:5000])
    flags = ["--text", two_windows, "--reference-dir", reference_dir, *flags]
    result = run_cli("bench", SMOL, "--only", "kl", "--json", *flags)
    assert json.loads(result.stdout)["kl"] == pytest.approx(measured, rel=0.05)
