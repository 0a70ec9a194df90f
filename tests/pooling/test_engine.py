"""Pooling requests in the engine: exactness, sharing, the Python interface and its refusals."""

import asyncio
import functools
import itertools
import random
import threading

import numpy as np
import pytest
import torch
import transformers

from tests.support import TINY_VOCAB, greedy, ids_prompt, random_ids, run_to_end, save_tiny_tokenizer
from treadle import (
    LLM,
    AsyncLLM,
    ConfigError,
    EngineArgs,
    EngineStateError,
    InvalidRequestError,
    PoolerConfig,
    PoolingParams,
)
from treadle.api.in_order import run_in_order
from treadle.frontend.pooling.front_end import PoolingInput

WIDTH = 64
MEAN = {"pooling_type": "MEAN"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A classifier of three classes, without sentence-transformers' files."""
    folder = tmp_path_factory.mktemp("tiny-bert")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=TINY_VOCAB, num_labels=3, initializer_range=0.2, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def embedder(bert):
    return LLM(bert, convert="embed", pooler_config=MEAN)


def vectors(llm, prompts, **options):
    return [result.outputs.data.tolist() for result in llm.encode(prompts, use_tqdm=False, **options)]


@pytest.mark.parametrize("quantization", [None, "q8", "q4"])
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("bert", {}),
        ("bert", {"convert": "embed", "pooler_config": MEAN}),
        ("tiny_folder", {"convert": "embed"}),
        ("tiny_folder", {"pooler_config": MEAN}),
    ],
    ids=["classifier", "encoder", "decoder", "decoder without a cache"],
)
def test_a_vector_is_the_same_in_any_company(request, model, kind, quantization):
    load = functools.partial(LLM, request.getfixturevalue(model), quantization=quantization, **kind)
    generator = random.Random(0)
    common = random_ids(40)
    lengths = [1, 2, 15, 16, 17, 255, 300, *(generator.randint(1, 90) for _ in range(20))]
    prompts = [ids_prompt([*common[: generator.choice([0, 40])], *random_ids(count, count)]) for count in lengths]
    lone = load(enable_prefix_caching=False, num_threads=1)
    alone = [vectors(lone, prompt)[0] for prompt in prompts]

    for budget in (7, 64, 2048):
        engine = load(max_num_batched_tokens=budget, num_kv_blocks=24, num_threads=3).llm_engine
        outputs = {}
        for number in generator.sample(range(len(prompts)), len(prompts)):
            engine.add_request(str(number), prompts[number], PoolingParams())
            if generator.random() < 0.2:
                outputs |= {output.request_id: output for output in engine.step()}
        outputs |= run_to_end(engine)
        assert [outputs[str(number)].outputs.data.tolist() for number in range(len(prompts))] == alone
        assert any(output.num_cached_tokens for output in outputs.values()) == (kind == {"convert": "embed"})


def test_texts_are_packed_without_padding_and_nothing_is_cached(embedder):
    engine = embedder.llm_engine
    before = engine.stats
    lengths = [3, 200, 17, 90, 1]
    vectors(embedder, [ids_prompt(random_ids(count)) for count in lengths])
    assert engine.stats.num_steps == before.num_steps + 1
    assert engine.stats.num_computed_tokens == before.num_computed_tokens + sum(lengths)
    assert engine.infer_engine.plan.cache_bytes == 0


def test_a_query_does_not_wait_for_another_clients_many_texts(embedder):
    engine = embedder.llm_engine
    many = [PoolingInput(ids_prompt(random_ids(200)), PoolingParams())] * 300
    for each in engine.front_end.pooling.make_requests(many, "embed", map(str, itertools.count())):
        engine.core.submit(each)
    engine.step()
    engine.add_request("query", "a query", PoolingParams())
    assert "query" in [output.request_id for output in engine.step()]
    assert len(engine.core.scheduler.running) < 20
    engine.abort_request(map(str, range(300)))


def test_a_call_of_any_size_holds_few_requests_and_tokenises_on_another_thread(embedder):
    engine = embedder.llm_engine
    threads = []

    def endless():
        while True:
            threads.append(threading.current_thread())
            yield PoolingInput("x" * 99, PoolingParams())

    results = run_in_order(
        engine.core, engine.front_end.pooling.make_requests(endless(), "embed", map(str, itertools.count()))
    )
    assert [output.request_id for output in itertools.islice(results, 200)] == list(map(str, range(200)))
    results.close()
    assert len(threads) < 300
    assert threads[-1] is not threading.current_thread()
    assert not engine.has_unfinished_requests()


