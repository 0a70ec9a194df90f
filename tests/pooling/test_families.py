"""Each family of pooling models against transformers, on tiny checkpoints."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from tests.pooling.tiny_families import ENCODER_CONFIGS, TINY_PAD, frame_texts, save_tiny
from tests.support import edit_json, ids_prompt, random_ids
from treadle import LLM, PoolingParams
from treadle.errors import ContextOverflowError
from treadle.models import mpnet

RAW = PoolingParams(use_activation=False)
CLASSIFIER = "AutoModelForSequenceClassification"
# One token, a few, more than a span, and the padding ids of MPNet and of the others inside a text.
TEXTS = [[7], random_ids(30), random_ids(300, seed=1), [TINY_PAD, 5, 1, 1, 6, TINY_PAD, TINY_PAD, 9]]
on_both_backends = pytest.mark.parametrize("backend", ["native", "torch"])


@pytest.fixture
def load(tmp_path, engine_options):
    return lambda **options: LLM(tmp_path, **{"dtype": "float32", **engine_options, **options})


def assert_agrees(llm, reference, texts=TEXTS):
    """`reference` takes a batch of one text."""
    outputs = llm.encode([ids_prompt(each) for each in texts], RAW, use_tqdm=False)
    with torch.no_grad():
        expected = [reference(torch.tensor([each]))[0].numpy() for each in texts]
    np.testing.assert_allclose([each.outputs.data for each in outputs], expected, atol=1e-4, rtol=0)
    return outputs


def mean_of(model):
    return lambda ids: model(ids).last_hidden_state.mean(1)


@on_both_backends
@pytest.mark.parametrize("model_type", ENCODER_CONFIGS)
def test_an_encoders_mean_agrees(tmp_path, load, model_type):
    model = save_tiny(tmp_path, model_type)
    assert_agrees(load(pooler_config={"pooling_type": "MEAN"}), mean_of(model))


@on_both_backends
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((model_type, {}) for model_type in ("bert", "distilbert", "modernbert", "mpnet", "roberta")),
        ("modernbert", {"classifier_pooling": "mean", "classifier_activation": "silu", "classifier_bias": True}),
        ("modernbert", {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "norm_eps": 0.01}),
    ],
)
def test_an_encoders_classifier_agrees(tmp_path, load, model_type, settings):
    model = save_tiny(tmp_path, model_type, CLASSIFIER, num_labels=3, **settings)
    assert_agrees(load(), lambda ids: model(ids).logits)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert", "mpnet", "roberta"])
def test_a_checkpoint_with_its_head_for_masked_words_embeds_by_its_first_token(tmp_path, load, model_type):
    model = save_tiny(tmp_path, model_type, "AutoModelForMaskedLM")
    assert_agrees(load(), lambda ids: model.base_model(ids).last_hidden_state[:, 0])


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize("model_type", ["mpnet", "modernbert"])
def test_an_encoder_on_two_ranks_agrees(tmp_path, load, model_type, split):
    model = save_tiny(tmp_path, model_type, CLASSIFIER, classifier_pooling="mean", attention_bias=True)
    assert_agrees(load(**{split: 2}), lambda ids: model(ids).logits)


@on_both_backends
@pytest.mark.parametrize(
    ("model_type", "pair"),
    [
        ("bert", "<|begin|> $A <|end|> $B:1 <|end|>:1"),
        ("xlm-roberta", "<|begin|> $A <|end|> <|end|> $B:0 <|end|>"),
        # These two have no embedding of types, whatever their tokenizers say.
        ("modernbert", "<|begin|> $A <|end|> $B:1 <|end|>:1"),
        ("distilbert", "<|begin|> $A <|end|> $B:1 <|end|>:1"),
    ],
)
def test_a_cross_encoder_agrees(tmp_path, load, model_type, pair):
    model = save_tiny(tmp_path, model_type, CLASSIFIER, num_labels=1)
    tokenizer = frame_texts(tmp_path, "<|begin|> $A <|end|>", pair)
    documents = ["", "A loom weaves.", "天気 " * 40]
    scores = [each.outputs.score for each in load().score("What weaves?", documents, use_tqdm=False)]
    for document, score in zip(documents, scores, strict=True):
        encoded = tokenizer.encode("What weaves?", document)
        types = {"token_type_ids": torch.tensor([encoded.type_ids])} if model_type == "bert" else {}
        assert score == pytest.approx(model(torch.tensor([encoded.ids]), **types).logits.sigmoid().item(), abs=1e-4)


def test_robertas_context_is_two_less_than_its_table_of_positions(tmp_path, load):
    model = save_tiny(tmp_path, "roberta", pad_token_id=1, max_position_embeddings=66)
    llm = load(pooler_config={"pooling_type": "MEAN"})
    assert_agrees(llm, mean_of(model), [random_ids(64)])
    with pytest.raises(ContextOverflowError, match="takes 64"):
        llm.embed(ids_prompt(random_ids(65)))


def test_mpnets_buckets_are_those_of_transformers():
    distances = range(-1000, 1001)
    expected = MPNetEncoder.relative_position_bucket(torch.tensor(distances)).tolist()
    buckets = mpnet.build({}).layers[0].attention.spec.distance_bias.buckets
    reach = len(buckets) // 2
    assert [buckets[reach + np.clip(each, -reach, reach)] for each in distances] == expected


def test_modernberts_ropes_and_layers_are_read_in_their_new_and_their_old_form(tmp_path, load):
    old = {"global_rope_theta": 900.0, "local_rope_theta": 40.0, "global_attn_every_n_layers": 2}
    model = save_tiny(tmp_path, "modernbert", **old)
    path = tmp_path / "config.json"
    common = {name: value for name, value in json.loads(path.read_text()).items() if name not in old}
    path.write_text(json.dumps(common))
    assert_agrees(load(pooler_config={"pooling_type": "MEAN"}), mean_of(model))
    edit_json(path, rope_parameters=None, layer_types=None, position_embedding_type="absolute", **old)
    assert_agrees(load(pooler_config={"pooling_type": "MEAN"}), mean_of(model))


def last_of(model):
    return lambda ids: model(ids).last_hidden_state[:, -1]


@on_both_backends
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 21}),
        # Only its half is shorter than the context.
        ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 400, "max_position_embeddings": 400}),
        ("gemma3_text", {"is_causal": False}),
        ("mistral", {"is_causal": False}),
        ("qwen3", {"is_causal": False}),
        ("mistral", {}),
        ("gpt2", {}),
    ],
)
def test_a_decoders_mean_agrees_in_one_direction_and_in_both(tmp_path, load, model_type, settings):
    save_tiny(tmp_path, model_type, **settings)
    # Read back, since transformers halves Gemma's window as it loads a configuration, and doubles it as it saves one.
    model = transformers.AutoModel.from_pretrained(tmp_path)
    assert_agrees(load(pooler_config={"pooling_type": "MEAN"}), mean_of(model))


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_bidirectional_decoder_on_two_ranks_agrees(tmp_path, load, split):
    model = save_tiny(tmp_path, "gemma3_text", use_bidirectional_attention=True, sliding_window=20)
    assert_agrees(load(pooler_config={"pooling_type": "MEAN"}, **{split: 2}), mean_of(model))


@on_both_backends
@pytest.mark.parametrize("model_type", ["qwen3", "lfm2"])
def test_a_decoders_last_token_agrees_in_chunks_and_after_a_cached_prefix(tmp_path, load, model_type):
    model = save_tiny(tmp_path, model_type)
    llm = load(convert="embed", max_num_batched_tokens=64)
    assert_agrees(llm, last_of(model))
    (longer,) = assert_agrees(llm, last_of(model), [TEXTS[2] + TEXTS[1]])
    assert longer.num_cached_tokens > 256


@on_both_backends
@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3", {}), ("gpt2", {}), ("gemma3_text", {"use_bidirectional_attention": True})]
)
def test_a_decoders_classifier_agrees_and_passes_over_closing_padding(tmp_path, load, model_type, settings):
    model = save_tiny(tmp_path, model_type, CLASSIFIER, num_labels=3, **settings)
    texts = [*TEXTS, [*random_ids(63), TINY_PAD, TINY_PAD], [TINY_PAD, TINY_PAD]]
    llm = load() if settings else load(max_num_batched_tokens=64)
    assert_agrees(llm, lambda ids: model(ids).logits, texts)
