"""`treadle serve A B C`, with tiny models."""

# ruff: noqa: F811

import json
import logging
import shutil
import socket
import threading
import weakref

import psutil
import pytest
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoint.fake_hub import NAME
from tests.checkpoint.gguf_files import write_llama
from tests.checkpoint.test_hub import cache, contents, hub  # noqa: F401
from tests.images.sending import image_part
from tests.images.test_mmproj import convert, converted  # noqa: F401
from tests.images.tiny import picture, save_tiny_vlm
from tests.lora.adapter_files import lora_request, write_adapter
from tests.server.conftest import Gate
from tests.support import edit_json, greedy, wait_until
from treadle import LLM, ConfigError, EngineArgs
from treadle.api.survey import memory_of_adapters, survey_engine
from treadle.executor.memory import PROCESS_BYTES
from treadle.executor.rank_worker import RankWorker
from treadle.frontend.grammars import workers
from treadle.server.catalog import residency
from treadle.server.completions import CompletionReply

THREE = ("chat", "embedder", "reranker")
COMPLETE, CHAT, EMBED, RERANK = "/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/rerank"
BODIES = {
    COMPLETE: {"prompt": "A loom is", "max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True},
    EMBED: {"input": "a loom"},
    RERANK: {"query": "a", "documents": ["b"]},
}
ROUTES = {"embedder": EMBED, "reranker": RERANK}
# The tiny models take about 20 MB each, nearly all of which is what any engine is allowed.
SMALL = ("--num-kv-blocks", 16, "--max-num-batched-tokens", 32, "--max-model-len", 64)


def holding(count):
    return (*SMALL, "--memory-budget", PROCESS_BYTES + count * (17 << 20) + (12 << 20))


def post(server, name, route=None, **fields):
    route = route or ROUTES.get(name, COMPLETE)
    return server.http.post(route, json=BODIES[route] | {"model": name} | fields)


def ask(server, name, route=None, **fields):
    reply = post(server, name, route, **fields)
    assert reply.status_code == 200, reply.text
    body = reply.json()
    if "choices" in body:
        return body["choices"][0]["logprobs"]["token_logprobs"]
    return body["data"][0]["embedding"] if "data" in body else body["results"][0]["relevance_score"]


def refusal(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def cards(server, field):
    return {each["id"]: each[field] for each in server.http.get("/v1/models").json()["data"]}


def loaded(server):
    return {name for name, status in cards(server, "status").items() if status == "loaded"}


def logprobs_alone(model, lora=None):
    llm = LLM(model, enable_lora=True)
    answer = llm.generate("A loom is", greedy(6, logprobs=0, ignore_eos=True), lora_request=lora)[0].outputs[0]
    return [own[token].logprob for token, own in zip(answer.token_ids, answer.logprobs, strict=True)]


def hold_a_request(server, name):
    """It waits before the engine, with its lease, and keeps no other model from the cores."""
    ask(server, name)
    front_end, entered, may_go = server.models[name].service.engine.front_end, threading.Event(), threading.Event()
    make_requests = front_end.make_requests

    def held(*arguments):
        front_end.make_requests = make_requests
        entered.set()
        may_go.wait(30)
        return make_requests(*arguments)

    front_end.make_requests = held
    answer = server.clients.submit(ask, server, name)
    assert entered.wait(30)
    return answer, may_go.set


def num_waiting(server, name):
    return server.catalog.residency.num_waiting(server.models[name])


@pytest.fixture
def impatient(monkeypatch):
    for name in ("_PATIENCE_SECONDS", "_LEAST_STAY_IN_LOADS"):
        monkeypatch.setattr(residency, name, 0)


def test_a_request_goes_by_its_name_or_its_route_and_gets_the_answer_of_the_model_alone(command, folder):
    edit_json(folder / "other/config.json", rms_norm_eps=0.5)
    server = command("embedder", "reranker", "chat", "other")
    assert loaded(server) == set()
    assert cards(server, "routes")["embedder"] == [EMBED, RERANK, "/score"]
    assert all(each == ["text"] for each in cards(server, "input_modalities").values())
    assert ask(server, None, COMPLETE) == ask(server, "chat") == logprobs_alone("chat")
    assert ask(server, "other") == logprobs_alone("other") != ask(server, "chat")
    assert ask(server, None, EMBED) == LLM("embedder").embed("a loom")[0].outputs.embedding
    # The embedder comes first and could score too.
    assert ask(server, None, RERANK) == LLM("reranker").score("a", "b")[0].outputs.score
    assert ask(server, "embedder", RERANK) != ask(server, "reranker")
    assert refusal(post(server, "chat", EMBED), 400) == "the model 'chat' cannot embed; embedder can"
    assert server.http.post("/tokenize", json={"model": "other", "prompt": "a"}).json()["max_model_len"] == 1024
    assert server.http.get("/tokenizer_info", params={"model": "none"}).status_code == 404


def test_a_request_without_a_name_passes_over_models_that_would_not_do(command, folder):
    edit_json(folder / "other/tokenizer_config.json", chat_template=None)
    server = command("embedder", "other", "chat", "./absent")
    messages = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for route, body in [
        (CHAT, messages),
        ("/v1/messages", messages),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
    ]:
        assert server.http.post(route, json=body).json().get("model") == "chat"
    assert server.http.post("/tokenize", json={"prompt": "a"}).is_success
    assert loaded(server) == {"chat", "other"}
    assert post(server, None, COMPLETE).json()["model"] == "other"
    assert "./absent could not be loaded" in refusal(server.http.post("/classify", json={"input": "a"}), 400)


def test_models_are_fetched_at_the_start_and_never_for_a_request(command, folder, hub, cache):
    hub.publish(contents(folder / "chat"))
    server = command("embedder", NAME, "--download-dir", cache, *holding(1))
    assert "model.safetensors" in hub.sent
    hub.requests.clear()
    assert "this server has embedder, org/model" in refusal(post(server, "org/other"), 404)
    assert ask(server, NAME) == logprobs_alone("chat")
    ask(server, "embedder")
    (tokenizer,) = cache.glob("*/snapshots/*/tokenizer.json")
    tokenizer.resolve().unlink()
    tokenizer.unlink(missing_ok=True)
    assert "downloads only when it starts" in refusal(post(server, NAME), 503)
    assert not hub.requests


def test_a_model_comes_back_at_its_commit_though_the_cache_has_moved_on(command, folder, hub, cache):
    hub.publish(contents(folder / "chat"))
    server = command("embedder", NAME, "--download-dir", cache, *holding(1))
    expected = ask(server, NAME)
    ask(server, "embedder")
    edit_json(folder / "other/config.json", rms_norm_eps=0.5)
    hub.publish(contents(folder / "other"))
    snapshot_download(NAME, cache_dir=cache)
    assert ask(server, NAME) == expected != logprobs_alone("other")


def test_a_model_that_cannot_fit_is_refused_before_its_download(command, folder, hub, cache):
    edit_json(folder / "other/config.json", intermediate_size=1 << 22)
    hub.publish(contents(folder / "other"))
    server = command("chat", NAME, "--download-dir", cache, *holding(2))
    assert "the model needs" in refusal(post(server, NAME), 503)
    assert "model.safetensors" not in hub.sent


def test_the_least_recently_used_leaves_unless_it_is_pinned(command):
    server = command(*THREE, *holding(2))
    for name, staying in [("chat", ()), ("embedder", ["chat"]), ("chat", ["embedder"]), ("reranker", ["chat"])]:
        ask(server, name)
        assert loaded(server) == {name, *staying}
    server = command(*THREE, *holding(2), "--pin", "chat")
    assert loaded(server) == {"chat"}
    for name in ("embedder", "reranker", "embedder"):
        ask(server, name)
        assert loaded(server) == {"chat", name}


def test_a_busy_model_is_drained_for_one_that_waits(command, impatient):
    server = command("chat", "embedder", *holding(1))
    first, let_go = hold_a_request(server, "chat")
    vector = server.clients.submit(ask, server, "embedder")
    wait_until(lambda: server.catalog.residency._draining)
    second = server.clients.submit(ask, server, "chat")
    wait_until(lambda: num_waiting(server, "chat") == 1)
    assert loaded(server) == {"chat"}
    let_go()
    assert first.result() == second.result()
    assert vector.result()
    assert samples(server)["model_loads_total", "chat"] == 2


def test_a_client_that_leaves_while_waiting_causes_no_load_and_ends_the_draining(command, impatient):
    server = command("chat", "embedder", *holding(1), "--max-pending-requests", 1)
    first, let_go = hold_a_request(server, "chat")
    body = json.dumps(BODIES[EMBED])
    head = f"POST {EMBED} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: server.catalog.residency._draining)
        assert "the queue is full" in refusal(post(server, "embedder"), 429)
        counted = server.clients.submit(server.http.post, "/tokenize", json={"model": "chat", "prompt": "a"})
        wait_until(lambda: num_waiting(server, "chat") == 1)
    assert counted.result().is_success
    let_go()
    first.result()
    assert samples(server)["model_loads_total", "embedder"] == 0


def test_large_bodies_that_have_waited_for_a_model_are_still_prepared_one_at_a_time(command, monkeypatch):
    server = command("chat", "other", *holding(1))
    answer, let_go = hold_a_request(server, "chat")
    large = [server.clients.submit(ask, server, "other", cache_salt="large", user="x" * (2 << 20)) for _ in range(2)]
    wait_until(lambda: num_waiting(server, "other") == 2)
    entered, may_go_on, prepare = [], threading.Event(), CompletionReply.prepare

    def held(reply):
        if reply.request.cache_salt:
            entered.append(reply)
            may_go_on.wait(30)
        return prepare(reply)

    monkeypatch.setattr(CompletionReply, "prepare", held)
    let_go()
    wait_until(lambda: entered)
    expected, num_at_once = ask(server, "other"), len(entered)
    may_go_on.set()
    assert num_at_once == 1
    assert [each.result() for each in [answer, *large]] == [expected] * 3


def test_a_model_that_fails_at_the_start_harms_no_other(command, folder):
    (folder / "other/model.safetensors").write_bytes(b"not weights")
    server = command("other", "./absent", "chat")
    assert cards(server, "status") == {"other": "failed", "./absent": "failed", "chat": "unloaded"}
    assert "model.safetensors" in refusal(post(server, "other"), 503)
    assert ask(server, None, COMPLETE) == logprobs_alone("chat")
    assert server.http.get("/health").is_success
    with pytest.raises(ConfigError, match=r"other: .*; \./absent: "):
        command("other", "./absent")
    with pytest.raises(ConfigError, match=r"chat: .* needs 4\d\d MB"):
        command("chat", "--memory-budget", PROCESS_BYTES + (8 << 20))


def test_unloading_the_adapter_of_a_model_that_failed_holds_up_no_other(command, folder):
    server = command("./absent", "chat", "--allow-runtime-lora-updating", "--lora-modules", "warp=./lora")
    reply = server.http.post("/v1/unload_lora_adapter", json={"lora_name": "warp"}, timeout=10)
    assert "'./absent' could not be loaded" in refusal(reply, 503)
    assert ask(server, "chat")


def test_a_model_that_fails_at_its_load_is_tried_again_later(command, folder, monkeypatch):
    server = command("chat", "other")
    weights = folder / "other/model.safetensors"
    weights.rename(folder / "away")
    assert "deleted since the server started" in refusal(post(server, "other"), 503)
    assert cards(server, "status")["other"] == "failed"
    expected = ask(server, "chat")
    (folder / "away").rename(weights)
    assert post(server, "other").status_code == 503
    monkeypatch.setattr(residency, "_SECONDS_UNTIL_RETRY", 0)
    assert ask(server, "other") == expected


@pytest.mark.parametrize("pins", [(), ("--pin", "other")])
def test_a_model_that_fails_in_a_step_is_loaded_again_and_harms_no_other(command, pins):
    server = command("chat", "other", *pins)
    expected = ask(server, "other")
    server.models["other"].service.engine.infer_engine.forward = lambda _: 1 / 0
    assert post(server, "other").status_code >= 500
    assert ask(server, "chat") == expected
    assert loaded(server) == {"chat"}
    assert samples(server)["model_loaded", "other"] == 0
    assert server.http.get("/health").is_success
    assert ask(server, "other") == expected
    assert samples(server)["model_loaded", "other"] == 1


def test_a_shutdown_refuses_those_who_wait_and_lets_an_answer_finish(command):
    server = command("chat", "embedder", *holding(1))
    answer, let_go = hold_a_request(server, "chat")
    waiting = server.clients.submit(post, server, "embedder")
    wait_until(lambda: num_waiting(server, "embedder"))
    stopped = server.clients.submit(server.stop)
    assert "shutting down" in refusal(waiting.result(), 503)
    let_go()
    assert answer.result()
    stopped.result()


def test_a_shutdown_cuts_a_load_short(command, monkeypatch, caplog):
    server, threads, read = command("chat", "embedder"), set(threading.enumerate()), RankWorker.read_tensors
    gate = Gate(lambda arguments: read(*arguments))
    gate.closed = True
    monkeypatch.setattr(RankWorker, "read_tensors", lambda *arguments: gate(arguments))
    waiting = server.clients.submit(post, server, "chat")
    wait_until(lambda: gate.waiting)
    stopped = server.clients.submit(server.stop)
    assert "shutting down" in refusal(waiting.result(), 503)
    gate.open()
    stopped.result()
    assert server.models["chat"].kept_adapters is None
    assert not [each for each in set(threading.enumerate()) - threads if each.name.startswith("treadle")]
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


def samples(server):
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    series = [(each.name, *sorted(each.labels.items())) for family in families for each in family.samples]
    assert len(set(series)) == len(series)
    assert len({family.name for family in families}) == len(families)
    return {
        (each.name.removeprefix("treadle:"), each.labels.get("model_name")): each.value
        for family in families
        for each in family.samples
    }


def test_each_model_has_metrics_that_outlast_its_stays(command):
    server = command("chat", "embedder", *holding(1))
    for name in ("chat", "embedder", "chat", "embedder", "embedder"):
        ask(server, name)
    found = samples(server)
    for name, chats, embedders in [
        ("model_loads_total", 2, 2),
        ("model_loaded", 0, 1),
        ("generation_tokens_total", 12, 0),
        ("request_success_total", 2, 3),
        ("e2e_request_latency_seconds_count", 2, 3),
    ]:
        assert (found[name, "chat"], found[name, "embedder"]) == (chats, embedders), name


def test_a_stored_response_outlasts_its_model_and_another_can_go_on_from_it(command):
    server = command("chat", "other", *holding(1))

    def respond(name, **fields):
        body = {"model": name, "input": "a", "max_output_tokens": 4, "temperature": 0} | fields
        return server.http.post("/v1/responses", json=body).raise_for_status().json()

    first = respond("chat")
    by_chat = respond("chat", previous_response_id=first["id"])
    engine = weakref.ref(server.models["chat"].service.engine)
    by_other = respond("other", previous_response_id=first["id"])
    assert engine() is None
    assert by_other["model"] == "other"
    assert by_other["usage"]["input_tokens"] == by_chat["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert server.http.get(f"/v1/responses/{first['id']}").json() == first
    assert loaded(server) == {"other"}


def test_adapters_go_to_their_bases_and_are_there_after_a_reload(command, folder):
    paths = [write_adapter(folder / f"lora{seed}", folder / "chat", seed=seed, spread=0.3) for seed in range(3)]
    expected = [logprobs_alone("chat", lora_request(path)) for path in paths]
    modules = (f"warp={paths[0]}", json.dumps({"name": "weft", "path": str(paths[1]), "base_model_name": "other"}))
    server = command("chat", "other", *holding(1), "--allow-runtime-lora-updating", "--lora-modules", *modules)
    assert cards(server, "parent") == {"chat": None, "warp": "chat", "other": None, "weft": "other"}
    added = {"lora_name": "reed", "lora_path": str(paths[2]), "model": "other"}
    assert server.http.post("/v1/load_lora_adapter", json=added).is_success
    assert "another model" in refusal(server.http.post("/v1/load_lora_adapter", json=added | {"model": "chat"}), 400)
    for _ in range(2):
        assert [ask(server, name) for name in ("warp", "weft", "reed")] == expected
    assert samples(server)["lora_loads_total", "other"] == 4
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "weft"}).is_success
    ask(server, "chat")
    assert post(server, "weft").status_code == 404
    assert ask(server, "reed") == expected[2]
    assert post(server, "weft").status_code == 404


def test_the_adapters_that_clients_load_share_a_part_of_the_budget(command, folder):
    path = write_adapter(folder / "lora", folder / "chat")
    each = memory_of_adapters(EngineArgs("chat", enable_lora=True), [sum(f.stat().st_size for f in path.iterdir())])
    flags = ("--allow-runtime-lora-updating", "--runtime-lora-memory", 2 * each, "--lora-modules", f"listed={path}")
    server = command("chat", "other", *holding(1), *flags)

    def load(name, model, **fields):
        body = {"lora_name": name, "lora_path": str(path), "model": model} | fields
        return server.http.post("/v1/load_lora_adapter", json=body)

    assert load("warp", "chat").is_success
    assert load("weft", "other").is_success
    assert "--runtime-lora-memory" in refusal(load("reed", "other"), 400)
    assert "reed" not in cards(server, "status")
    assert load("weft", "other", load_inplace=True).is_success
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "warp"}).is_success
    assert load("reed", "other").is_success


