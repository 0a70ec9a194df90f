"""`treadle show` says what a load then does."""

# ruff: noqa: F811

import shutil

import numpy as np
import pytest
import transformers

from tests.checkpoint.fake_hub import NAME
from tests.checkpoint.gguf_files import rewritten, write_llama
from tests.checkpoint.test_hub import cache, contents, hub  # noqa: F401
from tests.images.tiny import save_tiny_vlm
from tests.pooling.tiny_families import save_tiny
from tests.support import TINY_TEMPLATE, edit_json, save_tiny_model
from treadle import LLM, ConfigError
from treadle.executor import machine

MATRICES = ["token_embd", "output", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]


def load(model, need, context, **options):
    options |= {"quantization": need["quantization"], "calibration": "none", "weight_cache_bytes": 0}
    return LLM(model, max_model_len=context, **options).llm_engine.infer_engine


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_moe_text"])
def test_the_figures_are_those_of_a_load(treadle, tmp_path, family, monkeypatch):
    original = save_tiny_model(tmp_path, family, "bfloat16")
    shown = treadle("show", tmp_path, "--json", "--max-model-len", 256)
    assert shown["parameters"] == original.num_parameters()
    assert (shown["family"], shown["stored_types"], shown["is_on_disk"]) == (family, ["BF16"], True)
    assert [need["quantization"] for need in shown["memory"]] == [None, "q8", "q6", "q5", "q4"]
    for need in shown["memory"]:
        # With not a byte to spare, a load has the cache of one context.
        monkeypatch.setattr(machine, "usable_memory", lambda: need["total_bytes"])  # noqa: B023
        engine = load(tmp_path, need, 256)
        assert (engine.weight_bytes, engine.plan.cache_bytes) == (need["weight_bytes"], need["cache_bytes"])
        assert f" {need['weight_format']} weights" in engine.describe()
        assert f" {need['cache_format']} cache" in engine.describe()
        monkeypatch.setattr(machine, "usable_memory", lambda: need["total_bytes"] - 1)  # noqa: B023
        with pytest.raises(ConfigError, match="the model needs"):
            load(tmp_path, need, 256)
    monkeypatch.setattr(machine, "usable_memory", lambda: shown["memory"][1]["total_bytes"])
    tight = treadle("show", tmp_path, "--json", "--max-model-len", 256)
    assert [need["fits"] for need in tight["memory"]] == [False, True, True, True, True]
    # Beyond any window, and in whole blocks.
    short, long = (
        treadle("show", tmp_path, "--json", "--max-model-len", n, "--max-num-batched-tokens", 16) for n in (512, 1008)
    )
    growth = long["memory"][0]["cache_bytes"] - short["memory"][0]["cache_bytes"]
    assert growth * 1000 == 496 * long["memory"][0]["cache_bytes_per_1000_tokens"]


def test_a_model_on_the_hub_is_shown_without_its_weights(treadle, hub, cache, tiny_folder):
    hub.publish(contents(tiny_folder))
    remote, local = treadle("show", NAME, "--json", "--download-dir", cache), treadle("show", tiny_folder, "--json")
    assert remote == local | {"name": NAME, "is_on_disk": False, "is_estimate": True}
    assert hub.sent_bytes["model.safetensors"] < remote["file_bytes"] / 10
    assert not cache.exists()
    text = treadle("show", NAME, "--download-dir", cache).out
    assert "safetensors, BF16, 219 kB, not on disk yet" in text
    assert "Total at 1,024 tokens" in text


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_gguf_model_on_the_hub_is_shown_by_its_header(treadle, hub, cache, tiny_folder, tmp_path, has_ranges):
    # The header is longer than what is fetched first.
    path, long = tmp_path / "m.gguf", {"general.description": "long " * 60_000}
    write_llama(path, tiny_folder, {"attn_v": "Q6_K"}, long)
    if has_ranges:
        # The configuration then needs a tensor at the file's end.
        write_llama(path, tiny_folder, dict.fromkeys(MATRICES, "F32"), long)
        path = rewritten(path, {}, {"rope_freqs.weight": np.full(16, 2, np.float32)})
    hub.publish({"m-Q8_0.gguf": path.read_bytes()})
    hub.has_ranges = has_ranges
    remote, local = treadle("show", f"{NAME}:Q8_0", "--json", "--download-dir", cache), treadle("show", path, "--json")
    assert remote == local | {"name": f"{NAME}:Q8_0", "is_on_disk": False}
    assert (local["container"], local["stored_types"]) == ("GGUF", ["F32"] if has_ranges else ["Q8_0", "Q6_K"])
    assert load(path, local["memory"][0], 512).weight_bytes == local["memory"][0]["weight_bytes"]
    assert not has_ranges or hub.sent_bytes["m-Q8_0.gguf"] < path.stat().st_size / 2
    assert not cache.exists()


@pytest.mark.parametrize(
    ("template", "abilities"),
    [
        (None, []),
        (TINY_TEMPLATE, ["chat"]),
        ("{{ tools | tojson }}<tool_call>" + TINY_TEMPLATE, ["chat", "tools"]),
        # The server refuses tools for both of these.
        ("<tool_call>" + TINY_TEMPLATE, ["chat"]),
        ("{{ tools | tojson }}" + TINY_TEMPLATE, ["chat"]),
        (TINY_TEMPLATE + "{% if not enable_thinking %}<think></think>{% endif %}", ["chat", "reasoning"]),
    ],
)
def test_the_template_decides_chat_tools_and_reasoning(treadle, tiny_folder, tmp_path, template, abilities):
    edit_json(shutil.copytree(tiny_folder, tmp_path / "model") / "tokenizer_config.json", chat_template=template)
    assert treadle("show", tmp_path / "model", "--json")["abilities"] == ["generate", *abilities]


def test_a_model_that_sees_says_so_and_why_it_cannot(treadle, tmp_path):
    save_tiny_vlm(tmp_path)
    shown = treadle("show", tmp_path, "--json")
    assert "images" in shown["abilities"]
    original = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert shown["parameters"] + shown["vision_parameters"] == original.num_parameters()
    for path in tmp_path.glob("*processor_config.json"):
        path.unlink()
    assert "it takes no images: the model has no preprocessor_config.json" in treadle("show", tmp_path).out


@pytest.mark.parametrize(("num_labels", "text"), [(0, "embed ("), (1, "rerank\n"), (2, "classify (LABEL_0, LABEL_1)")])
def test_an_encoder_says_what_it_is_for(treadle, tmp_path, num_labels, text):
    head = ("AutoModelForSequenceClassification",) if num_labels else ()
    save_tiny(tmp_path, "bert", *head, **({"num_labels": num_labels} if num_labels else {}))
    assert f"Abilities   {text}" in treadle("show", tmp_path).out
    shown = treadle("show", tmp_path, "--json")
    need = shown["memory"][0]
    assert (need["cache_format"], need["cache_bytes"]) == (None, 0)
    assert load(tmp_path, need, None).weight_bytes == need["weight_bytes"]
    if not num_labels:
        assert shown["embedding_width"] == len(LLM(tmp_path).embed("a", use_tqdm=False)[0].outputs.embedding)


def test_a_publishers_control_characters_do_not_reach_the_terminal(treadle, tmp_path):
    labels = {0: "\x1b[2Jgut", 1: "[red]übel\r"}
    save_tiny(tmp_path, "bert", "AutoModelForSequenceClassification", id2label=labels)
    assert r"classify (\x1b[2Jgut, [red]übel\r)" in treadle("show", tmp_path).out
    assert treadle("show", tmp_path, "--json")["labels"] == list(labels.values())
