"""Pooling models as llama.cpp's converter and Ollama's write them, against the originals."""

import base64
import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from tests.checkpoint.converter import run_converter
from tests.checkpoint.gguf_files import rewritten
from tests.pooling.tiny_families import save_tiny
from tests.support import SMOL, edit_json
from tests.text.vocabularies import llama_cpp_vocabulary, random_texts
from treadle import LLM, CheckpointError, PoolingParams
from treadle.checkpoint.gguf.header import read_header
from treadle.checkpoint.gguf.strings import Strings
from treadle.errors import ContextOverflowError
from treadle.text.gguf_tokenizer import tokenizer_from_gguf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
CLASSIFIER = "AutoModelForSequenceClassification"
RAW = PoolingParams(use_activation=False)
QUERY = "Où est la Tour Eiffel?"
TEXTS = [
    "",
    "The CAFÉ  is   naïve.",
    "今日は天気です。 Привет, МИР! हिन्दी ｶ",
    "A tower of iron stands in Paris. " * 9,
]


@pytest.fixture(scope="module")
def converter():
    return lambda folder, *options: run_converter(folder, "--outtype", "f32", *options)


def download(name, *patterns):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", *patterns], ignore_patterns="onnx/*"))


def load(path, **options):
    return LLM(path, dtype="float32", **options)


def save_with_vocabulary(folder, source, model_type, auto_class="AutoModel", **settings):
    """A tiny model with a real tokenizer, as the converter knows no other. Returns both."""
    real_folder = download(source, "*.model")
    config = json.loads((real_folder / "config.json").read_text())
    sizes = {name: config[name] for name in ("vocab_size", "pad_token_id")}
    model = save_tiny(folder, model_type, auto_class, **sizes | settings)
    for path in folder.glob("*token*.json"):
        path.unlink()
    for pattern in ("*token*.json", "*.txt", "*.model"):
        for path in real_folder.glob(pattern):
            shutil.copy(path, folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def declare_modules(folder, mode, *dense_weights):
    """Writes the files of sentence-transformers that the converter reads."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    for number, weight in enumerate(dense_weights, 2):
        module = folder / f"{number}_Dense"
        module.mkdir()
        (module / "config.json").write_text(json.dumps({"out_features": len(weight), "in_features": weight.shape[1]}))
        save_file({"linear.weight": weight}, module / "model.safetensors")
        modules.append((module.name, "Dense"))
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))


def assert_agrees(outputs, inputs, compute):
    """`inputs` are the original tokenizer's, and `compute` makes a result of one."""
    assert [each.prompt_token_ids for each in outputs] == [each["input_ids"] for each in inputs]
    with torch.no_grad():
        expected = [compute({name: torch.tensor([ids]) for name, ids in each.items()})[0] for each in inputs]
    results = [each.outputs.data if hasattr(each.outputs, "data") else [each.outputs.score] for each in outputs]
    np.testing.assert_allclose(results, np.stack(expected), atol=1e-4, rtol=0)


def assert_embeds(path, tokenizer, pool, texts=TEXTS):
    outputs = load(path).encode(texts, use_tqdm=False)
    assert_agrees(outputs, list(map(tokenizer, texts)), lambda inputs: torch.nn.functional.normalize(pool(inputs)))


def assert_scores(path, tokenizer, model):
    outputs = load(path).score(QUERY, TEXTS[1:], pooling_params=RAW, use_tqdm=False)
    assert_agrees(outputs, [tokenizer(QUERY, each) for each in TEXTS[1:]], lambda inputs: model(**inputs).logits)


def assert_same_ids(metadata, original, *markers):
    tokenizer = tokenizer_from_gguf(metadata)
    texts = [*TEXTS, "x" * 101, "[unused0] ##ing", *random_texts(*markers, "É", "İ", "한국어", "ﬁ", count=400)]
    assert tokenizer(texts)["input_ids"] == original(texts)["input_ids"]


@pytest.fixture(scope="module")
def minilm(converter, tmp_path_factory):
    folder = shutil.copytree(download(MINILM, "model.safetensors"), tmp_path_factory.mktemp("gguf") / "minilm")
    return converter(folder)


def test_a_real_embedder_gives_the_originals_vectors(minilm):
    from sentence_transformers import SentenceTransformer

    original = SentenceTransformer(str(minilm.parent), device="cpu")
    assert_embeds(minilm, original.tokenizer, lambda inputs: original(inputs)["sentence_embedding"])
    assert_same_ids(read_header(minilm).metadata, original.tokenizer, "[SEP]", "[MASK]")


def test_a_long_text_is_refused_unless_a_cut_is_asked_for(minilm):
    llm = LLM(minilm)
    with pytest.raises(ContextOverflowError, match="the model takes 512"):
        llm.embed("word " * 600, use_tqdm=False)
    (output,) = llm.embed("word " * 600, pooling_params=PoolingParams(truncate_prompt_tokens=-1), use_tqdm=False)
    assert output.truncated
    assert output.prompt_token_ids == [101, *[2773] * 510, 102]


def test_ollamas_bert_gives_the_same_vectors(minilm):
    """Its converter leaves words in brackets as they are, and says nothing of case."""
    tokens = [
        each.removeprefix("\u2581") if "[unused" in each else each
        for each in read_header(minilm).metadata["tokenizer.ggml.tokens"]
    ]
    keys = {"tokens": tokens, "pre": "default", "normalizer.lowercase": None, "add_bos_token": False}
    keys |= {"add_eos_token": False, "bos_token_id": None, "eos_token_id": None, "cls_token_id": 101}
    blob = rewritten(
        minilm, {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"bert.normalize_embeddings": True}
    )
    ours, expected = (
        [each.outputs.embedding for each in LLM(path).embed(TEXTS, use_tqdm=False)] for path in (blob, minilm)
    )
    assert ours == expected
    assert tokenizer_from_gguf(read_header(blob).metadata).convert_tokens_to_ids("[unused0]") == 1


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "nomic-bert"}, {}, "architecture 'nomic-bert' is not supported"),
        ({"bert.pooling_type": 7}, {}, "pooling_type is 7"),
        ({"bert.pooling_type": 4}, {}, "cannot give its model's scores"),
        ({"bert.attention.causal": True}, {}, "not supported with attention.causal"),
        ({"bert.rope.freq_base": 1000.0}, {}, "'bert.rope.freq_base' = 1000.0"),
        ({"bert.pooling_type": None}, {"dense_2.weight": (8, 384)}, "pooling_type is None"),
        ({}, {"dense_2.weight": (8, 384), "dense_4.weight": (8, 8)}, "has the tensor 'dense_4.weight'"),
        ({}, {"blk.0.attn_q_norm.weight": (384,)}, "has the tensor 'blk.0.attn_q_norm.weight'"),
    ],
)
def test_what_cannot_be_run_is_named(minilm, keys, tensors, message):
    path = rewritten(minilm, keys, {name: np.ones(shape, np.float32) for name, shape in tensors.items()})
    with pytest.raises(CheckpointError, match=message):
        LLM(path)


def test_a_real_reranker_scores_only_with_the_layer_that_the_converter_leaves_out(converter, tmp_path):
    folder = shutil.copytree(download(MARCO, "model.safetensors"), tmp_path / "marco")
    path = converter(folder)
    with pytest.raises(CheckpointError, match=r"cannot give its model's scores.*pooler\.dense"):
        LLM(path)
    assert len(LLM(path, convert="embed").embed("a", use_tqdm=False)[0].outputs.embedding) == 384
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    pooler = {f"cls.{name}": each.numpy() for name, each in model.bert.pooler.dense.state_dict().items()}
    assert_scores(rewritten(path, {}, pooler), transformers.AutoTokenizer.from_pretrained(folder), model)
    with pytest.raises(CheckpointError, match=r"has the tensor 'cls\.norm\.weight'"):
        LLM(rewritten(path, {}, pooler | {"cls.norm.weight": pooler["cls.bias"]}))


def test_a_head_whose_last_layer_is_named_as_its_first_is_refused_too(converter, tmp_path):
    save_with_vocabulary(tmp_path, MINILM, "bert", CLASSIFIER)
    with pytest.raises(CheckpointError, match="cannot give its model's scores"):
        LLM(converter(tmp_path))


def test_distilbert_classifies_with_its_labels(converter, tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    model, tokenizer = save_with_vocabulary(tmp_path, MINILM, "distilbert", CLASSIFIER, id2label=labels)
    llm = load(converter(tmp_path))
    inputs = [{"input_ids": tokenizer.encode(each)} for each in TEXTS]
    assert_agrees(llm.encode(TEXTS, use_tqdm=False), inputs, lambda inputs: model(**inputs).logits.softmax(-1))
    assert llm.llm_engine.front_end.pooling.labels == ("bad", "fair", "good")


@pytest.mark.parametrize(
    ("source", "model_type", "settings"),
    [
        ("FacebookAI/roberta-base", "roberta", {}),
        ("FacebookAI/xlm-roberta-base", "xlm-roberta", {"hidden_act": "gelu", "hidden_size": 24, "type_vocab_size": 1}),
        (MODERNBERT, "modernbert", {"norm_eps": 0.01, "local_rope_theta": 500.0}),
        (
            MODERNBERT,
            "modernbert",
            {"classifier_pooling": "mean", "classifier_activation": "silu", "classifier_bias": True, "norm_bias": True},
        ),
    ],
)
def test_a_reranker_gives_the_originals_ids_and_scores(converter, tmp_path, source, model_type, settings):
    model, tokenizer = save_with_vocabulary(tmp_path, source, model_type, CLASSIFIER, num_labels=1, **settings)
    path = converter(tmp_path)
    assert_scores(path, tokenizer, model)
    assert_same_ids(read_header(path).metadata, tokenizer, tokenizer.sep_token, tokenizer.mask_token)


def test_modernbert_embeds(converter, tmp_path):
    model, tokenizer = save_with_vocabulary(tmp_path, MODERNBERT, "modernbert", hidden_activation="silu")
    declare_modules(tmp_path, "cls_token")
    assert_embeds(converter(tmp_path), tokenizer, lambda inputs: model(**inputs).last_hidden_state[:, 0])


def test_embedding_gemma_has_its_dense_layers_in_either_converters_file(converter, tmp_path, caplog):
    model, tokenizer = save_with_vocabulary(
        tmp_path, SMOL, "gemma3_text", use_bidirectional_attention=True, sliding_window=16
    )
    # transformers halves the window when it reads a configuration, and saves what it made.
    edit_json(tmp_path / "config.json", sliding_window=16)
    width = model.config.hidden_size
    up, down = torch.randn(96, width), torch.randn(width, 96)
    declare_modules(tmp_path, "mean_tokens", up, down)

    def mean(inputs):
        return model(**inputs).last_hidden_state.mean(1)

    assert_embeds(converter(tmp_path), tokenizer, mean, TEXTS[1:])
    assert "--sentence-transformers-dense-modules" in caplog.text
    path = converter(tmp_path, "--sentence-transformers-dense-modules")
    names = {
        "dense_2.weight": "dense.0.weight",
        "dense_3.weight": "dense.1.weight",
        "output_norm.weight": "norm.weight",
    }
    for each in (path, rewritten(path, {"general.architecture": "gemma3"}, names=names)):
        assert_embeds(each, tokenizer, lambda inputs: mean(inputs) @ up.T @ down.T, TEXTS[1:])


@pytest.mark.parametrize("is_causal", [True, False])
def test_qwen3_embeds(converter, tmp_path, is_causal):
    settings = {"use_sliding_window": False, "layer_types": None, "is_causal": is_causal}
    model, tokenizer = save_with_vocabulary(tmp_path, SMOL, "qwen3", "AutoModelForCausalLM", **settings)
    declare_modules(tmp_path, "lasttoken")
    # As Qwen3-Embedding's does, the tokenizer ends each text.
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer.encode("") == [tokenizer.eos_token_id]
    assert_embeds(converter(tmp_path), tokenizer, lambda inputs: model.model(**inputs).last_hidden_state[:, -1])


@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen3_reranks_by_the_files_template(converter, tmp_path, is_tied):
    settings = {"use_sliding_window": False, "layer_types": None, "tie_word_embeddings": is_tied}
    model, tokenizer = save_with_vocabulary(tmp_path, SMOL, "qwen3", "AutoModelForCausalLM", **settings)
    (tmp_path / "README.md").write_text("# Qwen3-Reranker")
    path = converter(tmp_path)
    key = "tokenizer.chat_template.rerank"
    template = read_header(path).metadata[key]
    if not is_tied:
        template = template.replace("Judge", "Say {{ 'é\\n' }} {% and")
        path = rewritten(path, {key: template})
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
    # vLLM's settings for the original must not make the embedding stand in for the head that the file lacks.
    overrides = {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}
    llm = load(path, hf_overrides=None if is_tied else overrides)
    for instruction in (None, "Find a tower"):
        usual = "Given a web search query, retrieve relevant passages that answer the query"
        filled = template.replace(usual, instruction or usual).replace("{query}", QUERY)
        inputs = [tokenizer(filled.replace("{document}", each)) for each in TEXTS]
        outputs = llm.score(QUERY, TEXTS, instruction=instruction, use_tqdm=False)
        assert_agrees(outputs, inputs, lambda inputs: model(**inputs).logits[:, -1, answers].softmax(-1)[:, :1])


def test_an_early_word_piece_vocabulary_gives_llama_cpps_ids():
    path = llama_cpp_vocabulary("bert-bge")
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [[101, *map(int, line.split()), 102] for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert tokenizer_from_gguf(read_header(path).metadata)(texts)["input_ids"] == expected


@pytest.mark.parametrize(
    ("keys", "pieces"),
    [
        ({}, ["É", "##a"]),
        ({"lowercase": True}, ["e", "##a"]),
        ({"lowercase": True, "strip_accents": False}, ["é", "##a"]),
        ({"lowercase": False, "strip_accents": True}, ["E", "##a"]),
    ],
)
def test_case_and_accents_are_kept_as_the_file_says_or_its_vocabulary_shows(keys, pieces):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "a", *(f"\u2581{each}" for each in "AÉEée")]
    kinds = np.array([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * 6)
    vocabulary = {"model": "bert", "tokens": Strings.of(tokens), "token_type": kinds}
    vocabulary |= {f"normalizer.{key}": value for key, value in keys.items()}
    assert (
        tokenizer_from_gguf({f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}).tokenize("Éa")
        == pieces
    )


def test_a_table_for_normalising_may_be_base64_but_not_damaged():
    key = "tokenizer.ggml.precompiled_charsmap"
    metadata = read_header(llama_cpp_vocabulary("nomic-bert-moe")).metadata
    # A part of the vocabulary will do.
    metadata = metadata | {
        f"tokenizer.ggml.{name}": metadata[f"tokenizer.ggml.{name}"][:9000] for name in ("scores", "token_type")
    }
    metadata["tokenizer.ggml.tokens"] = metadata["tokenizer.ggml.tokens"].first(9000)
    as_text = list(base64.b64encode(bytes(metadata[key])).decode())
    assert tokenizer_from_gguf(metadata | {key: as_text}).tokenize("ﬁrst") == ["\u2581first"]
    for damaged in ([255] * 99, 3, ["A"]):
        with pytest.raises(CheckpointError, match=f"no usable {key}"):
            tokenizer_from_gguf(metadata | {key: damaged})