def test_the_caches_do_not_grow_into_the_room_for_adapters(command, folder):
    edit_json(folder / "chat/config.json", max_position_embeddings=1 << 20)
    server = command("chat", "--memory-budget", PROCESS_BYTES + 100_000_000, "--allow-runtime-lora-updating")
    assert server.models["chat"].num_bytes == 90_000_000


def test_the_survey_counts_the_adapters_that_stay_in_memory(folder):
    loras = [lora_request(write_adapter(folder / f"lora{seed}", folder / "chat", seed=seed)) for seed in range(3)]
    stored = (folder / "lora0/adapter_model.safetensors").stat().st_size
    plain, two, three = (
        survey_engine(EngineArgs("chat", enable_lora=True, max_loras=most), loras[:count]).bytes_without_cache
        for count, most in [(0, 3), (3, 2), (3, 3)]
    )
    assert three - two == (two - plain) / 2 > 2 * stored


def test_a_model_calibrates_once_and_its_text_is_read_at_the_start(command, folder, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "saved"))
    caplog.set_level(logging.INFO, "treadle")
    (folder / "text.txt").write_text("A loom weaves cloth.")
    (folder / "q4.yaml").write_text(
        "models:\n- embedder\n- {model: other, quantization: q4, calibration: absent.txt}\n"
        "- {model: chat, quantization: q4, calibration: text.txt}"
    )
    server = command("--config", "q4.yaml", *holding(1))
    assert "absent.txt cannot be read" in server.models["other"].fault
    first = ask(server, "chat")
    ask(server, "embedder")
    assert ask(server, "chat") == first
    assert (samples(server)["model_loads_total", "chat"], caplog.text.count("calibrating q4")) == (2, 1)