def test_a_bad_text_fails_its_call_and_leaves_nothing_behind(embedder):
    with pytest.raises(InvalidRequestError, match="outside the vocabulary"):
        vectors(embedder, ["x" * 99] * 100 + [ids_prompt([TINY_VOCAB])])
    assert not embedder.llm_engine.has_unfinished_requests()


def test_ctrl_c_while_a_text_is_submitted_leaves_nothing_behind(embedder, monkeypatch):
    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(embedder.llm_engine.core, "wake", interrupt)
    with pytest.raises(KeyboardInterrupt):
        embedder.embed("text")
    assert not embedder.llm_engine.has_unfinished_requests()


def test_a_request_that_is_stopped_during_a_step_costs_the_others_nothing(embedder, monkeypatch):
    engine = embedder.llm_engine
    stopped, _ = (engine.add_request(name, name, PoolingParams()) for name in ("stopped", "other"))
    forward = engine.infer_engine.forward
    monkeypatch.setattr(engine.infer_engine, "forward", lambda inputs: stopped.stop() or forward(inputs))
    assert [output.request_id for output in engine.step()] == ["other"]


def test_calibrated_weights_do_not_depend_on_how_the_model_was_pooled_before(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    load = functools.partial(LLM, bert, quantization="q4", convert="embed")
    load()
    expected = vectors(load(pooler_config=MEAN, weight_cache_bytes=0), "text")
    assert [vectors(load(pooler_config=MEAN), "text") for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_a_model_that_cannot_generate_does_not_draft(tiny, method):
    drafting = tiny(convert="embed", speculative_config={"method": method})
    assert vectors(drafting, "text") == vectors(tiny(convert="embed"), "text")


def test_a_context_that_no_step_could_hold_is_refused_with_what_helps(tiny):
    long = {"max_position_embeddings": 8_000_000}
    # Such a step would take terabytes.
    with pytest.raises(ConfigError, match=r"8000000 tokens in one step.*max_model_len"):
        tiny(pooler_config=MEAN, hf_overrides=long | {"intermediate_size": 50_000})
    assert tiny(pooler_config=MEAN, hf_overrides=long, max_model_len=99).embed("text")


def test_dimensions_are_cut_before_the_vector_is_normalised(embedder):
    (raw,) = np.array(vectors(embedder, "text", pooling_params=PoolingParams(normalize=False)))
    assert abs(np.linalg.norm(raw) - 1) > 0.1
    (result,) = embedder.embed("text", pooling_params=PoolingParams(dimensions=np.int64(5)))
    np.testing.assert_allclose(result.outputs.embedding, raw[:5] / np.linalg.norm(raw[:5]), rtol=1e-6)


@pytest.mark.parametrize(
    "fields", [{"seq_pooling_type": "MEAN", "use_activation": False, "task": "embed"}, MEAN | {"normalize": False}]
)
def test_pooler_config_gives_defaults(bert, embedder, fields):
    llm = LLM(bert, task="embed", pooler_config=PoolerConfig(dimensions=9, **fields))
    assert vectors(llm, "text") == vectors(
        embedder, "text", pooling_params=PoolingParams(dimensions=9, use_activation=False)
    )
    assert llm.llm_engine.fingerprint() != embedder.llm_engine.fingerprint()


def test_classes_are_the_softmax_of_their_logits(bert):
    llm = LLM(bert)
    (logits,) = vectors(llm, "text", pooling_params=PoolingParams(use_activation=False))
    (result,) = llm.classify("text")
    assert result.outputs.num_classes == 3
    np.testing.assert_allclose(result.outputs.probs, torch.tensor(logits).softmax(0), rtol=1e-6)


def test_an_embedder_scores_by_cosine(embedder):
    query, first, second = np.array(vectors(embedder, ["query", "first", "second"]))
    scores = [result.outputs.score for result in embedder.score("query", ["first", "second"])]
    assert scores == pytest.approx([query @ first, query @ second], abs=1e-6)
    paired = embedder.score(iter(["query", "first"]), np.array(["first", "first"]))
    assert [result.outputs.score for result in paired] == pytest.approx([scores[0], 1], abs=1e-6)


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder):
    text = "word " * 1_000_000
    with pytest.raises(InvalidRequestError, match=r"about 500000\d tokens, but the model takes 512.*truncate_prompt"):
        embedder.embed(text)
    for options, length in [
        ({"truncate_prompt_tokens": -1}, 512),
        ({"truncate_prompt_tokens": 9999}, 512),
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 8}}, 8),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 9}}, 9),
    ]:
        (cut,) = embedder.embed(text, **options)
        (short,) = embedder.embed(text[: length - 1])
        assert (cut.truncated, short.truncated) == (True, False)
        assert (cut.prompt_token_ids, cut.outputs) == (short.prompt_token_ids, short.outputs)


