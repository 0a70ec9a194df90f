"""The files of a safetensors checkpoint that only images need."""

# ruff: noqa: F811

import json
import logging

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoint.fake_hub import NAME
from tests.checkpoint.quantised_files import awq, compressed, fp8, gptq, quantise
from tests.checkpoint.test_hub import cache, contents, hub, make_released_bundle  # noqa: F401
from tests.images.test_mmproj import SMALL, answer_of, ask
from tests.images.tiny import save_tiny_vlm
from tests.support import edit_json, generate_one, greedy
from treadle import LLM, EngineArgs, InvalidRequestError
from treadle.executor.vision_download import download_vision

SETTINGS = "preprocessor_config.json"
TOWER = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_tiny_vlm(folder)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={})
    return folder


def test_a_shard_of_the_encoder_alone_waits_for_an_image(hub, cache, original):
    files, tensors = contents(original), load_file(original / "model.safetensors")
    del files["model.safetensors"]
    text = "model-00001-of-00002.safetensors"
    shards = {name: TOWER if "vision_model" in name or "connector" in name else text for name in tensors}
    for shard in (text, TOWER):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, cache.with_name(shard))
        files[shard] = cache.with_name(shard).read_bytes()
    hub.publish(files | {"model.safetensors.index.json": json.dumps({"weight_map": shards}).encode()})
    generate_one(LLM(NAME, download_dir=cache, **SMALL), "text", greedy(1))
    assert SETTINGS in hub.sent
    assert TOWER not in hub.sent
    assert answer_of(NAME, download_dir=cache) == answer_of(original)
    assert [path.name for path in download_vision(EngineArgs(NAME, download_dir=cache))] == [TOWER]


@pytest.mark.parametrize("has_listing", [True, False])
def test_an_earlier_releases_copy_gets_its_settings_at_the_first_image(hub, cache, original, caplog, has_listing):
    hub.publish(contents(original))
    make_released_bundle(cache, has_listing)
    if not has_listing:
        # As if other tools had asked for them. Otherwise any model's start asks the Hub for its listing.
        storage = cache / "models--org--model"
        (absent := storage / ".no_exist" / (storage / "refs/main").read_text()).mkdir(parents=True)
        for name in ("special_tokens_map.json", "chat_template.jinja"):
            (absent / name).touch()
    hub.requests.clear()
    with caplog.at_level(logging.WARNING, "treadle"):
        llm = LLM(NAME, download_dir=cache, **SMALL)
        generate_one(llm, "text", greedy(1))
    assert not hub.requests
    assert not caplog.text
    hub.next_statuses = [403]
    with pytest.raises(InvalidRequestError, match=f"lacks its {SETTINGS}; the Hub refused"):
        ask(llm)
    assert ask(llm)[0] == answer_of(original)[0]
    hub.requests.clear()
    assert answer_of(NAME, download_dir=cache) == answer_of(original)
    assert not hub.requests


def test_settings_are_found_as_transformers_finds_them(original, tmp_path):
    for name, content in contents(original).items():
        (tmp_path / name).write_bytes(content)
    settings = json.loads((tmp_path / SETTINGS).read_text())
    edit_json(tmp_path / SETTINGS, do_image_splitting=False)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert answer_of(tmp_path) == answer_of(original)
    (tmp_path / "processor_config.json").write_text("{}")
    assert answer_of(tmp_path) != answer_of(original)
    (tmp_path / SETTINGS).unlink()
    with pytest.raises(InvalidRequestError, match=f"has no {SETTINGS}"):
        answer_of(tmp_path)


@pytest.mark.parametrize("is_tower_quantised", [False, True])
@pytest.mark.parametrize(
    ("model_type", "make_writer"),
    [
        ("idefics3", awq),
        ("gemma3", lambda: gptq(desc_act=True)),
        ("gemma4", lambda: compressed(num_bits=4, type="int", strategy="group", group_size=32)),
        ("qwen3_5", fp8),
    ],
)
def test_a_quantised_checkpoint_loads_its_tower(tmp_path, model_type, make_writer, is_tower_quantised):
    save_tiny_vlm(tmp_path / "original", model_type)
    writer = make_writer()
    matrices = r"vis.*\.(layers|blocks)\..*(proj|proj\.linear|fc\d|qkv)\.weight$"
    rules = {matrices: writer if is_tower_quantised else None, "vis": None}
    quantised, floats = quantise(tmp_path / "original", tmp_path, writer, rules)
    expected_ids, expected = answer_of(floats, model_type, dtype="float32")
    ids, logprobs = answer_of(quantised, model_type, dtype="float32")
    assert ids == expected_ids
    np.testing.assert_allclose(logprobs, expected, atol=2e-4, rtol=0)

    def vectors(folder):
        sight = LLM(folder, **SMALL).llm_engine.front_end.images.sight
        side = 70 if model_type == "gemma3" else 48
        return sight._load().encode(np.float32(np.random.default_rng(0).uniform(-1, 1, (side, side, 3))), lambda: None)

    assert np.linalg.norm(vectors(quantised) - vectors(floats)) < 0.05 * np.linalg.norm(vectors(floats))