def test_the_models_have_one_pool_of_threads(command):
    server = command(*THREE, "--num-threads", 24)

    def native_threads():
        return psutil.Process().num_threads() - threading.active_count()

    ask(server, "chat")
    with_one = native_threads()
    expected = {name: ask(server, name) for name in THREE}
    assert native_threads() < with_one + 23
    names = THREE * 8
    assert list(server.clients.map(lambda name: ask(server, name), names)) == [expected[name] for name in names]


def test_a_model_that_leaves_takes_its_threads_its_workers_and_its_objects_along(command, tmp_path):
    server = command("chat", "embedder", *holding(1), "--prefix-cache-dir", tmp_path / "prefixes")
    ask(server, "embedder")

    def own_threads():
        return sorted(each.name for each in threading.enumerate() if each.name.startswith("treadle"))

    before = own_threads()
    ask(server, "chat", prompt="a" * 40, structured_outputs={"regex": "[a-z]+"}, ignore_eos=False)
    assert post(server, "chat", stream=True).is_success
    assert post(server, "chat", max_tokens=1000).status_code == 400
    engine = server.models["chat"].service.engine
    parts = [weakref.ref(each) for each in (engine, engine.core, engine.infer_engine, engine.get_tokenizer())]
    processes = [each.process for each in workers._pool._workers]
    del engine
    ask(server, "embedder")
    assert [each() for each in parts] == [None] * 4
    assert {each.poll() for each in processes} == {-9}
    wait_until(lambda: own_threads() == before)


