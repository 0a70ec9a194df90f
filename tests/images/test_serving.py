"""Images through the server's three protocols."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from benchmarks.servers import running
from tests.frontend.histories import say
from tests.images.sending import FIRST, SECOND, anthropic_part, data_url, drawn, encoded, image_part, saved, text_part
from tests.images.tiny import SMOLVLM, picture
from tests.server.conftest import serve  # noqa: F401
from tests.support import TREADLE, wait_until
from treadle import LLM
from treadle.server.responses.store import ResponseStore

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
IGNORED = "x-treadle-ignored"
QUESTION = text_part("What is it?")


@pytest.fixture
def start(serve, tmp_path_factory):  # noqa: F811
    def start(engine_args=None, **settings):
        return serve({"max_model_len": 1024} | (engine_args or {}), saved(tmp_path_factory)[0], **settings)

    return start


def chat_body(*parts, **fields):
    return {"messages": [say("user", list(parts))], "max_tokens": 1, **fields}


def input_image(image, **fields):
    return {"type": "input_image", "image_url": data_url(image), **fields}


def padded(image, num_bytes):
    """A file may go on past its image's end."""
    digits = encoded(image).rstrip("=") + "AA"
    return {"type": "image_url", "image_url": "data:image/png;base64," + digits.ljust(num_bytes, "A")}


def test_smolvlm_reads_words_through_both_sdks_and_gets_transformers_ids():
    import transformers

    reference = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    # A download would count against the time that the server has to start.
    LLM(SMOLVLM, quantization="q8").close()
    question, second_question = "What word is written?", "What colour is the word?"
    with (
        running([TREADLE, "serve", SMOLVLM, "-q", "q8", "--served-model-name", "smol"]) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as claude,
    ):

        def by_chat(word, question):
            messages = [say("user", [image_part(drawn(word), detail="low"), text_part(question)])]
            reply = sdk.chat.completions.create(model="smol", messages=messages, max_tokens=10, temperature=0)
            return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens

        def by_responses(word, question):
            content = [input_image(drawn(word), detail="low"), {"type": "input_text", "text": question}]
            reply = sdk.responses.create(
                model="smol", input=[say("user", content)], max_output_tokens=10, temperature=0
            )
            return reply.output_text, reply.usage.input_tokens_details.cached_tokens

        def by_messages(word, question):
            messages = [say("user", [anthropic_part(drawn(word)), text_part(question)])]
            extra = {"temperature": 0, "mm_processor_kwargs": {"do_image_splitting": False}}
            reply = claude.messages.create(model="smol", messages=messages, max_tokens=10, extra_body=extra)
            return reply.content[0].text, reply.usage.cache_read_input_tokens

        for ask, words in [(by_chat, "RIVER APPLE"), (by_responses, "HOUSE TIGER"), (by_messages, "CLOUD BREAD")]:
            for word in words.split():
                answer, num_cached = ask(word, question)
                assert (word in answer.upper(), num_cached) == (True, 0), answer
            # A tile has 64 tokens.
            assert ask(word, second_question)[1] >= 64
        metrics = sdk.get(f"{server.url}/metrics", cast_to=str)
        assert 'treadle:encoded_image_tiles_total{model_name="smol"} 6.0' in metrics

        wide, tall = ({"type": "image", "url": data_url(each)} for each in (picture(700, 300), picture(90, 200)))
        messages = [
            say("system", [text_part("Be brief.")]),
            say("user", [wide, text_part(question)]),
            say("assistant", [text_part("None.")]),
            say("user", [text_part("And "), tall, wide, text_part(" here?")]),
        ]
        tokens = sdk.post(f"{server.url}/tokenize", body={"messages": messages}, cast_to=object)["tokens"]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    assert tokens == list(reference.apply_chat_template(messages, **options)["input_ids"][0])


def test_a_tools_image_gives_one_prompt_in_every_protocol(start):
    server, prompts = start(), []
    front_end = server.engine.front_end
    make_requests = front_end.make_requests

    def noting(given, *others):
        (prompt,) = given.values()
        prompts.append((prompt["prompt_token_ids"], [span.tile.key for span in prompt.images.spans]))
        return make_requests(given, *others)

    front_end.make_requests = noting
    ask = say("user", "Look.")
    call = {"id": "a", "type": "function", "function": {"name": "computer", "arguments": "{}"}}
    chat = [ask, say("assistant", None, tool_calls=[call]), say("tool", [image_part(FIRST)], tool_call_id="a")]
    function_call = {"type": "function_call", "call_id": "a", **call["function"]}
    output = {"type": "function_call_output", "call_id": "a"}
    screenshot = {"type": "computer_screenshot", "image_url": data_url(FIRST)}
    inputs = [
        [ask, function_call, output | {"output": [input_image(FIRST)]}],
        [ask, function_call, output | {"output": input_image(FIRST)}],
        [
            ask,
            {"type": "computer_call", "call_id": "a"},
            output | {"type": "computer_call_output", "output": screenshot},
        ],
    ]
    messages = [
        ask,
        say("assistant", [{"type": "tool_use", "id": "a", "name": "computer", "input": {}}]),
        say("user", [{"type": "tool_result", "tool_use_id": "a", "content": [anthropic_part(FIRST)]}]),
    ]
    bodies = [(CHAT, {"messages": chat}), (MESSAGES, {"messages": messages})]
    for route, body in bodies + [(RESPONSES, {"input": each}) for each in inputs]:
        reply = server.http.post(route, json=body | {"max_tokens": 1})
        assert (reply.status_code, reply.headers.get(IGNORED)) == (200, None), reply.text
    assert prompts == prompts[:1] * 5
    token_ids, keys = prompts[0]
    assert len(keys) == 5
    assert server.http.post("/tokenize", json={"messages": chat}).json()["tokens"] == token_ids
    count = server.http.post(f"{MESSAGES}/count_tokens", json={"messages": messages}).json()
    assert count == {"input_tokens": len(token_ids)}


