"""Adapters as a server's models, and the routes that load and unload them."""

import contextlib
import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import running
from tests.lora.adapter_files import CONFIG, WEIGHTS, lora_request, write_adapter
from tests.server import conftest as servers
from tests.support import TREADLE, greedy, wait_until
from treadle import LLM, ConfigError, EngineArgs, InvalidRequestError
from treadle.checkpoint import adapters as adapter_reading
from treadle.checkpoint.hub.client import HubClient
from treadle.server.lora import routes
from treadle.server.lora.modules import LoraModule, environment_allows_updating, parse_lora_modules
from treadle.server.settings import ServerSettings

serve = servers.serve

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROMPT, CHAT = "A loom is", [{"role": "user", "content": "Name a fabric."}]
LENGTH = 12
VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


@pytest.fixture
def paths(tmp_path, tiny_folder):
    return {
        name: write_adapter(tmp_path / name, tiny_folder, seed=seed, spread=0.3)
        for seed, name in enumerate(["warp", "weft"])
    }


@pytest.fixture
def expected(tiny, paths):
    """The log-probabilities that `LLM` gives for the prompt's answer, by model."""
    loras = [None, *map(lora_request, paths.values())]
    results = tiny(enable_lora=True).generate([PROMPT] * 3, greedy(LENGTH, logprobs=0), lora_request=loras)
    answers = [each.outputs[0] for each in results]
    logprobs = [[own[token].logprob for token, own in zip(x.token_ids, x.logprobs, strict=True)] for x in answers]
    assert len(set(map(tuple, logprobs))) == 3
    return dict(zip(["tiny", *paths], logprobs, strict=True))


@pytest.fixture
def start(serve, paths):
    def start(engine_args=None, names=paths, **settings):
        modules = [LoraModule(name, str(paths[name])) for name in names]
        return serve({"enable_lora": True} | (engine_args or {}), lora_modules=modules, **settings)

    return start


@pytest.fixture
def readers(monkeypatch):
    """The name of the thread of each reading of an adapter."""
    names, read = [], adapter_reading.read_adapter

    def noted_read(*arguments):
        names.append(threading.current_thread().name)
        return read(*arguments)

    monkeypatch.setattr(adapter_reading, "read_adapter", noted_read)
    return names


def complete(http, model):
    body = {"model": model, "prompt": PROMPT, "temperature": 0, "max_tokens": LENGTH, "logprobs": 0}
    return http.post("/v1/completions", json=body)


def answer(http, model):
    return complete(http, model).raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]


def load(http, name, path, **fields):
    return http.post(LOAD, json={"lora_name": name, "lora_path": str(path), **fields})