def test_common_flags_are_fitted_to_each_model(command, folder):
    own = LLM("embedder").llm_engine.max_model_len
    server = command(*THREE, "--max-model-len", 1000, "--cache-eviction", "{}", "--chat-template", "{{ 1 }}")
    assert own < 1000
    assert cards(server, "max_model_len") == {"chat": 1000, "embedder": own, "reranker": own}
    assert ask(server, "reranker") == LLM("reranker").score("a", "b")[0].outputs.score
    assert server.models["chat"].args.cache_eviction == {}
    assert [each.settings.chat_template for each in server.models.values()] == ["{{ 1 }}", None, None]
    (folder / "own.yaml").write_text("models:\n- chat\n- {model: embedder, max_model_len: 1000}")
    server = command("--config", "own.yaml")
    assert "max_model_len is 1000" in server.models["embedder"].fault
    # Its name does not show where its files are, so neither may an error.
    assert "the server's log has the cause" in refusal(post(server, "embedder"), 503)


def test_the_caches_fit_the_budget_and_a_load_has_the_context_that_was_listed(command, folder):
    for name in ("chat", "other"):
        edit_json(folder / name / "config.json", max_position_embeddings=1 << 20)
    server = command("chat", "other", "--memory-budget", "0.5GB")
    listed = cards(server, "max_model_len")
    assert 8192 < min(listed.values()) <= max(listed.values()) < 1 << 20
    for name in listed:
        ask(server, name)
    assert (loaded(server), cards(server, "max_model_len")) == (listed.keys(), listed)
    plans = [each.service.engine.infer_engine.plan for each in server.models.values()]
    assert PROCESS_BYTES + sum(sum(plan.ram_by_host().values()) for plan in plans) <= 5e8


