"""What /openapi.json says: a description of everything, errors as they are sent, and examples that work."""

import json
import re
from urllib.parse import quote

import httpx
import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from benchmarks.servers import running
from tests.lora.adapter_files import write_adapter
from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.support import TREADLE, copy_model, edit_json

NO_MODEL = "No model on this server can serve this route"


def operations_of(document):
    return {
        f"{method.upper()} {path}": operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def bodies_of(operation):
    if "requestBody" not in operation:
        return [None]
    return [each["value"] for each in operation["requestBody"]["content"]["application/json"]["examples"].values()]


def fields_of(schema, owner):
    for name, field in schema.get("properties", {}).items():
        yield f"{owner}.{name}", field
        yield from fields_of(field.get("items", field), f"{owner}.{name}")


def closed(schema):
    """The same schema, but it refuses a field that it does not describe."""
    if not isinstance(schema, dict):
        return schema
    inner = {name: closed(value) for name, value in schema.items()}
    return {"additionalProperties": False} | inner if "properties" in schema else inner


def check_shape(reply, operation, document):
    schema = operation["responses"]["200"]["content"][reply.headers["content-type"].partition(";")[0]]["schema"]
    if schema != {"type": "string"}:
        name = schema["$ref"].rpartition("/")[2]
        jsonschema.validate(reply.json(), closed(document["components"]["schemas"][name]))


def send_examples(http, adapter=None):
    """From the top of the page down, as a reader would. Gives the statuses of each route, and whether it warns."""
    results, response_id = {}, "none"
    document = http.get("/openapi.json").json()
    for route, operation in operations_of(document).items():
        method, path = route.split()
        values = {each["name"]: each.get("example", response_id) for each in operation.get("parameters", [])}
        query = {name: value for name, value in values.items() if f"{{{name}}}" not in path}
        url = path.format_map({name: quote(value, safe="") for name, value in values.items()})
        statuses = set()
        for body in bodies_of(operation):
            if "lora_path" in (body or {}):
                body["lora_path"] = str(adapter)
            reply = http.request(method, url, params=query, json=body)
            statuses.add(reply.status_code)
            if reply.is_success:
                check_shape(reply, operation, document)
                assert "x-treadle-ignored" not in reply.headers
                response_id = reply.json()["id"] if route == "POST /v1/responses" else response_id
        results[route] = (statuses, NO_MODEL in operation["description"])
    return results


@pytest.fixture
def everything(serve):
    """A server with every route."""
    return serve({"enable_lora": True}, allow_runtime_lora_updating=True, api_key="sesame")


def test_every_route_field_and_parameter_is_described_in_sentences(everything):
    document = everything.http.get("/openapi.json").json()
    OpenAPI.model_validate(document)
    described = operations_of(document)
    tags = [each["name"] for each in document["tags"]]
    assert [route for route, operation in described.items() if operation.get("tags", [""])[0] not in tags] == []
    for route, operation in operations_of(document).items():
        described |= {f"{route}({each['name']})": each for each in operation.get("parameters", [])}
    for name, schema in document["components"]["schemas"].items():
        described |= {name: schema, **dict(fields_of(schema, name))}
    assert {"Thinking.budget_tokens", "Error.error.param", "GET /tokenizer_info(model)"} <= described.keys()
    is_sentence = re.compile(r"[A-Z`*].* .*\.", re.DOTALL).fullmatch
    assert [name for name, each in described.items() if not is_sentence(each.get("description", ""))] == []


def test_errors_have_the_shape_that_is_described(everything):
    document = everything.http.get("/openapi.json").json()
    assert not re.search('"422"|ValidationError', json.dumps(document))
    for route, operation in operations_of(document).items():
        if route == "GET /health":
            assert operation["security"] == []
            continue
        method, path = route.split()
        replies = [everything.http.request(method, path, headers={"Authorization": "Bearer wrong"})]
        if "requestBody" in operation:
            replies.append(everything.http.post(path, json={"model": 1, "lora_name": 1}))
        content = operation["responses"]["4XX"]["content"]["application/json"]
        schema = content["schema"] | {"components": document["components"]}
        assert all(reply.is_client_error for reply in replies)
        for body in (content["example"], *(reply.json() for reply in replies)):
            jsonschema.validate(body, schema)


def test_a_tool_call_has_the_shape_that_is_described(scripted):
    server = scripted()
    server.says = 'Wait.<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    document = server.http.get("/openapi.json").json()
    tool, messages = {"name": "now", "parameters": {"type": "object"}}, [{"role": "user", "content": "When?"}]
    for path, body in {
        "/v1/chat/completions": {"messages": messages, "tools": [{"type": "function", "function": tool}]},
        "/v1/responses": {"input": messages, "tools": [{"type": "function", **tool}]},
        "/v1/messages": {"messages": messages, "tools": [{"name": "now", "input_schema": {"type": "object"}}]},
    }.items():
        reply = server.http.post(path, json=body)
        assert re.search('"(tool_calls|function_call|tool_use)"', reply.text)
        check_shape(reply, document["paths"][path]["post"], document)


def test_only_a_server_with_a_key_asks_for_one(everything, serve):
    assert everything.http.get("/openapi.json").json()["security"] == [{"bearer": []}, {"x-api-key": []}]
    assert "security" not in serve().http.get("/openapi.json").json()


def test_an_adapter_can_be_loaded_and_unloaded_by_the_examples(everything, tiny_folder, tmp_path):
    results = send_examples(everything.http, write_adapter(tmp_path / "adapter", tiny_folder))
    assert results["POST /v1/load_lora_adapter"] == results["POST /v1/unload_lora_adapter"] == ({200}, False)


@pytest.fixture
def base_model(tiny_folder, tmp_path):
    folder = copy_model(tiny_folder, tmp_path)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    return folder


def test_every_example_works_on_a_server_with_a_model_of_each_kind(base_model, tiny_folder, tmp_path):
    """The first models are the wrong ones for a chat, and none is loaded when the examples are written."""
    embedder, reranker = tmp_path / "embedder", tmp_path / "reranker"
    save_tiny(embedder, "bert", "AutoModel")
    save_tiny(reranker, "bert", "AutoModelForSequenceClassification", num_labels=1)
    for folder in (embedder, reranker):
        frame_texts(folder, "<|begin|> $A <|end|>")
    command = [TREADLE, "serve", embedder, base_model, reranker, tiny_folder, "--strict-requests"]
    with running(command) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        operations = operations_of(http.get("/openapi.json").json())
        assert send_examples(http) == dict.fromkeys(operations, ({200}, False))
    assert bodies_of(operations["POST /v1/rerank"])[0]["model"] == str(reranker)


@pytest.mark.parametrize("kind", ["chat", "base", "embed"])
def test_a_route_says_so_exactly_if_no_model_can_serve_it(serve, base_model, tiny_folder, kind):
    server = serve({"convert": "embed"} if kind == "embed" else {}, base_model if kind == "base" else tiny_folder)
    results = send_examples(server.http)
    assert [route for route, (statuses, warns) in results.items() if (statuses == {200}) == warns] == []
    assert results["POST /classify"] == ({400}, True)
