import json
import subprocess
from dataclasses import fields
from pathlib import Path

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from benchmarks.servers import read_metrics
from tests.support import TREADLE
from treadle import SamplingParams
from treadle.server.protocol import ChatRequest, CompletionRequest

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PLAIN = {CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}, COMPLETE: {"prompt": "hi"}}
JSON = {"Content-Type": "application/json"}


def test_every_sampling_field_is_an_extra():
    assert {each.name for each in fields(SamplingParams)} - CompletionRequest.model_fields.keys() == {"output_kind"}


@pytest.mark.parametrize(("route", "model"), [(CHAT, ChatRequest), (COMPLETE, CompletionRequest)])
def test_null_empty_and_harmless_fields_count_as_absent(serve, route, model):
    http, plain = serve().http, PLAIN[route] | {"seed": 1}
    harmless = {"stop": [], "user": "me", "metadata": {"a": 1}, "store": False, "response_format": {"type": "text"}}
    bodies = [
        plain,
        dict.fromkeys([*model.model_fields, "unknown"]) | plain,
        plain | harmless | ({"tools": []} if route == CHAT else {}),
    ]
    contents = [*(json.dumps(body).encode() for body in bodies), b"\xef\xbb\xbf" + json.dumps(plain, indent=1).encode()]
    first, *others = (http.post(route, content=content, headers=JSON).json()["choices"] for content in contents)
    assert others == [first] * 3


MISTAKES = [
    (CHAT, {"tools": [{"type": "function"}]}, "have a name"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "a b"}}]}, "a tool's name is"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "a" * 129}}]}, "up to 128"),
    (CHAT, {"tools": [{"function": {"name": "a"}}, {"function": {"name": "a", "strict": True}}]}, "the same name"),
    (CHAT, {"tools": [{}] * 1025}, "at most 1024"),
    (CHAT, {"tool_choice": "required"}, "name one of the tools"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema with a schema"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/a"}}}}, "does not exist"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs cannot be enforced"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
    (CHAT, {"messages": []}, "at least one message"),
    (CHAT, {"messages": [{"role": "user", "content": "a"}] * 4097}, "at most 4096"),
    (CHAT, {"messages": [{"content": "hi"}]}, "messages.0.role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "takes only text"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (COMPLETE, {"temperature": "hot"}, "temperature is invalid"),
    (COMPLETE, {"stop": ["a", 1]}, "stop.1 is invalid"),
    (COMPLETE, {"prompt": ["a", "b", 5]}, "prompt.2 is invalid: Input should be a valid string"),
    (COMPLETE, {"n": 1025}, "n must be"),
    (COMPLETE, {"n": 1000, "prompt": ["a"] * 5}, "at most 4096"),
    (COMPLETE, {"num_beams": 257}, "num_beams must be"),
    (COMPLETE, {"stop": ["a"] * 257}, "at most 256"),
    (COMPLETE, {"prompt": ["a"] * 1025}, "at most 1024"),
    (COMPLETE, {"prompt": []}, "empty"),
    (COMPLETE, {"prompt": [[5], [259]]}, "outside the vocabulary"),
    (COMPLETE, {"prompt": [5] * 1025}, "1025 tokens, but the context holds 1024"),
    (COMPLETE, {"max_tokens": 1022}, "3 tokens and max_tokens=1022 exceed"),
    (COMPLETE, {"logit_bias": {"999": 1}}, "outside the vocabulary"),
    (COMPLETE, {"suffix": "end"}, "no fill-in-the-middle tokens"),
    (COMPLETE, {"best_of": 2, "n": 3}, "from n to 1024"),
    (COMPLETE, {"truncate_prompt_tokens": 0}, "must be above 0"),
]


def test_a_mistake_is_a_400_that_names_the_field_streamed_or_not(serve):
    http = serve().http
    for route, change, message in MISTAKES:
        for stream in (False, True):
            reply = http.post(route, json=PLAIN[route] | change | {"stream": stream})
            error = reply.json()["error"]
            assert (reply.status_code, error["type"], error["param"]) == (
                400,
                "invalid_request_error",
                next(iter(change)),
            )
            assert message in error["message"]
    assert http.post(COMPLETE, json=PLAIN[COMPLETE]).status_code == 200