def test_a_draft_models_cache_is_counted_though_it_holds_many_contexts(command):
    drafting = json.dumps({"model": "other", "num_speculative_tokens": 2})
    server = command("chat", "embedder", "--num-kv-blocks", 8000, "--speculative-config", drafting)
    ask(server, "chat")
    model = server.models["chat"]
    plans = [each.plan for each in (model.service.engine.infer_engine, model.service.engine.core.drafter.executor)]
    taken = sum(rank.weight_bytes + rank.activation_bytes for plan in plans for rank in plan.ranks)
    assert 16 << 20 < model.num_bytes - taken - sum(plan.cache_bytes for plan in plans) < 17 << 20


def see(server, name):
    messages = [{"role": "user", "content": [image_part(picture(40, 30))]}]
    return server.http.post(CHAT, json={"model": name, "messages": messages, "max_tokens": 1})


def test_a_request_with_an_image_and_no_name_goes_to_a_model_that_sees(command, folder):
    save_tiny_vlm(folder / "seeing", "idefics3")
    server = command("chat", "seeing", *SMALL[2:4], "--num-kv-blocks", 64)
    url = image_part(picture(40, 30))["image_url"]["url"]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    shot = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [shot]}]}
    question = {"role": "user", "content": "an image"}
    shown = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    assert see(server, None).json()["model"] == "seeing"
    for route, body, model in [
        ("/v1/messages", {"messages": [question, call, result], "max_tokens": 1}, "seeing"),
        ("/v1/responses", {"input": [shown], "max_output_tokens": 16}, "seeing"),
        (CHAT, {"messages": [question], "max_tokens": 1}, "chat"),
    ]:
        assert server.http.post(route, json=body).json().get("model") == model


