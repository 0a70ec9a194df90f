"""Real clients against `treadle serve`, with a real embedder and a real reranker."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import cohere
import httpx
import numpy as np
import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings

from benchmarks.servers import read_metrics, running
from tests.support import TREADLE, run_cli
from treadle import PoolingParams

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
IGNORED = "x-treadle-ignored"
QUERY = "What is a loom for?"
DOCUMENTS = ["Paris is in France.", "A loom is a device that is used to weave cloth.", "", "織機は布を織る。 🧵"]
LONG = "The weft goes over and under the warp. " * 100


@pytest.fixture(scope="module")
def embedder(real):
    return real(EMBEDDER, "native")


@pytest.fixture(scope="module")
def reranker(real):
    return real(RERANKER, "native")


def served(model):
    command = [TREADLE, "serve", model, "--dtype", "float32", "--served-model-name", "local"]
    with running(command) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        http.url = server.url
        yield http


@pytest.fixture(scope="module")
def embedding(embedder):
    yield from served(EMBEDDER)


@pytest.fixture(scope="module")
def reranking(reranker):
    yield from served(RERANKER)


@pytest.fixture
def sdk(embedding):
    with openai.OpenAI(base_url=f"{embedding.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def vectors(llm, texts, **params):
    return [each.outputs.embedding for each in llm.embed(texts, pooling_params=PoolingParams(**params), use_tqdm=False)]


def scores(llm, queries, documents, **options):
    return [each.outputs.score for each in llm.score(queries, documents, use_tqdm=False, **options)]


def ranked(values):
    return sorted(enumerate(values), key=lambda each: -each[1])


def embedded(sdk, given, **fields):
    return [each.embedding for each in sdk.embeddings.create(model="local", input=given, **fields).data]


def test_openais_sdk_gets_the_vectors_of_python_for_every_form_of_input(sdk, embedder):
    expected = vectors(embedder, DOCUMENTS)
    all_ids = [embedder.get_tokenizer().encode(text) for text in DOCUMENTS]
    # Left to itself, the SDK asks for base64.
    for form in ({}, {"encoding_format": "float"}):
        assert embedded(sdk, DOCUMENTS, **form) == embedded(sdk, all_ids, **form) == expected
        assert embedded(sdk, DOCUMENTS[0], **form) == embedded(sdk, all_ids[0], **form) == expected[:1]
    (packed,) = embedded(sdk, DOCUMENTS[0], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == expected[0]
    assert embedded(sdk, DOCUMENTS, dimensions=32) == vectors(embedder, DOCUMENTS, dimensions=32)

    reply = sdk.embeddings.create(model="local", input=DOCUMENTS, encoding_format="float")
    openai.types.CreateEmbeddingResponse.model_validate(reply.to_dict())
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, all_ids))


def test_a_vector_is_the_same_among_concurrent_clients(sdk, embedder):
    texts = [f"{number} threads" for number in range(300)]
    calls = [texts, [LONG, QUERY], *([text] for text in texts[:20]), texts[::-1]]
    alone = dict(zip([*texts, LONG, QUERY], vectors(embedder, [*texts, LONG, QUERY]), strict=True))
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(lambda call: embedded(sdk, call), calls)) == [list(map(alone.get, c)) for c in calls]


def test_langchain_is_served_or_told_what_to_set(embedding, embedder, monkeypatch):
    options = {"model": "local", "base_url": f"{embedding.url}/v1", "api_key": "none", "max_retries": 0}
    client = OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
    assert client.embed_documents(DOCUMENTS) == vectors(embedder, DOCUMENTS)
    assert [client.embed_query(QUERY)] == vectors(embedder, [QUERY])

    # tiktoken would download its vocabulary. These two stand in for its common words and its rare ones.
    for first_id, complaint in ((1000, "lack the special tokens"), (90_000, "outside this model's vocabulary")):
        ranks = {bytes([byte]): first_id + byte for byte in range(256)}
        encoding = tiktoken.Encoding("bytes", pat_str=r".", mergeable_ranks=ranks, special_tokens={})
        monkeypatch.setattr(tiktoken, "get_encoding", lambda name, encoding=encoding: encoding)
        with pytest.raises(openai.BadRequestError, match=f"{complaint}.*check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**options).embed_query(QUERY)


def test_ids_without_special_tokens_are_read_on_request(sdk, embedder):
    bare = embedder.get_tokenizer().encode(QUERY, add_special_tokens=False)
    expected = vectors(embedder, [{"prompt_token_ids": bare}])
    assert embedded(sdk, bare, extra_body={"add_special_tokens": False}) == expected


def test_a_cut_is_told_for_each_text_and_in_the_header(embedding, embedder):
    for fields in ({}, {"truncate_prompt_tokens": 12}):
        reply = embedding.post("/v1/embeddings", json={"input": [QUERY, LONG], **fields})
        assert [each["truncated"] for each in reply.json()["data"]] == [False, True]
        assert [each["embedding"] for each in reply.json()["data"]] == vectors(embedder, [QUERY, LONG], **fields)
        assert reply.headers[IGNORED] == "input.truncated"
    assert IGNORED not in embedding.post("/v1/embeddings", json={"input": QUERY}).headers
    error = embedding.post("/v1/embeddings", json={"input": [QUERY, LONG], "truncate": "NONE"}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "input.1" in error["message"]


def test_coheres_sdks(reranking, reranker):
    expected = ranked(scores(reranker, QUERY, DOCUMENTS))
    assert expected[0][0] == 1
    options = {"api_key": "none", "base_url": reranking.url}
    with cohere.Client(**options) as first, cohere.ClientV2(**options) as second:
        for client in (first, second):
            reply = client.rerank(model="local", query=QUERY, documents=DOCUMENTS, top_n=3)
            assert [(each.index, each.relevance_score) for each in reply.results] == expected[:3]
            assert reply.meta.tokens.input_tokens == reply.usage["total_tokens"] > 0

        objects = [{"title": "Paris", "body": "A city.", "id": "a"}, {"body": "They weave.", "title": "Looms"}]
        reply = first.rerank(query=QUERY, documents=objects, rank_fields=["title", "body"], return_documents=True)
        texts = ["title: Paris\nbody: A city.", "title: Looms\nbody: They weave."]
        assert [(each.index, each.relevance_score) for each in reply.results] == ranked(scores(reranker, QUERY, texts))
        assert (reply.results[1].document.id, reply.results[1].document.text) == ("a", texts[0])

        reply = second.rerank(model="local", query=QUERY, documents=[LONG, "A loom."], max_tokens_per_doc=5)
        kept = ["The weft goes over", "A loom."]
        assert [(each.index, each.relevance_score) for each in reply.results] == ranked(scores(reranker, QUERY, kept))
        assert {each.index: each.truncated for each in reply.results} == {0: True, 1: False}
        # This is Cohere's default, and more than the model takes.
        (result,) = second.rerank(model="local", query=QUERY, documents=[LONG], max_tokens_per_doc=4096).results
        assert [result.relevance_score] == scores(reranker, QUERY, LONG, truncate_prompt_tokens=-1)

        with pytest.raises(cohere.BadRequestError, match="relevant_spans is not supported"):
            second.rerank(model="local", query=QUERY, documents=DOCUMENTS, relevant_spans={"mode": "enabled"})


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_jinas_request(reranking, reranker, route):
    body = {"model": "local", "query": QUERY, "documents": [DOCUMENTS[0], {"text": DOCUMENTS[1]}], "top_n": 1}
    reply = reranking.post(route, json=body | {"return_documents": True})
    (score,) = scores(reranker, QUERY, DOCUMENTS[1])
    best = {"index": 1, "relevance_score": score, "truncated": False}
    assert reply.json()["results"] == [best | {"document": {"text": DOCUMENTS[1]}}]
    assert IGNORED not in reply.headers
    assert reranking.post(route, json=body | {"return_documents": False}).json()["results"] == [best]
    assert reranking.post(route, json=body | {"documents": []}).json()["results"] == []


@pytest.mark.parametrize(
    "names", [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]
)
def test_scores_under_each_of_vllms_names(reranking, reranker, embedding, embedder, names):
    for http, llm, route in ((reranking, reranker, "/score"), (embedding, embedder, "/v1/score")):
        for sides in ((QUERY, DOCUMENTS[0]), (QUERY, DOCUMENTS), (DOCUMENTS[::-1], DOCUMENTS)):
            reply = http.post(route, json=dict(zip(names, sides, strict=True)) | {"unknown": 1})
            assert [each["score"] for each in reply.json()["data"]] == scores(llm, *sides)
            assert reply.headers[IGNORED] == "unknown"


def test_the_two_sides_have_their_own_limits(reranking, reranker, embedding, embedder):
    body = {"queries": QUERY, "documents": DOCUMENTS[:2], "max_tokens_per_query": 3, "max_tokens_per_doc": 2}
    for http, llm in ((reranking, reranker), (embedding, embedder)):
        reply = http.post("/score", json=body)
        assert [each["score"] for each in reply.json()["data"]] == scores(llm, "What is a", ["Paris is", "A lo"])
        assert reply.headers[IGNORED] == "documents.truncated"


def test_the_other_routes_of_an_embedder(embedding, embedder):
    ids = embedding.post("/tokenize", json={"prompt": QUERY}).json()["tokens"]
    assert ids == embedder.get_tokenizer().encode(QUERY)
    assert embedding.get("/v1/models").json()["data"][0]["routes"] == ["/v1/embeddings", "/v1/rerank", "/score"]
    assert "`local` answers on /v1/embeddings" in embedding.get("/openapi.json").text

    before = read_metrics(embedding.url)
    embedding.post("/v1/embeddings", json={"input": [QUERY, QUERY]})
    added = {name: value - before.get(name, 0) for name, value in read_metrics(embedding.url).items()}
    assert (added["prompt_tokens_total"], added["request_success_total"]) == (2 * len(ids), 2)
    assert added["e2e_request_latency_seconds_count"] == 2


def test_run_batch_answers_as_the_server_does(embedding, reranking, tmp_path):
    pairs = {"query": QUERY, "documents": DOCUMENTS}
    bodies = dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"), pairs)
    bodies |= {
        "/v1/embeddings": {"input": DOCUMENTS},
        "/classify": {"input": QUERY},
        "/v1/completions": {"prompt": "a"},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    for number, (model, http) in enumerate(((EMBEDDER, embedding), (RERANKER, reranking))):
        output = tmp_path / f"{number}.jsonl"
        # A seed is for generation, and a strict server would refuse it here.
        flags = ("--model", model, "--dtype", "float32", "--seed", 1, "--strict-requests")
        run = run_cli("run-batch", "-i", tmp_path / "in.jsonl", "-o", output, *flags)
        assert run.stderr.endswith("6 answered, 2 error\n"), run.stderr
        for result in map(json.loads, output.read_text().splitlines()):
            expected = http.post(result["custom_id"], json=bodies[result["custom_id"]]).json()
            actual = result["response"]["body"] or result["error"]
            for name in ("data", "results", "usage", "error"):
                assert actual.get(name) == expected.get(name)