def refusal(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def cards(http):
    return [(each["id"], each["root"], each["parent"]) for each in http.get("/v1/models").json()["data"]]


def test_the_command_serves_adapters_in_each_of_vllms_spellings(tiny_folder, paths, expected, monkeypatch):
    monkeypatch.setenv(VARIABLE, "True")
    base, warp, weft = map(str, [tiny_folder, *paths.values()])
    as_json = json.dumps({"name": "org/json", "path": weft, "base_model_name": "tiny"})
    flags = ["--lora-modules", f"warp={warp}", as_json, "--lora_modules", f"weft={weft}"]
    names = ["--served-model-name", base, "--served-model-name", "tiny"]
    with running([TREADLE, "serve", base, *flags, *names]) as server, httpx.Client(base_url=server.url) as http:
        adapters = [("warp", warp, base), ("org/json", weft, "tiny"), ("weft", weft, base)]
        assert cards(http) == [(base, base, None), ("tiny", base, None), *adapters]
        assert http.get("/v1/models/org/json").json()["parent"] == "tiny"
        assert {name: answer(http, name) for name in expected} == expected
        assert load(http, "later", warp).text == "Success: LoRA adapter 'later' added successfully."


def test_every_route_that_generates_answers_as_llm_does(start, tiny, paths):
    server, llm = start(), tiny(enable_lora=True)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    texts, fingerprints = set(), set()
    for name, lora in [("tiny", None), *((name, lora_request(path)) for name, path in paths.items())]:
        asked = {"model": name, "extra_body": {"temperature": 0}}
        completion = client.completions.create(prompt=[PROMPT] * 2, max_tokens=LENGTH, **asked)
        continued = llm.generate(PROMPT, greedy(LENGTH), lora_request=lora)[0].outputs[0].text
        assert [each.text for each in completion.choices] == [continued] * 2
        chat = client.chat.completions.create(messages=CHAT, max_tokens=LENGTH, **asked)
        chunks = list(client.chat.completions.create(messages=CHAT, max_tokens=LENGTH, stream=True, **asked))
        response = client.responses.create(input=CHAT, max_output_tokens=LENGTH, **asked)
        message = claude.messages.create(messages=CHAT, max_tokens=LENGTH, **asked)
        streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
        text = llm.chat(CHAT, greedy(LENGTH), lora_request=lora)[0].outputs[0].text
        assert {chat.choices[0].message.content, streamed, response.output_text, message.content[0].text} == {text}
        assert {each.model for each in (completion, chat, *chunks, response, message)} == {name}
        assert claude.messages.count_tokens(model=name, messages=CHAT).input_tokens == chat.usage.prompt_tokens
        assert server.http.post("/tokenize", json={"model": name, "messages": CHAT}).json()["count"] > 0
        texts.add(text)
        fingerprints.add(chat.system_fingerprint)
    assert len(texts) == len(fingerprints - {None}) == 3
    # With the base under a name of its own, no path is shown.
    assert cards(server.http) == [("tiny", "tiny", None), ("warp", "warp", "tiny"), ("weft", "weft", "tiny")]
    client.close()
    claude.close()


def test_pooling_routes_take_an_adapter_and_read_it_again_off_the_loop(start, tiny_folder, paths, readers):
    server = start({"convert": "embed", "max_loras": 1})
    del readers[:]
    vectors = {}
    for name in ["tiny", *paths]:
        reply = server.http.post("/v1/embeddings", json={"model": name, "input": PROMPT}).json()
        vectors[reply["model"]] = reply["data"][0]["embedding"]
    ranking = server.http.post("/v1/rerank", json={"model": "warp", "query": "a", "documents": ["b"] * 9}).json()
    assert len(readers) >= 2
    assert server.thread.name not in readers
    llm, loras = LLM(tiny_folder, convert="embed", enable_lora=True), [None, *map(lora_request, paths.values())]
    assert list(vectors) == ["tiny", *paths]
    assert list(vectors.values()) == [each.outputs.embedding for each in llm.embed([PROMPT] * 3, lora_request=loras)]
    assert vectors["tiny"] != vectors["warp"]
    (score,) = llm.score("a", "b", lora_request=loras[1])
    assert {each["relevance_score"] for each in ranking["results"]} == {score.outputs.score}


def test_a_mistyped_name_never_gets_the_base(start):
    http = start().http
    body = {"model": "wrap", "messages": CHAT, "max_tokens": 1}
    for route in ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"):
        assert refusal(http.post(route, json=body), 404).endswith("this server has tiny, warp, weft")
    refusal(complete(http, "wrap"), 404)
    refusal(http.post("/v1/responses", json={"model": "wrap", "input": "a"}), 404)
    refusal(http.get("/v1/models/wrap"), 404)
    for adapters in ({"lora_modules": [LoraModule("a", "b")]}, {"allow_runtime_lora_updating": True}):
        with pytest.raises(ConfigError, match="--allow-any-model-name cannot go with adapters"):
            ServerSettings(["tiny"], allow_any_model_name=True, **adapters)


def test_a_name_keeps_its_content_and_is_refused_once_that_is_lost(start, paths, expected, readers):
    server = start({"max_loras": 1})
    http = server.http
    with ThreadPoolExecutor(4) as clients:
        assert list(clients.map(answer, [http] * 4, ["warp"] * 4)) == [expected["warp"]] * 4
    assert len(readers) == 3
    assert server.thread.name not in readers
    shutil.copy(paths["weft"] / WEIGHTS, paths["warp"] / WEIGHTS)
    assert (answer(http, "warp"), answer(http, "weft")) == (expected["warp"], expected["weft"])

    def is_refused():
        # Until the collector has come, ended requests may hold on to it.
        gc.collect()
        answer(http, "weft")
        return complete(http, "warp").status_code == 503

    wait_until(is_refused)
    shutil.rmtree(paths["warp"])
    message = refusal(complete(http, "warp"), 503)
    assert message == "the adapter 'warp' has left memory, and its files have changed since it was loaded"


def test_a_bad_module_stops_the_start_by_name(start, paths):
    (paths["weft"] / WEIGHTS).write_bytes(b"torn")
    with pytest.raises(InvalidRequestError, match="the adapter 'weft' cannot be used"):
        start()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["warp"], "takes NAME=PATH"),
        (["=path"], "name must have"),
        (["warp="], "'warp' has no path"),
        (['{"name": "warp"'], "not valid JSON"),
        (['{"name": "warp"}'], "takes NAME=PATH"),
        (['{"name": "warp", "path": "a", "scale": 2}'], "scale"),
        (['{"name": 1, "path": "a"}'], "name must have"),
        (["warp=a", "warp=b"], "'warp' is also the name"),
        (["tiny=a"], "'tiny' is also the name"),
        ([f"{number}=a" for number in range(4097)], "the limit is 4096"),
    ],
)
def test_wrong_modules_are_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        ServerSettings(["tiny"], lora_modules=parse_lora_modules(given))