def test_the_budget_counts_a_full_image_cache(folder):
    save_tiny_vlm(folder / "seeing", "idefics3")

    def bytes_for_cache(model):
        full, none = (survey_engine(EngineArgs(model, image_cache_bytes=size)) for size in ("5M", 0))
        return full.bytes_without_cache - none.bytes_without_cache

    assert (bytes_for_cache(str(folder / "seeing")), bytes_for_cache(str(folder / "chat"))) == (5 << 20, 0)


def test_an_encoder_is_listed_and_counted(command, folder):
    save_tiny_vlm(folder / "seeing", "idefics3")
    shutil.copytree(folder / "seeing", folder / "unsettled", ignore=shutil.ignore_patterns("*processor_config.json"))
    server = command("seeing", "unsettled", *SMALL[:4], "--num-kv-blocks", 64)
    assert cards(server, "input_modalities") == {"seeing": ["text", "image"], "unsettled": ["text"]}
    assert server.models["seeing"].num_bytes > server.models["unsettled"].num_bytes
    assert see(server, "seeing").is_success
    for arguments, modalities in [
        (["seeing"], ["text", "image"]),
        (["seeing", "--language-model-only"], ["text"]),
        (["unsettled"], ["text"]),
        (["chat"], ["text"]),
    ]:
        assert cards(command(*arguments), "input_modalities") == {arguments[0]: modalities}