def test_bodies_and_routes_that_cannot_be_served(serve):
    http = serve().http
    deep = b'{"prompt": "a", "metadata": ' + b"[" * 300 + b"]" * 300 + b"}"
    for content in (b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "top_p": NaN}', deep):
        assert http.post(COMPLETE, content=content, headers=JSON).json()["error"]["code"] == 400
    assert (
        "Content-Type" in http.post(COMPLETE, content=b'{"prompt": "a"}', headers={"Content-Type": "text/plain"}).text
    )
    for content in (b" " * (16 << 20) + b"1", iter([b" " * (1 << 20)] * 17)):
        assert http.post(COMPLETE, content=content, headers=JSON).json()["error"]["code"] == 413
    assert "2097152" in http.post("/tokenize", json={"prompt": "a" * ((2 << 20) + 1)}).json()["error"]["message"]
    assert "at most 4096" in http.post("/v1/responses", json={"input": [{}] * 4097}).json()["error"]["message"]
    assert [http.get(route).json()["error"]["code"] for route in ("/nothing", COMPLETE)] == [404, 405]


def test_the_key_guards_all_but_health_and_the_pages(serve):
    server = serve(api_key="sesame")
    for route in ("/v1/models", "/metrics", "/docs", "/openapi.json", "/tokenizer_info", "/health", "/"):
        assert server.http.get(route).status_code == 200
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
            assert httpx.get(server.url + route, headers=headers).status_code == (
                200 if route in ("/health", "/", "/docs") else 401
            )
    assert httpx.post(server.url + COMPLETE, json=PLAIN[COMPLETE]).json()["error"]["type"] == "authentication_error"


def test_cors_is_only_for_the_origins_asked_for(serve):
    def allowed(server, origin):
        reply = httpx.options(server.url + CHAT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
        return reply.headers.get("access-control-allow-origin")

    asked = serve(api_key="k", allowed_origins=["http://app.test"])
    assert (allowed(asked, "http://app.test"), allowed(asked, "http://other.test")) == ("http://app.test", None)
    assert allowed(serve(), "http://app.test") is None


def test_the_servers_template_and_variables_apply_and_user_text_stays_text(serve):
    server = serve(
        chat_template="{{ a }}{{ b }}{{ messages[0].role }}{{ messages[0].content }}",
        chat_template_kwargs={"a": 1, "b": 2},
    )
    body = {"messages": [{"role": "developer", "content": "{{ a }}"}], "chat_template_kwargs": {"b": 3}}
    assert (
        server.engine.get_tokenizer().decode(server.http.post("/tokenize", json=body).json()["tokens"])
        == "13system{{ a }}"
    )


def test_metrics_count_what_happened(serve):
    server = serve()
    for _ in range(2):
        server.http.post(COMPLETE, json={"prompt": [5] * 40, "max_tokens": 6, "ignore_eos": True})
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 12,
        "prefix_cache_hits_total": 32,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 10,
        "request_success_total": 2,
        "num_requests_running": 0,
        "kv_cache_usage_perc": 0,
    }
    assert read_metrics(server.url).items() >= expected.items()


def test_the_fingerprint_follows_the_weights_and_formats(serve):
    servers = serve(), serve({"num_threads": 1}), serve({"quantization": "q8"})
    first, same, other = (
        each.http.post(COMPLETE, json=PLAIN[COMPLETE]).json()["system_fingerprint"] for each in servers
    )
    assert first == same != other


def test_schemathesis_finds_no_server_error(serve, tmp_path):
    server = serve({"max_model_len": 256})
    options = ["--checks", "not_a_server_error", "--max-examples", "20", "--seed", "1", "--phases", "coverage,fuzzing"]
    command = [Path(TREADLE).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", [CHAT, COMPLETE])
def test_generated_fields_on_a_valid_request_give_no_server_error(serve, route):
    """A wholly generated body is refused for its first wrong field, and so never reaches the engine."""
    server = serve({"max_model_len": 64})
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[route]["POST"]

    @given(operation.as_strategy())
    @settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    def check(case):
        for name, value in case.body.items():
            assert server.http.post(route, json=PLAIN[route] | {name: value}).status_code < 500

    check()
    assert server.engine.stats.num_generated_tokens > 100
