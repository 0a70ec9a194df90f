"""The pooling routes on tiny models: refusals, limits, fairness and shutdown."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from tests.pooling.test_pairs import FOR_CHATS, FOR_PAIRS, save_reranker
from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.server import conftest as servers
from tests.support import copy_model, edit_tensors, wait_until
from treadle import LLM, PoolingParams

serve = servers.serve

EMBED, RERANK, SCORE, CLASSIFY = "/v1/embeddings", "/v1/rerank", "/score", "/classify"
PAIRS = {"query": "a", "documents": ["b", "c"]}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
PLAIN = {EMBED: {"input": "a"}, RERANK: PAIRS, SCORE: {"queries": "a", "documents": "b"}, CLASSIFY: {"input": "a"}}
GENERATING = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
}
AS_EMBEDDER = {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}
IGNORED = "x-treadle-ignored"
MANY = [f"the text of number {number}" for number in range(2048)]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-classifier")
    save_tiny(folder, "bert", "AutoModelForSequenceClassification", id2label={0: "warp", 1: "weft", 2: "reed"})
    frame_texts(folder, "<|begin|> $A <|end|>")
    return folder


@pytest.fixture
def embedding(serve, classifier):
    return lambda **server_settings: serve(AS_EMBEDDER, classifier, **server_settings)


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def test_classes_have_the_probabilities_of_python_and_their_label(serve, classifier):
    http, llm, texts = serve(model=classifier).http, LLM(classifier), ["a", "the loom", "天気", "?" * 30]
    for fields in ({}, {"use_activation": False}):
        expected = [each.outputs.probs for each in llm.classify(texts, pooling_params=PoolingParams(**fields))]
        assert http.post(CLASSIFY, json={"input": texts, **fields}).json()["data"] == [
            {
                "index": index,
                "label": ("warp", "weft", "reed")[probs.index(max(probs))],
                "probs": probs,
                "num_classes": 3,
                "truncated": False,
            }
            for index, probs in enumerate(expected)
        ]


def test_a_model_says_what_it_cannot_do(serve, embedding, classifier):
    generator, embedder, classifying = serve().http, embedding().http, serve(model=classifier).http
    for route, body in GENERATING.items():
        assert "this model embeds, and does not generate" in refusal(embedder.post(route, json=body))
        assert "does not generate" in refusal(classifying.post(route, json=body | {"stream": True}))
    for route, body in PLAIN.items():
        assert "this model generates text" in refusal(generator.post(route, json=body))
    assert "no head for classifying" in refusal(embedder.post(CLASSIFY, json=PLAIN[CLASSIFY]))
    assert "does not embed" in refusal(classifying.post(EMBED, json=PLAIN[EMBED]))
    assert "has 3 classes" in refusal(classifying.post(RERANK, json=PAIRS))
    assert classifying.get("/v1/models").json()["data"][0]["routes"] == [CLASSIFY]


def test_mistakes_are_refused_by_name(embedding):
    server = embedding()
    for route, fields, complaint in [
        (EMBED, {"input": []}, "input is an empty list"),
        (EMBED, {"input": [[]]}, "input.0 has no ids"),
        (EMBED, {"input": ["a", 1]}, "input.1 is invalid"),
        (EMBED, {"input": [{"text": "a"}, {"image": "b"}]}, "input may have objects with a text, and with nothing"),
        (EMBED, {"input": [-1]}, "outside this model's vocabulary"),
        (EMBED, {"input": ["a", "b" * 5000]}, "in input.1, the text has about"),
        (EMBED, {"input": [""] * 10_001}, "at most 10000"),
        (EMBED, {"dimensions": 73}, "at most 72"),
        (EMBED, {"dimensions": 0}, "dimensions must be at least 1"),
        (EMBED, {"dimension": 8}, "did you mean dimensions"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format is invalid"),
        (EMBED, {"embed_dtype": "float16"}, "embed_dtype is not supported"),
        (EMBED, {"truncation_side": "left"}, "truncation_side is not supported"),
        (EMBED, {"truncate": "START"}, "truncate must be true, false, END or NONE"),
        (EMBED, {"late_chunking": True}, "late_chunking is not supported"),
        (EMBED, {"encoding_type": "ubinary"}, "encoding_format is invalid"),
        (EMBED, {"precision": "int8"}, "precision is not supported"),
        (EMBED, {"embd_normalize": 1}, "embd_normalize is not supported"),
        (EMBED, {"add_special_tokens": False}, "needs token ids"),
        (EMBED, {"prompt_name": "query"}, "no prompt named 'query'"),
        (RERANK, {"documents": ["a", {"image": "x"}]}, "documents.1 has no 'text' field"),
        (RERANK, {"documents": ["a", "b" * 5000]}, "in documents.1, the text has about"),
        (RERANK, {"documents": [""] * 10_001}, "at most 10000"),
        (RERANK, {"query": "b" * 5000}, "in query.0, the text has about"),
        (RERANK, {"documents": ["b" * 5000], "max_tokens_per_query": 9, "truncate": False}, "the text has about"),
        (RERANK, {"instruct": "Find looms"}, "takes no instruction"),
        (RERANK, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (SCORE, {"queries": ["a", "b"]}, "2 queries and 1 documents"),
    ]:
        assert complaint in refusal(server.http.post(route, json=PLAIN[route] | fields))
    assert "not served here" in refusal(server.http.post(EMBED, json={"input": "a", "model": "other"}), 404)
    assert not server.engine.core.num_unfinished


def test_other_servers_fields_are_read_or_reported_unless_the_server_is_strict(embedding):
    liberal, strict = embedding().http, embedding(strict_requests=True).http
    long = {"input": "a" * 5000}
    titled = {"documents": [{"a": "x"}, {"b": "y"}], "rank_fields": ["a", "b"]}
    for route, theirs, ours, ignored in [
        (EMBED, {"output_dimension": 8, "normalized": False}, {"dimensions": 8, "use_activation": False}, None),
        (EMBED, {"truncate_dim": 8, "normalize_embeddings": False}, {"dimensions": 8, "use_activation": False}, None),
        (EMBED, long | {"truncation": True}, long | {"truncate_prompt_tokens": -1}, "input.truncated"),
        (EMBED, {"keep_alive": 1, "late_chunking": False, "user": "me"}, {}, "keep_alive, late_chunking"),
        (EMBED, {"input_type": "query"}, {}, "input_type"),
        (RERANK, {"top_k": 1}, {"top_n": 1}, None),
        (RERANK, {"max_chunks_per_doc": 10}, {}, "max_chunks_per_doc"),
        (RERANK, {"priority": 5}, {}, "priority"),
        (RERANK, titled | {"rank_fields": ["a", "b", "typo"]}, titled, "rank_fields.typo"),
    ]:
        reply, expected = liberal.post(route, json=PLAIN[route] | theirs), strict.post(route, json=PLAIN[route] | ours)
        results = "data" if route == EMBED else "results"
        assert reply.json()[results] == expected.json()[results]
        assert reply.headers.get(IGNORED) == ignored
        refusal(strict.post(route, json=PLAIN[route] | theirs))


def test_an_image_beside_a_text_is_reported_and_any_document_comes_back_as_json(embedding):
    body = b'{"query": {"text": "a", "image": "x"}, "documents": [{"text": "b", "image": "y", "size": 1e999}]}'
    reply = embedding().http.post(RERANK, content=body, headers={"content-type": "application/json"})
    assert reply.headers[IGNORED] == "documents.image, query.image"
    assert reply.json()["results"][0]["document"] == {"text": "b", "image": "y", "size": None}


def test_jinas_objects_are_read_as_their_texts(embedding):
    http = embedding().http
    theirs, ours = (http.post(EMBED, json={"input": each}).json() for each in ([{"text": "a"}, "b"], ["a", "b"]))
    assert theirs["data"] == ours["data"]


def test_sentence_transformers_prompts_and_length(serve, tmp_path):
    save_tiny(tmp_path, "bert")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 32},
        "config_sentence_transformers.json": {"prompts": {"query": "Q: ", "passage": "P: ", "Clustering": "C: "}},
    }
    (tmp_path / "1_Pooling").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    http = serve(model=tmp_path, strict_requests=True).http

    def embed(text, **fields):
        return http.post(EMBED, json={"input": text, **fields})

    for prefix, kinds in {
        "Q: ": ("query", "search_query", "retrieval.query"),
        "P: ": ("document", "passage", "RETRIEVAL_DOCUMENT"),
        "C: ": ("clustering",),
    }.items():
        for kind in kinds:
            assert embed("a", input_type=kind).json()["data"] == embed(prefix + "a").json()["data"]
    assert embed("a", prompt_name="passage").json()["data"] == embed("P: a").json()["data"]
    assert "this model has 'query', 'document'" in refusal(embed("a", input_type="qeury"))
    # A strict server cuts nothing unasked.
    assert "maximum context length is 32" in refusal(embed("a" * 40))
    assert embed("a" * 40, truncate=True).json()["usage"]["prompt_tokens"] == 32


@pytest.mark.parametrize("template", [None, FOR_PAIRS], ids=["own", "given"])
def test_a_decoder_reranks_with_an_instruction_and_the_servers_template(serve, tmp_path, template):
    save_reranker(tmp_path, FOR_CHATS)
    http = serve({"convert": "classify"}, tmp_path, chat_template=template).http
    (expected,) = LLM(tmp_path, convert="classify").score("a", "b", instruction="Find looms", chat_template=template)
    for fields in ({"instruction": "Find looms"}, {"chat_template_kwargs": {"instruction": "Find looms"}}):
        assert http.post(SCORE, json=PLAIN[SCORE] | fields).json()["data"][0]["score"] == expected.outputs.score
    assert "not supported" in refusal(http.post(SCORE, json=PLAIN[SCORE] | {"chat_template_kwargs": {"other": 1}}))


def test_a_reply_that_would_be_too_large_is_refused_before_any_work(embedding):
    server = embedding(max_reply_bytes=100_000)
    texts = {"input": ["a"] * 100}
    assert 'encoding_format="base64"' in refusal(server.http.post(EMBED, json=texts))
    documents = {"query": "a", "documents": ["b" * 300] * 300}
    assert "return_documents=false" in refusal(server.http.post(RERANK, json=documents))
    assert server.engine.stats.num_steps == 0
    for route, body in [
        (EMBED, texts | {"encoding_format": "base64"}),
        (EMBED, texts | {"dimensions": 40}),
        (RERANK, documents | {"top_n": 200}),
    ]:
        assert 40_000 < len(server.http.post(route, json=body).content) < 100_000


def test_a_result_that_is_not_finite_is_an_error(serve, classifier, tmp_path):
    folder = copy_model(classifier, tmp_path)
    edit_tensors(folder / "model.safetensors", lambda all_: all_ | {"classifier.bias": all_["classifier.bias"] / 0})
    reply = serve(model=folder).http.post(CLASSIFY, json={"input": "a", "use_activation": False})
    assert "input.0 is not finite" in refusal(reply, 500)


def test_a_large_call_is_tokenised_as_it_goes_and_a_query_passes_it(embedding, classifier):
    server = embedding()
    front_end, core, threads = server.engine.front_end.pooling, server.engine.core, []
    make_request = front_end._make_request
    front_end._make_request = lambda *given: threads.append(threading.current_thread()) or make_request(*given)
    server.gate.closed = True
    with ThreadPoolExecutor(2) as clients:
        large = clients.submit(server.http.post, EMBED, json={"input": MANY})
        for _ in range(10):
            server.gate.allow_a_step()
        wait_until(lambda: server.gate.waiting)
        assert len(threads) < len(MANY) / 2
        assert server.thread not in threads

        # Its client's bad text, after many good ones, is no concern of the others'.
        bad = server.http.post(EMBED, json={"input": [*MANY[:150], "b" * 5000]})
        assert "input.150" in refusal(bad)

        query = clients.submit(server.http.post, EMBED, json={"input": "a"})
        wait_until(lambda: any(len(task.request.prompt_token_ids) == 3 for task in list(core.scheduler.waiting)))
        # The step that was under way, and its own.
        for _ in range(2):
            server.gate.allow_a_step()
        assert query.result(timeout=30).status_code == 200
        assert not large.done()
        server.gate.open()
        served = [each["embedding"] for each in large.result().json()["data"]]
    assert served == [each.outputs.embedding for each in LLM(classifier, **AS_EMBEDDER).embed(MANY, use_tqdm=False)]


def test_a_client_that_leaves_takes_its_work_with_it(embedding):
    server = embedding()
    server.gate.closed = True
    body = json.dumps({"input": MANY}).encode()
    head = f"POST {EMBED} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + b"\r\n\r\n" + body)
        wait_until(lambda: server.gate.waiting)
    wait_until(lambda: not server.engine.core.num_unfinished)
    server.gate.open()
    assert server.http.post(EMBED, json={"input": "a"}).status_code == 200
    assert server.engine.stats.num_steps == 2


def test_the_queue_is_bounded_and_large_calls_share_it(embedding):
    server = embedding(max_pending_requests=33)
    core = server.engine.core
    server.gate.closed = True
    with ThreadPoolExecutor(2) as clients:
        calls = [clients.submit(server.http.post, EMBED, json={"input": ["a"] * 100}) for _ in range(2)]
        wait_until(lambda: core.num_unfinished == 200)
        assert "queue is full" in refusal(server.http.post(EMBED, json={"input": "a"}), 429)
        server.gate.open()
        assert [len(call.result().json()["data"]) for call in calls] == [100, 100]


@pytest.mark.parametrize(("seconds", "status"), [(60, 200), (0, 503)])
def test_a_shutdown_lets_a_call_finish_while_it_has_time(embedding, seconds, status):
    server = embedding(shutdown_timeout=seconds)
    server.gate.closed = True
    with ThreadPoolExecutor(2) as clients:
        call = clients.submit(server.http.post, EMBED, json={"input": MANY[:500]})
        wait_until(lambda: server.gate.waiting)
        clients.submit(server.stop)
        wait_until(lambda: server.service.state.is_draining)
        if seconds:
            server.gate.open()
        assert call.result().status_code == status


@pytest.mark.slow
@pytest.mark.parametrize("route", [EMBED, RERANK, SCORE])
def test_generated_fields_on_a_valid_request_give_no_server_error(embedding, route):
    server = embedding()
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[route]["POST"]

    @given(operation.as_strategy())
    @settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    def check(case):
        for name, value in case.body.items():
            assert server.http.post(route, json=PLAIN[route] | {name: value}).status_code < 500

    check()
    assert server.engine.stats.num_steps > 20