@pytest.mark.slow
@pytest.mark.parametrize("others", [(), ("chat",)])
def test_an_mmproj_is_fetched_at_the_start(command, hub, cache, converted, others):
    _, model, mmproj = converted("idefics3")
    hub.publish({"tiny-Q4_0.gguf": model.read_bytes(), "mmproj-F16.gguf": mmproj.read_bytes()})
    name = f"{NAME}:Q4_0"
    server = command(*others, name, "--download-dir", cache)
    assert hub.sent == ["tiny-Q4_0.gguf", "mmproj-F16.gguf"]
    hub.requests.clear()
    assert cards(server, "input_modalities")[name] == ["text", "image"]
    assert see(server, name).is_success
    assert not hub.requests


def test_a_sole_model_whose_mmproj_could_not_be_fetched_takes_text_and_asks_no_more(command, hub, cache, folder):
    write_llama(folder / "tiny.gguf", folder / "chat", {}, {})
    hub.publish({"README.md": b"", "tiny-Q4_0.gguf": (folder / "tiny.gguf").read_bytes(), "mmproj-F16.gguf": b""})
    hub.file_statuses["mmproj-F16.gguf"] = 403
    name = f"{NAME}:Q4_0"
    server = command(name, "--download-dir", cache, "--tokenizer", "chat")
    hub.requests.clear()
    assert cards(server, "input_modalities") == {name: ["text"]}
    assert post(server, name).is_success
    assert "downloads only when it starts" in refusal(see(server, name), 400)
    assert not hub.requests