def test_a_path_may_have_any_character_and_json_may_be_a_list():
    given = ["", "a=x=1,y", '[{"name": "b", "path": "z", "is_3d_lora_weight": true}, "c=z"]']
    assert parse_lora_modules(given) == [LoraModule("a", "x=1,y"), LoraModule("b", "z"), LoraModule("c", "z")]


def test_the_routes_exist_only_if_asked_for_and_need_the_key(start, paths, monkeypatch):
    http = start().http
    assert (load(http, "a", paths["warp"]).status_code, http.post(UNLOAD, json={}).status_code) == (404, 404)
    url = start(allow_runtime_lora_updating=True, api_key="secret").url
    assert {httpx.post(url + route, json={"lora_name": "warp"}).status_code for route in (LOAD, UNLOAD)} == {401}
    for value, enable_lora, is_allowed in [("1", True, True), ("0", True, False), ("1", False, False)]:
        monkeypatch.setenv(VARIABLE, value)
        assert environment_allows_updating(EngineArgs("any", enable_lora=enable_lora), []) == is_allowed


def test_an_adapter_is_loaded_replaced_and_unloaded(start, paths, expected):
    server = start(names=[], allow_runtime_lora_updating=True)
    http = server.http
    assert load(http, "policy", paths["warp"], is_3d_lora_weight=False).is_success
    assert load(http, "twin", paths["warp"]).is_success
    assert answer(http, "policy") == expected["warp"]
    before = complete(http, "policy").json()["system_fingerprint"]
    assert "has already been loaded" in refusal(load(http, "policy", paths["weft"]), 400)
    shutil.copy(paths["weft"] / WEIGHTS, paths["warp"] / WEIGHTS)
    assert load(http, "policy", paths["warp"], load_inplace=True).is_success
    assert (answer(http, "policy"), answer(http, "twin")) == (expected["weft"], expected["warp"])
    assert [complete(http, name).json()["system_fingerprint"] == before for name in ("policy", "twin")] == [False, True]

    held = weakref.ref(server.service.adapters.find("policy")[1])
    reply = http.post(UNLOAD, json={"lora_name": "policy", "lora_int_id": 1})
    assert reply.text == "Success: LoRA adapter 'policy' removed successfully."
    refusal(complete(http, "policy"), 404)
    refusal(http.post(UNLOAD, json={"lora_name": "policy"}), 404)
    refusal(http.post(UNLOAD, json={"lora_name": "tiny"}), 404)
    assert answer(http, "tiny") == expected["tiny"]
    wait_until(lambda: gc.collect() >= 0 and held() is None)


