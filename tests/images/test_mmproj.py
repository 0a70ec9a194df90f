"""GGUF models with their mmproj files, as llama.cpp's converter writes them."""

# ruff: noqa: F811

import functools
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import load_file, save_file

from tests.checkpoint.converter import run_converter
from tests.checkpoint.fake_hub import NAME
from tests.checkpoint.gguf_files import rewritten
from tests.checkpoint.test_hub import cache, hub  # noqa: F401
from tests.cli.test_list import LIBRARY, add_model
from tests.images import sending
from tests.images.test_chat import image_part, render, screenshots
from tests.images.tiny import FAMILIES, SMOLVLM, picture, save_tiny_vlm
from tests.support import edit_json, generate_one, greedy, run_cli
from treadle import LLM, CheckpointError, ConfigError, EngineArgs, InvalidRequestError
from treadle.api.description import describe_model
from treadle.checkpoint import IMPLIED_KEY
from treadle.checkpoint.gguf.header import read_header
from treadle.checkpoint.gguf.model import GgufModel
from treadle.checkpoint.hub import Repository
from treadle.cli.bulk import run_bulk
from treadle.executor.vision_download import download_vision
from treadle.models import text_config

pytestmark = pytest.mark.slow

# What a file has no keys for, and the tiny checkpoints have otherwise than the real ones.
UNWRITTEN = {
    **{name: {"max_soft_tokens": 30} for name in ("gemma4", "gemma4_unified")},
    **{name: {"size": FAMILIES[name].settings["size"]} for name in ("qwen3_5", "qwen3_5_moe")},
}
AS_PUBLISHED = {"idefics3": {"architectures": ["VLlama3ForCausalLM"]}, "gemma4": {"pad_token_id": 0}}
SMALL = {"num_threads": 1, "max_model_len": 400, "num_kv_blocks": 32}


@pytest.fixture(scope="module")
def convert():
    return lambda folder, path, *options: run_converter(folder, *options).rename(path)


@pytest.fixture(scope="module")
def converted(convert, tmp_path_factory):
    """Gives the folder of a tiny checkpoint, its GGUF file and its mmproj file, which is in another folder."""

    @functools.cache
    def converted(model_type):
        root = tmp_path_factory.mktemp(model_type)
        folder = root / "original"
        save_tiny_vlm(folder, model_type, text=AS_PUBLISHED.get(model_type))
        if model_type == "gemma3":
            _as_gemma_3_is_published(folder / "model.safetensors")
        # Qwen's class of tokenizer would add one of its own, beyond the vocabulary.
        edit_json(folder / "tokenizer_config.json", unk_token="<|pad|>")
        (root / "apart").mkdir()
        options = ["--no-mtp"] if "qwen" in model_type else []
        model = convert(folder, root / "tiny-F32.gguf", "--outtype", "f32", *options)
        return folder, model, convert(folder, root / "apart/mmproj-F32.gguf", "--outtype", "f32", "--mmproj")

    return converted