def test_async_results_are_those_of_llm(bert, embedder):
    async def main():
        engine = AsyncLLM(EngineArgs(bert, convert="embed", pooler_config=MEAN))

        async def one(text):
            results = engine.encode(text, PoolingParams(), text, tokenization_kwargs={"truncate_prompt_tokens": 6})
            (output,) = [each async for each in results]
            return output.outputs.data.tolist()

        try:
            return await asyncio.gather(one("first"), one("second"))
        finally:
            engine.shutdown()

    assert asyncio.run(main()) == vectors(embedder, ["first", "secon"])


def test_a_request_that_was_stopped_has_no_vector(embedder):
    handle = embedder.llm_engine.add_request("stopped", "text", PoolingParams())
    handle.stop()
    with pytest.raises(EngineStateError, match="has no result"):
        handle.pooled_output()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("text", greedy()), "embeds, and does not generate"),
        (lambda llm: llm.chat([{"role": "user", "content": "text"}]), "embeds, and does not generate"),
        (lambda llm: llm.classify("text"), "no head for classifying"),
        (lambda llm: llm.embed("text", pooling_params=PoolingParams(dimensions=WIDTH + 1)), f"at most {WIDTH}"),
        (lambda llm: llm.embed("text", pooling_params=PoolingParams(dimensions=0)), "dimensions must be at least 1"),
        (lambda llm: llm.embed("text", pooling_params=PoolingParams(prompt_name="query")), "no prompt named 'query'"),
        (lambda llm: llm.embed("text", pooling_params=greedy()), "must be PoolingParams"),
        (lambda llm: llm.embed(["a", "b"], pooling_params=[PoolingParams()]), "2 prompts but 1 entries"),
        (lambda llm: llm.embed(ids_prompt([])), "empty"),
        (lambda llm: llm.embed("text", cache_salt=["salt"]), "cache_salt must be a string"),
        (lambda llm: llm.score("a", "b", cache_salt=["salt"]), "cache_salt must be a string"),
        (lambda llm: llm.embed([b"text"]), "not bytes"),
        (lambda llm: llm.embed([None]), "a prompt is a string"),
        (lambda llm: llm.embed("\ud800"), "not valid Unicode"),
        (lambda llm: llm.encode("text", pooling_task="token_embed"), "token_embed"),
        (lambda llm: llm.score(["a", "b"], ["c", "d", "e"]), "2 queries and 3 documents"),
        (lambda llm: llm.score("a", [1]), "documents must be"),
    ],
)
def test_what_an_embedder_cannot_do_is_refused(embedder, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(embedder)


def test_what_other_models_cannot_do_is_refused(bert, tiny):
    with pytest.raises(InvalidRequestError, match=r"generates text, and does not embed.*convert='embed'"):
        tiny().embed("text")
    with pytest.raises(InvalidRequestError, match="does not embed"):
        LLM(bert).embed("text")
    with pytest.raises(InvalidRequestError, match="has 3 classes"):
        LLM(bert).score("query", "document")
    with pytest.raises(ConfigError, match="cannot generate"):
        LLM(bert, runner="generate")
    with pytest.raises(ConfigError, match=r"in pooler_config.*does not embed"):
        LLM(bert, pooler_config={"task": "embed"})
    with pytest.raises(ConfigError, match="dimensions may be at most"):
        LLM(bert, convert="embed", pooler_config={"dimensions": WIDTH + 1})