def test_a_bad_image_is_refused_or_reported_and_never_echoed(start, caplog):
    server, digits = start(), encoded(FIRST)[:2000]
    for url in (f"data:image/png;base64,{digits}", f"data:image/png;base64,{digits}!", digits):
        part = {"type": "image_url", "image_url": {"url": url}}
        error = server.http.post(CHAT, json=chat_body(part)).json()["error"]
        assert (error["code"], error["param"], len(error["message"]) < 200) == (400, "messages", True)
        reply = server.http.post(CHAT, json={"messages": [say("user", "Look."), say("tool", [part])], "max_tokens": 1})
        assert (reply.status_code, reply.headers[IGNORED]) == (200, "tool_result.image")
    assert digits[:50] not in caplog.text
    body = chat_body(image_part(FIRST), mm_processor_kwargs={"colour": 1})
    assert server.http.post(CHAT, json=body).json()["error"]["param"] == "mm_processor_kwargs"
    body = {"prompt": "<image>", "multi_modal_data": {"image": data_url(FIRST)}}
    assert "multi_modal_data is not supported" in server.http.post("/v1/completions", json=body).text


def test_a_stored_response_keeps_its_images_and_truncation_drops_the_oldest(start):
    http = start({"limit_mm_per_prompt": {"image": 2}}).http

    def respond(image, **fields):
        body = {"input": [say("user", [input_image(image)])], "max_output_tokens": 1, "logit_bias": {"100": 100}}
        return http.post(RESPONSES, json=body | fields).json()

    first = respond(FIRST)
    second = respond(SECOND, previous_response_id=first["id"])
    assert second["usage"]["input_tokens"] > 2 * first["usage"]["input_tokens"] - 2
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > 45
    assert "input has 3 images" in respond(FIRST, previous_response_id=second["id"])["error"]["message"]
    third = respond(FIRST, previous_response_id=second["id"], truncation="auto")
    assert third["usage"]["input_tokens"] == second["usage"]["input_tokens"]


def test_the_store_holds_an_image_once_however_many_responses_have_it():
    def save(name, image):
        items = [say("user", [input_image(image)])]
        store.save({"id": name, "output": []}, items)
        return items

    store = ResponseStore(int(2.5 * len(data_url(FIRST))))
    for name in "abcdef":
        items = save(name, FIRST)
    assert [store.conversation(name) for name in "abcdef"] == [items] * 6
    for name in "abcde":
        store.delete(name)
    assert store.conversation("f") == items
    for seed in range(1, 9):
        save(str(seed), picture(seed=seed))
    assert [name for name in "f12345678" if store.conversation_bytes(name)] == ["7", "8"]


def test_only_images_may_take_a_body_past_16_mib(start):
    http = start().http
    assert http.post(CHAT, json=chat_body(padded(FIRST, 20 << 20), QUESTION)).status_code == 200
    refusals = {
        "apart from its images, the body is larger than 16 MiB": chat_body(text_part("a b " * (5 << 20))),
        "larger than 64 MiB": chat_body(padded(FIRST, 64 << 20)),
    }
    for cause, body in refusals.items():
        reply = http.post(CHAT, json=body)
        assert (reply.status_code, cause in reply.text) == (413, True)


def test_large_requests_together_are_bounded_and_turn_no_small_one_away(start):
    server = start(max_held_body_bytes=3 << 20)
    large = chat_body(padded(FIRST, 3 << 20))
    stored = server.http.post(RESPONSES, json={"input": large["messages"], "max_output_tokens": 1}).json()
    server.gate.closed = True
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(server.http.post, CHAT, json=large)
        wait_until(lambda: server.gate.waiting)
        for route, body in [(CHAT, large), (RESPONSES, {"input": "a", "previous_response_id": stored["id"]})]:
            reply = server.http.post(route, json=body)
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert server.http.post("/tokenize", json={"messages": [say("user", [image_part(FIRST)])]}).status_code == 200
        server.gate.open()
        assert first.result().status_code == 200
    wait_until(lambda: server.http.post(CHAT, json=large).status_code == 200)


def test_requests_that_wait_for_their_images_hold_up_no_other(start, monkeypatch):
    server, may_go_on, waiting = start(), threading.Event(), []
    images = server.engine.front_end.images
    read = images.read_leniently

    def slowly(given, *others):
        waiting.append(given)
        assert may_go_on.wait(60)
        return read(given, *others)

    monkeypatch.setattr(images, "read_leniently", slowly)
    small = chat_body(image_part(FIRST, detail="low"))
    responses = {"input": small["messages"], "max_output_tokens": 1, "truncation": "auto"}
    bodies = [(CHAT, small), (RESPONSES, responses), (f"{MESSAGES}/count_tokens", small), ("/tokenize", small)]
    with ThreadPoolExecutor(65) as threads:
        try:
            replies = [threads.submit(server.http.post, CHAT, json=chat_body(padded(FIRST, 2 << 20)))]
            wait_until(lambda: waiting)
            # More than the server has threads for other requests.
            replies += [threads.submit(server.http.post, route, json=body) for route, body in bodies * 16]
            wait_until(lambda: len(waiting) >= 16)
            for body in (chat_body(QUESTION), chat_body(QUESTION, user="x" * (2 << 20))):
                assert server.http.post(CHAT, json=body, timeout=20).status_code == 200
        finally:
            may_go_on.set()
        assert {each.result().status_code for each in replies} == {200}