def test_a_failed_load_changes_nothing_and_reveals_no_file(start, paths, expected, tmp_path, monkeypatch):
    http = start(allow_runtime_lora_updating=True).http
    secret, before, asked_of_hub = "hunter2-" * 9, cards(http), []
    monkeypatch.setattr(HubClient, "latest", lambda *arguments: asked_of_hub.append(arguments))
    (tmp_path / "private").mkdir()
    files = [tmp_path / "private" / name for name in ("notes.txt", "a.gguf", "a.safetensors", CONFIG, WEIGHTS)]
    for path in files:
        path.write_text(secret)
    (paths["warp"] / WEIGHTS).write_bytes(b"torn")
    for path in [paths["warp"], tmp_path, tmp_path / "private", *files, "a\0b", "~nobody-at-all/a", "some-org/adapter"]:
        reply = load(http, "warp", path, load_inplace=True)
        assert (reply.status_code in (400, 404), reply.json()["error"]["param"]) == (True, "lora_path"), reply.text
        assert "hunt" not in reply.text
    assert not asked_of_hub
    refusal(load(http, "new", tmp_path / "absent"), 404)
    for name in ("tiny", "", "a\nb", "a" * 257):
        assert load(http, name, paths["weft"], load_inplace=True).json()["error"]["param"] == "lora_name"
    refusal(http.post(LOAD, json={"lora_name": "new"}), 400)
    assert (cards(http), answer(http, "warp")) == (before, expected["warp"])


def test_the_number_of_names_is_bounded(start, paths, monkeypatch):
    monkeypatch.setattr(routes, "MAX_ADAPTERS", 3)
    http = start(allow_runtime_lora_updating=True).http
    assert load(http, "a" * 256, paths["warp"]).is_success
    assert "3 adapters, which is the limit" in refusal(load(http, "fourth", paths["warp"]), 400)
    assert load(http, "warp", paths["weft"], load_inplace=True).is_success


def test_requests_in_flight_show_in_the_metrics_and_finish_with_what_they_had(start, paths, expected):
    server = start({"max_loras": 1}, allow_runtime_lora_updating=True)
    http, core = server.http, server.engine.core

    def samples():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {sample.name: sample for family in families for sample in family.samples}

    server.gate.closed = True
    with ThreadPoolExecutor(4) as clients, contextlib.ExitStack() as at_the_end:
        at_the_end.callback(server.gate.open)
        answers = [clients.submit(answer, http, "warp")]
        wait_until(lambda: server.gate.waiting)
        answers.append(clients.submit(answer, http, "weft"))
        wait_until(lambda: core.num_unfinished == 2)
        labels = samples()["treadle:lora_requests_info"].labels
        # Only the freeing of a slot waits for the step.
        replacing = clients.submit(load, http, "warp", paths["weft"], load_inplace=True)
        wait_until(lambda: server.service.adapters.all()["warp"].module.path == str(paths["weft"]))
        clients.submit(server.service.adapters.unload, "weft")
        wait_until(lambda: len(cards(http)) == 2)
    assert labels.pop("model_name") == "tiny"
    assert labels == {"max_lora": "1", "running_lora_adapters": "warp", "waiting_lora_adapters": "weft"}
    assert [each.result() for each in answers] == [expected["warp"], expected["weft"]]
    assert replacing.result().is_success
    assert samples()["treadle:lora_loads_total"].value == 2
    assert answer(http, "warp") == expected["weft"]