def _as_gemma_3_is_published(path):
    """The converter knows only the earlier names. It stores the projection in F16, whatever it is asked for."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in load_file(path).items()
    }
    projection = "multi_modal_projector.mm_input_projection_weight"
    save_file(tensors | {projection: np.float32(np.float16(tensors[projection]))}, path, {"format": "pt"})


def ask(llm, model_type="idefics3"):
    """The ids of a prompt with two images and of its answer, and the greatest log-probabilities."""
    mark = FAMILIES[model_type].image_text
    images = [picture(80, 60), picture(50, 110, seed=1)]
    prompt = {"prompt": f"Is{mark}like{mark}or is it not like that at all?", "multi_modal_data": {"image": images}}
    output = generate_one(llm, prompt, greedy(4, logprobs=3, ignore_eos=True))
    (answer,) = output.outputs
    ranked = [sorted(each.logprob for each in top.values()) for top in answer.logprobs]
    return [*output.prompt_token_ids, *answer.token_ids], ranked


def answer_of(model, model_type="idefics3", **options):
    return ask(LLM(model, mm_processor_kwargs=UNWRITTEN.get(model_type), **SMALL, **options), model_type)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_converted_model_answers_as_its_original_does(converted, model_type):
    folder, model, mmproj = converted(model_type)
    expected_ids, expected = answer_of(folder, model_type, dtype="float32")
    ids, logprobs = answer_of(model, model_type, dtype="float32", mmproj=mmproj)
    assert ids == expected_ids
    np.testing.assert_allclose(logprobs, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("gemma3", "bf16"), ("gemma4", "q8_0"), ("gemma4_unified", "f16"), ("qwen3_5", "q8_0"), ("qwen3_5", "f16")],
)
def test_other_types_give_nearly_the_same_vectors(converted, convert, tmp_path, model_type, kind):
    folder, model, exact = converted(model_type)
    narrow = convert(folder, tmp_path / "mmproj.gguf", "--outtype", kind, "--mmproj")
    assert kind.upper() in {tensor.type_name for tensor in read_header(narrow).tensors.values()}

    def vectors(mmproj):
        sight = LLM(model, mmproj=mmproj, **SMALL).llm_engine.front_end.images.sight
        side = 70 if model_type == "gemma3" else 48
        return sight._load().encode(np.float32(np.asarray(picture(side, side)) / 128 - 1), lambda: None)

    expected = vectors(exact)
    assert np.linalg.norm(vectors(narrow) - expected) < 0.05 * np.linalg.norm(expected)


def test_smolvlm_reads_a_word_through_the_file_beside_it(convert, tmp_path):
    repository = Repository(SMOLVLM)
    repository.weight_files(())
    repository.image_settings()
    folder = shutil.copytree(repository.folder_with("config.json"), tmp_path / "original", copy_function=os.symlink)
    model = convert(folder, tmp_path / "SmolVLM-256M-Instruct-F16.gguf", "--outtype", "f16")
    convert(folder, tmp_path / "mmproj-SmolVLM-256M-Instruct-Q8_0.gguf", "--outtype", "q8_0", "--mmproj")
    image = Image.new("RGB", (800, 600), "white")
    ImageDraw.Draw(image).text((400, 300), "RIVER", "black", ImageFont.load_default(140), anchor="mm")
    text = "<|im_start|>User:<image>What word is written?<end_of_utterance>\nAssistant:"
    llm = LLM(model, max_model_len=256, num_kv_blocks=16, mm_processor_kwargs={"do_image_splitting": False})
    output = generate_one(llm, {"prompt": text, "multi_modal_data": {"image": image}}, greedy(8))
    assert output.outputs[0].text.strip(" .") == "RIVER"


def test_the_first_converters_files_give_the_same_answer(converted):
    _, model, mmproj = converted("idefics3")
    pairs = [(name, name.replace("ffn_up", "ffn_down")) for name in read_header(mmproj).tensors if "ffn_up" in name]
    legacy = {"clip.has_text_encoder": False, "clip.has_llava_projector": False, "clip.vision.feed_forward_length": 7}
    early = rewritten(mmproj, legacy, names=dict(pairs) | {down: up for up, down in pairs})
    assert answer_of(model, mmproj=early) == answer_of(model, mmproj=mmproj)


ONES = np.ones(64, np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "names", "message"),
    [
        ({"clip.projector_type": "pixtral"}, {}, {}, "the projector 'pixtral', which is not supported; these are"),
        ({"clip.projector_type": "gemma3"}, {}, {}, "for another model: its projector 'gemma3' does not go with"),
        ({"clip.vision.projection_dim": 576}, {}, {}, "for another model: one of the width 576"),
        ({"clip.has_vision_encoder": None}, {}, {}, "has no vision encoder"),
        ({"clip.vision.patch_size": "8"}, {}, {}, r"rewritten\.gguf has no usable clip\.vision\.patch_size"),
        ({"clip.vision.feature_layer": [1]}, {}, {}, r"'clip\.vision\.feature_layer' = \[1\], which can change"),
        ({"clip.use_gelu": None}, {}, {}, "'quick_gelu' is not supported"),
        ({"clip.vision.block_count": 1}, {}, {}, r"the tensor 'v\.blk\.1\..*can change the arithmetic"),
        ({}, {"v.pre_ln.weight": ONES}, {}, r"the tensor 'v\.pre_ln\.weight'"),
        ({}, {"v.post_ln.bias": ONES[:32]}, {}, r"v\.post_ln\.bias has shape \(32,\)"),
        ({}, {}, {"mm.model.fc.weight": "a.other"}, r"has no tensor mm\.model\.fc\.weight"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(converted, keys, tensors, names, message):
    _, model, mmproj = converted("idefics3")
    with pytest.raises((CheckpointError, InvalidRequestError), match=message):
        answer_of(model, mmproj=rewritten(mmproj, keys, tensors, names))


def test_sound_and_a_waived_key_are_passed_over(converted):
    _, model, mmproj = converted("idefics3")
    keys = {"clip.has_audio_encoder": True, "clip.audio.block_count": 3, "clip.vision.feature_layer": [1]}
    mixed = rewritten(mmproj, keys, {"a.blk.0.ln1.weight": ONES, "mm.a.fc.weight": ONES})
    waiver = {"clip.vision.feature_layer": None}
    assert answer_of(model, mmproj=mixed, hf_overrides=waiver) == answer_of(model, mmproj=mmproj)


def test_a_wrong_name_is_refused_at_the_start(converted):
    folder, model, mmproj = converted("idefics3")
    for name, message in {
        "absent.gguf": "is not a file, here or beside the model",
        folder / "config.json": "is not a GGUF file",
        model: "not an mmproj file",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            LLM(model, mmproj=name)
    with pytest.raises(ConfigError, match="mmproj goes with a GGUF model"):
        LLM(folder, mmproj=mmproj)
    with pytest.raises(ConfigError, match="mmproj must be"):
        LLM(model, mmproj=3)


def test_a_file_beside_the_model_is_taken_only_if_it_is_clearly_its_own(converted, tmp_path):
    _, original, mmproj = converted("idefics3")
    expected = answer_of(original, mmproj=mmproj)
    model = shutil.copy(original, tmp_path / "tiny-Q4_0.gguf")
    with pytest.raises(InvalidRequestError, match=r"without an mmproj file, and there is none beside it.*--mmproj"):
        answer_of(model)
    shutil.copy(rewritten(mmproj, {"general.name": "Other"}), tmp_path / "mmproj-F32.gguf")
    assert answer_of(model) == expected
    (tmp_path / "other-Q4_0.gguf").touch()
    llm = LLM(model, **SMALL)
    with pytest.raises(InvalidRequestError, match=r"clearly its own \(mmproj-F32\.gguf\)"):
        ask(llm)
    assert generate_one(llm, "text", greedy(1)).finished
    assert answer_of(model, mmproj="mmproj-F32.gguf") == expected
    # This one has the model's general.name.
    shutil.copy(mmproj, tmp_path / "mmproj-F32.gguf")
    assert answer_of(model) == expected


def test_an_unusable_file_beside_the_model_does_not_refuse_a_tools_screenshot(converted, tmp_path):
    _, original, mmproj = converted("idefics3")
    shutil.copy(rewritten(mmproj, {"clip.projector_type": "pixtral"}), tmp_path / "mmproj.gguf")
    llm = LLM(shutil.copy(original, tmp_path), **SMALL)
    with pytest.raises(InvalidRequestError, match="the projector 'pixtral'"):
        ask(llm)
    assert "which cannot be shown here" in render(llm, screenshots([image_part(picture())])).text


def test_an_encoder_within_ollamas_file_is_refused_by_name(converted, tmp_path):
    _, model, mmproj = converted("idefics3")
    blob = rewritten(shutil.copy(model, tmp_path / "m.gguf"), {}, {"v.post_layernorm.weight": ONES})
    with pytest.raises(InvalidRequestError, match="that Ollama keeps inside"):
        answer_of(blob)
    assert answer_of(blob, mmproj=shutil.copy(mmproj, tmp_path / "sha256-0")) == answer_of(model, mmproj=mmproj)


@pytest.mark.parametrize(("width", "expected"), [(1536, None), (2560, None), (3840, "vision")])
def test_gemma_4s_width_says_whether_it_sees_whole_images(converted, width, expected):
    path = rewritten(converted("gemma4")[1], {"gemma4.embedding_length": width})
    assert text_config(GgufModel(Repository(str(path))).config).get("use_bidirectional_attention") == expected


def test_what_gemma_4s_file_implies_leaves_its_fingerprint_and_its_text_alone(converted):
    def observed(**overrides):
        llm = LLM(converted("gemma4")[1], hf_overrides=overrides, **SMALL)
        return llm.llm_engine.fingerprint(), generate_one(llm, "some text", greedy(3, logprobs=2)).outputs

    assert observed() == observed(**{IMPLIED_KEY: {}})
    assert observed()[0] != observed(use_bidirectional_attention=False)[0]


@pytest.fixture
def published(hub, converted):
    """The commit has two types of the encoder, of which the F16 is sound."""
    _, model, mmproj = converted("idefics3")
    other = rewritten(mmproj, {}, {"v.post_ln.bias": ONES})
    files = {"Q4_0/tiny-Q4_0.gguf": model, "mmproj-F16.gguf": mmproj, "mmproj-Q8_0.gguf": other}
    hub.publish({name: path.read_bytes() for name, path in files.items()})
    return answer_of(model, mmproj=mmproj)


def test_the_hub_gives_the_file_at_the_first_image_from_the_models_commit(hub, cache, published):
    llm = LLM(f"{NAME}:Q4_0", download_dir=cache, **SMALL)
    generate_one(llm, "text", greedy(1))
    assert hub.sent == ["Q4_0/tiny-Q4_0.gguf"]
    hub.publish({"mmproj-F16.gguf": b"of a later model"})
    hub.next_statuses = [403]
    with pytest.raises(InvalidRequestError, match=r"lacks mmproj-F16\.gguf; the Hub refused"):
        ask(llm)
    assert ask(llm)[0] == published[0]
    assert hub.sent[1:] == ["mmproj-F16.gguf"]
    hub.requests.clear()
    assert answer_of(f"{NAME}:Q4_0", download_dir=cache) == published
    assert not hub.requests


def test_a_file_of_the_repository_can_be_named_and_then_serves_offline(hub, cache, published, caplog):
    with pytest.raises(CheckpointError, match=r"which has: mmproj-F16\.gguf, mmproj-Q8_0\.gguf"):
        LLM(f"{NAME}:Q4_0", download_dir=cache, mmproj="mmproj-BF16.gguf")
    named = answer_of(f"{NAME}:Q4_0", download_dir=cache, mmproj="mmproj-q8_0.gguf")
    assert named != published
    hub.stop()
    assert answer_of(f"{NAME}:Q4_0", download_dir=cache) == named
    assert "using mmproj-Q8_0.gguf" in caplog.text


@pytest.mark.parametrize("has_listing", [True, False])
def test_the_file_can_be_fetched_ahead(hub, cache, published, has_listing):
    Repository(f"{NAME}:Q4_0", download_dir=str(cache)).gguf_file()
    if not has_listing:
        shutil.rmtree(cache / "models--org--model/.treadle")
    assert [path.name for path in download_vision(EngineArgs(f"{NAME}:Q4_0", download_dir=cache))] == [
        "mmproj-F16.gguf"
    ]
    hub.stop()
    assert answer_of(f"{NAME}:Q4_0", download_dir=cache) == published


def test_pull_fetches_it_and_show_does_not(hub, cache, published):
    args = EngineArgs(f"{NAME}:Q4_0", download_dir=cache)
    assert "images" in describe_model(args).abilities
    assert not cache.exists()
    assert run_cli("pull", args.model, "--download-dir", cache).returncode == 0
    assert sorted(path.name for path in cache.rglob("mmproj*")) == ["mmproj-F16.gguf"]
    hub.stop()
    assert answer_of(args.model, download_dir=cache) == published


def test_ollamas_blob_for_it_is_found(converted, tmp_path, monkeypatch):
    _, model, mmproj = converted("idefics3")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_model(tmp_path, f"{LIBRARY}/sees/latest", model=model.read_bytes(), projector=mmproj.read_bytes())
    assert answer_of("ollama://sees") == answer_of(model, mmproj=mmproj)


def test_the_fingerprint_covers_a_named_files_bytes_and_the_processors_settings(converted, tmp_path):
    _, model, mmproj = converted("idefics3")

    def fingerprint(**options):
        return LLM(model, **SMALL, **options).llm_engine.fingerprint()

    plain, named = fingerprint(), fingerprint(mmproj=mmproj)
    assert fingerprint(mm_processor_kwargs={}) == plain
    assert fingerprint(mmproj=shutil.copy(mmproj, tmp_path / "copy")) == named
    changed = fingerprint(mmproj=rewritten(mmproj, {}, {"v.post_ln.bias": ONES}))
    assert len({plain, named, changed, fingerprint(mm_processor_kwargs={"do_image_splitting": False})}) == 4


def test_a_named_file_that_is_replaced_after_the_start_is_not_used(converted, tmp_path):
    _, model, mmproj = converted("idefics3")
    llm = LLM(model, mmproj=(own := shutil.copy(mmproj, tmp_path / "own.gguf")), **SMALL)
    own.write_bytes(b"GGUF")
    with pytest.raises(InvalidRequestError, match=r"own\.gguf has changed since"):
        ask(llm)


def test_a_continued_job_refuses_another_encoder_or_other_settings(converted, tmp_path):
    _, model, mmproj = converted("idefics3")
    own, requests = shutil.copy(mmproj, tmp_path / "own.gguf"), tmp_path / "in.jsonl"
    requests.write_text(json.dumps({"prompt": "a", "max_tokens": 1}) + "\n")

    def run(**options):
        return run_bulk(EngineArgs(model, **SMALL, **options), {}, requests, tmp_path / "out.jsonl")

    assert run(mmproj=own) == run(mmproj=own) == 0
    for options in ({}, {"mmproj": own, "mm_processor_kwargs": {"do_image_splitting": False}}):
        with pytest.raises(ConfigError, match="other defaults"):
            run(**options)
    shutil.copy(rewritten(mmproj, {}, {"v.post_ln.bias": ONES}), own)
    with pytest.raises(ConfigError, match="have changed"):
        run(mmproj=own)


def test_a_continued_job_refuses_another_encoder_beside_the_model_if_it_has_used_it(converted, tmp_path):
    _, model, mmproj = converted("idefics3")
    args = EngineArgs(shutil.copy(model, tmp_path / "tiny.gguf"), **SMALL)
    beside = shutil.copy(mmproj, tmp_path / "mmproj-tiny.gguf")
    contents = {"text": "a", "image": [sending.image_part(picture(32, 32))]}
    for name, content in contents.items():
        (tmp_path / name).write_text(json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1}))

    def run(name):
        return run_bulk(args, {}, tmp_path / name, tmp_path / f"{name}.jsonl")

    assert run("text") == run("image") == run("image") == 0
    shutil.copy(rewritten(mmproj, {}, {"v.post_ln.bias": ONES}), beside)
    assert run("text") == 0
    with pytest.raises(ConfigError, match="vision encoder or its settings for images have changed"):
        run("image")
