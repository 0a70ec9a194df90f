"""sentence-transformers' files, against that library on tiny models that it has saved."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling

from tests.pooling.library_files import (
    WIDTH,
    save_base,
    save_cross_encoder,
    save_modules,
    save_projecting_embedder,
)
from tests.support import copy_model, edit_json
from treadle import LLM, CheckpointError, EngineArgs, InvalidRequestError, PoolingParams
from treadle.cli.checkpoint_digest import digest_as_loaded, digest_on_disk

TEXTS = ["", " Weft and WARP\n", "ΟΔΟΣ 東京", "A long text, which goes on. " * 20]
PAIRS = [("", ""), ("Loom?", TEXTS[1]), (TEXTS[2], TEXTS[3]), (TEXTS[3], "Short."), (TEXTS[3], TEXTS[3][1:])]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
CLASSIFIER = "AutoModelForSequenceClassification"
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def projecting(tmp_path_factory, bert):
    folder = tmp_path_factory.mktemp("projecting")
    save_projecting_embedder(folder, bert)
    return folder


@pytest.fixture
def copied(projecting, tmp_path):
    return copy_model(projecting, tmp_path)


def vectors(folder, params=None, **options):
    with LLM(folder, dtype="float32", **options) as llm:
        return np.array([each.outputs.embedding for each in llm.embed(TEXTS, pooling_params=params, use_tqdm=False)])


def assert_embeds_alike(folder, **options):
    theirs = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors(folder, **options), theirs, atol=1e-4, rtol=0)


def assert_scores_alike(folder):
    with LLM(folder, dtype="float32") as llm:
        results = llm.score(*map(list, zip(*PAIRS, strict=True)), use_tqdm=False)
    theirs = CrossEncoder(str(folder), device="cpu").predict(PAIRS)
    np.testing.assert_allclose([each.outputs.score for each in results], theirs, atol=1e-4, rtol=0)


def edit_modules(folder, change):
    path = folder / "modules.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("mode", [*MODES, MODES[::-1]], ids=[*MODES, "all"])
def test_each_mode_agrees_with_and_without_the_prompts_tokens(tmp_path, bert, mode):
    pooling = Pooling(WIDTH, mode, include_prompt=False)
    theirs = save_modules(tmp_path, bert, [pooling], prompts={"query": "Find: ", "document": ""})
    assert_embeds_alike(tmp_path)
    ours = vectors(tmp_path, PoolingParams(prompt_name="query"))
    np.testing.assert_allclose(ours, theirs.encode(TEXTS, prompt_name="query"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_dense_layers_with_each_activation_agree(tmp_path, bert, engine_options):
    activations = [getattr(torch.nn, name)() for name in ("GELU", "ReLU", "SiLU", "Sigmoid", "Identity", "Tanh")]
    layers = [Dense(50, 50, index % 2 == 0, activation) for index, activation in enumerate(activations)]
    modules = [Pooling(WIDTH, ("cls", "mean")), Dense(2 * WIDTH, 50), Dropout(0.5), LayerNorm(50), *layers]
    save_modules(tmp_path, bert, modules)
    assert_embeds_alike(tmp_path, **{name: value for name, value in engine_options.items() if name != "dtype"})


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_the_modules_weights_reach_two_ranks(projecting, split):
    assert_embeds_alike(projecting, **{split: 2})


@pytest.mark.parametrize(
    ("model_type", "settings", "mode"),
    [("qwen3", {}, "lasttoken"), ("gemma3_text", {"use_bidirectional_attention": True}, "mean")],
)
def test_a_decoder_embeds_as_qwen3_embedding_and_embeddinggemma_do(tmp_path, model_type, settings, mode):
    base = save_base(tmp_path / "base", model_type, **settings)
    width = json.loads((base / "config.json").read_text())["hidden_size"]
    # The norm's tensors have the same names in its file as the decoder's last norm has in the other.
    modules = [Pooling(width, mode), Dense(width, 96, False, None), Dense(96, 64, False, None), LayerNorm(64)]
    save_modules(tmp_path / "model", base, [*modules, Normalize()])
    assert_embeds_alike(tmp_path / "model")


def test_the_files_of_version_2_agree(copied):
    def to_old_names(modules):
        return [each | {"type": f"sentence_transformers.models.{each['type'].rpartition('.')[2]}"} for each in modules]

    edit_modules(copied, to_old_names)
    shutil.rmtree(copied / "5_Normalize")
    for name in ("config_sentence_transformers.json", "sentence_bert_config.json"):
        (copied / name).unlink()
    (copied / "sentence_roberta_config.json").write_text('{"max_seq_length": 70, "do_lower_case": true}')
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}
    (copied / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    (copied / "2_Dense/config.json").write_text(json.dumps({"in_features": WIDTH, "out_features": 40}))
    assert_embeds_alike(copied)


def test_do_lower_case_spares_special_tokens(copied):
    edit_json(copied / "sentence_bert_config.json", do_lower_case=True)
    edit_json(copied / "tokenizer_config.json", sep_token="W")
    edit_json(copied / "config_sentence_transformers.json", default_prompt_name=None)
    text = "A Title W AN Abstract"
    expected = SentenceTransformer(str(copied), device="cpu").preprocess([text])["input_ids"]
    assert LLM(copied).embed(text, use_tqdm=False)[0].prompt_token_ids == expected[0].tolist()


def test_a_declared_token_that_the_model_lacks_is_refused_before_it_reaches_a_step(copied):
    edit_json(copied / "tokenizer_config.json", sep_token="[SEP]")
    with pytest.raises(InvalidRequestError, match="outside the vocabulary"):
        LLM(copied).embed("A title [SEP]", use_tqdm=False)


def test_flagged_modes_are_joined_in_the_librarys_order(tmp_path, bert):
    save_modules(tmp_path, bert, [Pooling(WIDTH)])
    names = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
    flags = {f"pooling_mode_{name}": True for name in names}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    assert_embeds_alike(tmp_path)


@pytest.mark.parametrize(
    ("tokenizers_length", "settings", "expected"),
    [
        (30, {}, 30),
        (10**30, {}, 400),
        (30, {"max_seq_length": 40}, 40),
        (30, {"max_seq_length": 40, "tokenizer_args": {"model_max_length": 50}}, 50),
        (30, {"max_seq_length": 40, "processing_kwargs": {"text": {"max_length": 20}}}, 20),
    ],
)
def test_a_text_is_cut_where_the_library_cuts_it(copied, tokenizers_length, settings, expected):
    edit_json(copied / "tokenizer_config.json", model_max_length=tokenizers_length)
    edit_json(copied / "sentence_bert_config.json", **settings)
    theirs = SentenceTransformer(str(copied), device="cpu").preprocess(TEXTS[-1:], prompt="Q: ")["input_ids"]
    (result,) = LLM(copied).embed(TEXTS[-1], use_tqdm=False)
    assert (result.prompt_token_ids, result.truncated) == (theirs[0].tolist(), True)
    assert len(result.prompt_token_ids) == expected
    (result,) = LLM(copied, max_model_len=99).embed(TEXTS[-1], use_tqdm=False)
    assert len(result.prompt_token_ids) == 99


def test_a_stored_truncate_dim_cuts_after_normalize_unless_the_caller_normalises(tmp_path, bert):
    theirs = save_modules(tmp_path, bert, [Pooling(WIDTH), Normalize()], truncate_dim=20)
    assert_embeds_alike(tmp_path)
    for params, length in ((PoolingParams(normalize=True), 20), (PoolingParams(dimensions=8), 8)):
        expected = theirs.encode(TEXTS, normalize_embeddings=True, truncate_dim=length)
        np.testing.assert_allclose(vectors(tmp_path, params), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_a_cross_encoder_with_its_familys_head_agrees(tmp_path, activation):
    base = save_base(tmp_path / "base", "bert", CLASSIFIER, num_labels=1)
    options = {"activation_fn": activation, "prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    save_cross_encoder(tmp_path / "model", base, [], "sequence-classification", **options)
    assert_scores_alike(tmp_path / "model")


@pytest.mark.parametrize(
    "keys",
    [
        {"sbert_ce_default_activation_function": IDENTITY},
        {"sentence_transformers": {"activation_fn": IDENTITY, "version": "4.1.0"}},
        {"sentence_transformers": {"version": "4.1.0"}},
    ],
)
def test_an_older_cross_encoder_is_known_by_its_keys_in_config_json(tmp_path, keys):
    save_base(tmp_path, "bert", CLASSIFIER, num_labels=1)
    edit_json(tmp_path / "config.json", **keys)
    assert_scores_alike(tmp_path)


def test_a_cross_encoder_that_ends_with_dense_layers_agrees(tmp_path, bert):
    scores = Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    modules = [Pooling(WIDTH, "cls"), Dense(WIDTH, WIDTH, False, torch.nn.GELU()), LayerNorm(WIDTH), scores]
    save_cross_encoder(tmp_path, bert, modules, "feature-extraction")
    assert_scores_alike(tmp_path)


def test_a_decoder_scores_by_its_logitscore_and_cuts_where_the_library_does(tmp_path):
    base = save_base(tmp_path / "base", "qwen3", "AutoModelForCausalLM")
    template = "{% for each in messages %}<|begin|>{{ each.role[0] }}{{ each.content }}{% endfor %}<|end|>"
    edit_json(base / "tokenizer_config.json", chat_template=template + "{{ '?' if add_generation_prompt else '' }}")
    folder = tmp_path / "model"
    save_cross_encoder(folder, base, [LogitScore(true_token_id=40, false_token_id=0)], "text-generation")
    assert_scores_alike(folder)
    edit_json(
        folder / "sentence_bert_config.json", processing_kwargs={"chat_template": {"add_generation_prompt": True}}
    )
    assert_scores_alike(folder)

    edit_json(folder / "1_LogitScore/config.json", false_token_id=None)
    with pytest.raises(CheckpointError, match=r"false_token_id = None.*runner='generate'"):
        LLM(folder)
    assert LLM(folder, runner="generate").generate("a", use_tqdm=False)


def test_a_modules_weights_and_settings_are_part_of_the_models_identity(projecting, copied):
    def identity(folder):
        with LLM(folder, quantization="q8") as llm:
            engine = llm.llm_engine
            assert digest_as_loaded(engine) == digest_on_disk(EngineArgs(str(folder)))
            (result,) = llm.embed("weft", use_tqdm=False)
            return engine.infer_engine.weight_file_hashes(), digest_as_loaded(engine), result.outputs.embedding

    original = identity(projecting)
    assert identity(copied) == original
    path = copied / "3_Dense/model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(path).items()}, path)
    negated = identity(copied)
    assert all(one != other for one, other in zip(original, negated, strict=True))
    edit_json(copied / "1_Pooling/config.json", pooling_mode="max")
    assert identity(copied)[1] != negated[1]


def test_files_with_a_byte_order_mark_and_crlf_read_like_clean_ones(projecting, copied):
    for path in copied.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert (vectors(copied) == vectors(projecting)).all()


def retyped(index, name):
    return lambda modules: [each | {"type": name} if each["idx"] == index else each for each in modules]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (retyped(0, "sentence_transformers.models.Router"), r"models\.Router in place of Transformer"),
        (retyped(0, "custom_st.Transformer"), r"custom_st\.Transformer in place of Transformer"),
        (retyped(1, "sentence_transformers.sparse_encoder.models.SpladePooling"), "SpladePooling in place of Pooling"),
        (retyped(2, "pylate.models.Dense.Dense"), r"pylate\.models\.Dense\.Dense after Pooling"),
        (lambda modules: [*modules[:2], modules[-1], modules[2]], "Dense after Normalize"),
        (lambda modules: [modules[0], modules[2], modules[1]], "Dense in place of Pooling"),
        (lambda modules: modules[:1], "has no Pooling"),
        (lambda modules: [modules[0] | {"path": "0_BERT"}, modules[1]], "in the folder 0_BERT"),
        (lambda modules: [modules[0], modules[1] | {"path": "../model/1_Pooling"}], "not a folder of the model's"),
        (lambda modules: [modules[0], modules[1] | {"path": "/1_Pooling"}], "not a folder of the model's"),
        (lambda modules: [modules[0], modules[1] | {"path": ""}], "gives its Pooling no folder"),
        (lambda modules: [modules[0], modules[1] | {"path": "gone"}], r"needs .*gone/config\.json"),
        (lambda modules: [modules[0], {"path": "1_Pooling"}], "without a type or a path"),
        (lambda modules: modules[0], "does not hold a list"),
        (lambda modules: [], "does not hold a list"),
    ],
)
def test_other_modules_and_other_orders_are_refused_by_name(copied, change, message):
    edit_modules(copied, change)
    with pytest.raises(CheckpointError, match=message):
        LLM(copied)


OWN, WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (WHOLE, {"model_type": "SparseEncoder"}, "model_type = 'SparseEncoder'"),
        (WHOLE, {"model_type": "MultiVectorEncoder"}, "model_type = 'MultiVectorEncoder'"),
        (WHOLE, {"model_type": "CrossEncoder"}, "does not end with a Dense"),
        (WHOLE, {"default_prompt_name": "other"}, "no usable default_prompt_name"),
        (WHOLE, {"prompts": {"query": 1}}, r"no usable prompts\.query"),
        (WHOLE, {"truncate_dim": 0}, "no usable truncate_dim"),
        (OWN, {"transformer_task": "fill-mask"}, "transformer_task = 'fill-mask'"),
        (OWN, {"query_length": 32}, "query_length = 32"),
        (OWN, {"max_seq_length": "long"}, "no usable max_seq_length"),
        (OWN, {"config_args": {"num_hidden_layers": 1}}, r"config_args\.num_hidden_layers"),
        (OWN, {"processing_kwargs": {"text": {"truncation": "only_second"}}}, r"text\.truncation"),
        (OWN, {"modality_config": {"text": FORWARD, "message": FORWARD}}, r"modality_config\.message"),
        (OWN, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side = 'left'"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "median"]}, "median"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("1_Pooling/config.json", {"include_prompt": "no"}, "no usable include_prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.ELU"}, "ELU"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, r"mine\.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/config.json", {"bias": False}, r"2_Dense/linear\.bias.*no place"),
        ("2_Dense/config.json", {"out_features": 41}, r"2_Dense/linear\.weight has shape"),
        ("3_Dense/config.json", {"use_residual": True}, "use_residual = True"),
        ("5_Normalize/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(copied, name, changes, message):
    edit_json(copied / name, **changes)
    with pytest.raises(CheckpointError, match=message):
        LLM(copied)


@pytest.mark.parametrize("name", ["modules.json", OWN, WHOLE, "1_Pooling/config.json", "2_Dense/model.safetensors"])
def test_a_truncated_file_is_named(copied, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:20])
    with pytest.raises(CheckpointError, match=f"{name} is (not valid JSON|truncated)"):
        LLM(copied)


def test_a_module_that_has_only_a_pickle_is_refused(copied):
    (copied / "2_Dense/model.safetensors").rename(copied / "2_Dense/pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"has no 2_Dense/model\.safetensors; .* never pickles"):
        LLM(copied)
