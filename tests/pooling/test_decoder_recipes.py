"""Tiny likenesses of Qwen3-Embedding, EmbeddingGemma and Qwen3-Reranker against sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.pooling.test_pairs import FOR_ANY_ROLE, FOR_CHATS, FOR_PAIRS, save_reranker
from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.support import edit_json
from treadle import LLM, PoolingParams

MAX_LENGTH = 300
# The last is cut.
TEXTS = ["", "A loom weaves.", "天気 😀 " * 20, "The shuttle carries the weft. " * 20]
PROMPTS = {"query": "Find the answer to: ", "document": "text: "}


def save_embedder(folder, model_type, frame, head, **settings):
    save_tiny(folder / "base", model_type, **settings)
    frame_texts(folder / "base", frame)
    edit_json(folder / "base/tokenizer_config.json", pad_token="<|pad|>", chat_template=None)
    first = modules.Transformer(str(folder / "base"), max_seq_length=MAX_LENGTH)
    SentenceTransformer(modules=[first, *head], prompts=PROMPTS, device="cpu").save(
        str(folder), create_model_card=False
    )
    # The real ones have a template for chats, which has no part in an embedding.
    (folder / "chat_template.jinja").write_text(FOR_CHATS)


def assert_embeds_alike(folder, **options):
    library, llm = SentenceTransformer(str(folder), device="cpu"), LLM(folder, dtype="float32", **options)
    for name in (None, *PROMPTS):
        outputs = llm.encode(TEXTS, PoolingParams(prompt_name=name), use_tqdm=False)
        expected = library.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose([each.outputs.data for each in outputs], expected, atol=1e-4, rtol=0)
        assert [each.truncated for each in outputs] == [False, False, False, True]


def test_qwen3_embedding_pools_its_closing_token(tmp_path):
    save_embedder(tmp_path, "qwen3", "$A <|pad|>", [modules.Pooling(64, "lasttoken"), modules.Normalize()])
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    assert_embeds_alike(tmp_path, max_num_batched_tokens=128)


def test_embedding_gemma_sees_both_ways_and_has_two_dense_layers(tmp_path):
    dense = [
        modules.Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in ((64, 96), (96, 48))
    ]
    head = [modules.Pooling(64, "mean"), *dense, modules.Normalize()]
    save_embedder(
        tmp_path, "gemma3_text", "<|begin|> $A <|end|>", head, use_bidirectional_attention=True, sliding_window=32
    )
    assert_embeds_alike(tmp_path)


@pytest.mark.parametrize(
    ("auto_class", "template", "processing"),
    [
        ("AutoModelForCausalLM", FOR_PAIRS, {}),
        ("AutoModelForCausalLM", FOR_ANY_ROLE, {}),
        ("AutoModelForCausalLM", FOR_PAIRS, {"chat_template": {"add_generation_prompt": True}}),
        ("AutoModelForSequenceClassification", FOR_PAIRS, {}),
        ("AutoModelForSequenceClassification", None, {}),
    ],
    ids=["answers", "any role", "generation prompt", "head", "head and no template"],
)
def test_a_decoder_scores_as_a_cross_encoder_does(tmp_path, auto_class, template, processing):
    save_reranker(tmp_path / "base", template, auto_class, num_labels=1)
    frame_texts(tmp_path / "base", "<|begin|> $A", "<|begin|> $A <|end|> $B:0")
    options = {"max_length": MAX_LENGTH, "prompts": PROMPTS, "default_prompt_name": "query", "device": "cpu"}
    made = CrossEncoder(str(tmp_path / "base"), **options)
    made[0].processing_kwargs = processing
    made.save(str(tmp_path), create_model_card=False)

    pairs = [*(("What weaves?", text) for text in TEXTS), (TEXTS[-1], TEXTS[1])]
    expected = CrossEncoder(str(tmp_path), device="cpu").predict(pairs)
    outputs = LLM(tmp_path, dtype="float32").score(*zip(*pairs, strict=True), use_tqdm=False)
    np.testing.assert_allclose([each.outputs.score for each in outputs], expected, atol=1e-4, rtol=0)
    assert [each.truncated for each in outputs[-2:]] == [True, True]
