"""Structured output, tools and reasoning, through the official SDKs."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel, Field

from tests.support import SMOL

ASK = [{"role": "user", "content": "How much linen is in stock?"}]
SCHEMA = {
    "type": "object",
    "properties": {"fabric": {"enum": ["linen", "wool"]}},
    "required": ["fabric"],
    "additionalProperties": False,
}
FUNCTION = {"name": "stock", "description": "Metres of a fabric in stock.", "parameters": SCHEMA}
TOOLS, NAMED = [{"type": "function", "function": FUNCTION}], {"type": "function", "function": {"name": "stock"}}
ANTHROPIC_TOOLS = [{"name": "stock", "description": FUNCTION["description"], "input_schema": SCHEMA}]
THINKS_AND_CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }} {{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{{ reasoning_effort }}{{ '<think></think>' if enable_thinking is false else '<think>' }}"
)


class Maker(BaseModel, extra="forbid"):
    name: str = Field(max_length=20)
    founded: int | None


class Loom(BaseModel, extra="forbid"):
    kind: Literal["floor", "table"]
    makers: list[Maker] = Field(min_length=1, max_length=2)


@pytest.fixture
def client(tools_url):
    with openai.OpenAI(base_url=f"{tools_url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def claude(tools_url):
    with anthropic.Anthropic(base_url=tools_url, api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def thinker(serve):
    """Both SDKs, on a tiny model whose template opens its reasoning."""
    url = serve(chat_template=THINKS_AND_CALLS, api_key="sesame").url
    options = {"api_key": "sesame", "max_retries": 0}
    with (
        openai.OpenAI(base_url=f"{url}/v1", **options) as first,
        anthropic.Anthropic(base_url=url, **options) as second,
    ):
        yield first, second


def test_parse_returns_a_nested_model_in_all_three_protocols(client, claude):
    ask = [{"role": "user", "content": "Describe a loom and who makes it, in JSON."}]
    loom = (
        client.chat.completions.parse(model="smol", messages=ask, response_format=Loom, temperature=0)
        .choices[0]
        .message.parsed
    )
    assert isinstance(loom.makers[0], Maker)
    assert client.responses.parse(model="smol", input=ask, text_format=Loom, temperature=0).output_parsed == loom
    reply = claude.messages.create(
        model="smol",
        messages=ask,
        max_tokens=300,
        output_config={"format": {"type": "json_schema", "schema": Loom.model_json_schema()}},
        extra_body={"temperature": 0},
    )
    assert Loom.model_validate_json(reply.content[0].text) == loom


def test_a_two_step_tool_loop_streamed_and_not(client):
    request = {"model": "smol", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    whole = client.chat.completions.create(messages=ASK, tool_choice=NAMED, **request).choices[0]
    with client.chat.completions.stream(
        messages=ASK, tool_choice="required", parallel_tool_calls=False, n=2, **request
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    for choice in (whole, *streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, choice.message.content or None) == (
            "tool_calls",
            "stock",
            None,
        )
        assert json.loads(call.function.arguments) == {"fabric": "linen"}
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "42 metres"}
    answer = client.chat.completions.create(
        messages=[*ASK, whole.message, result], tool_choice="none", **request
    ).choices[0]
    assert (answer.message.tool_calls, "42" in answer.message.content) == (None, True)


def test_responses_stream_assembles_text_and_calls(client):
    request = {"model": "smol", "temperature": 0, "max_output_tokens": 60}
    with client.responses.stream(input="Say hello.", instructions="Be brief.", **request) as stream:
        events, final = list(stream), stream.get_final_response()
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say hello."}]
    expected = client.chat.completions.create(model="smol", messages=chat, temperature=0, max_tokens=60)
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == final.output_text
    assert (final.output_text, final.usage.total_tokens) == (
        expected.choices[0].message.content,
        expected.usage.total_tokens,
    )
    assert [each.sequence_number for each in events] == list(range(len(events)))

    request["tools"] = [{"type": "function", **FUNCTION}]
    with client.responses.stream(input=ASK, tool_choice={"type": "function", "name": "stock"}, **request) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "stock", {"fabric": "linen"})
    history = [*ASK, call, {"type": "function_call_output", "call_id": call.call_id, "output": "42 metres"}]
    raw = client.responses.with_raw_response.create(input=history, tool_choice="none", **request)
    assert "42" in Response.model_validate_json(raw.text).output_text
    cut = client.responses.create(model="smol", input="Tell a story.", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_messages_stream_assembles_text_and_calls(claude):
    request = {"model": "smol", "max_tokens": 60, "extra_body": {"temperature": 0}}
    counting = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    with claude.messages.stream(messages=counting, stop_sequences=["6"], **request) as stream:
        text, final = "".join(stream.text_stream), stream.get_final_message()
    assert (text, final.content[0].text, final.stop_reason, final.stop_sequence) == (
        " 4, 5, ",
        text,
        "stop_sequence",
        "6",
    )

    with claude.messages.stream(
        messages=ASK, tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "stock"}, **request
    ) as stream:
        final = stream.get_final_message()
    (call,) = final.content
    assert (final.stop_reason, call.name, call.input) == ("tool_use", "stock", {"fabric": "linen"})
    counted = claude.messages.count_tokens(model="smol", messages=ASK, tools=ANTHROPIC_TOOLS)
    assert counted.input_tokens == final.usage.input_tokens + final.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "42 metres"}]}
    history = [*ASK, {"role": "assistant", "content": final.content}, {"role": "user", "content": [result]}]
    answer = claude.messages.create(messages=history, tools=ANTHROPIC_TOOLS, tool_choice={"type": "none"}, **request)
    anthropic.types.Message.model_validate(answer.to_dict())
    assert "42" in answer.content[0].text


def test_reasoning_comes_apart_from_the_answer_in_all_three_protocols(thinker):
    sdk, claude = thinker
    extras = {"thinking_token_budget": 9, "seed": 3}
    message = (
        sdk.chat.completions.create(model="tiny", messages=ASK, tools=TOOLS, tool_choice=NAMED, extra_body=extras)
        .choices[0]
        .message
    )
    assert (len(message.reasoning) > 2, message.content, message.tool_calls[0].function.name) == (True, None, "stock")
    chunks = sdk.chat.completions.create(
        model="tiny", messages=ASK, tools=TOOLS, tool_choice=NAMED, extra_body=extras, stream=True
    )
    assert "".join(getattr(chunk.choices[0].delta, "reasoning", "") for chunk in chunks) == message.reasoning

    with sdk.responses.stream(
        model="tiny",
        input=ASK,
        tools=[{"type": "function", **FUNCTION}],
        tool_choice={"type": "function", "name": "stock"},
        extra_body=extras,
    ) as stream:
        reasoning, call = stream.get_final_response().output
    assert (reasoning.content[0].text, call.arguments) == (message.reasoning, message.tool_calls[0].function.arguments)

    options = {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    with claude.messages.stream(
        model="tiny", messages=ASK, max_tokens=5000, thinking={"type": "enabled", "budget_tokens": 9}, **options
    ) as stream:
        assert [block.type for block in stream.get_final_message().content] == ["thinking", "tool_use"]


def test_effort_and_earlier_reasoning_reach_the_template(serve):
    http = serve(chat_template=THINKS_AND_CALLS).http

    def rendered(**fields):
        tokens = http.post("/tokenize", json={"messages": ASK} | fields).json()["tokens"]
        return http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    assert rendered(reasoning_effort="high").endswith("high<think>")
    assert rendered(reasoning_effort="none").endswith("<think></think>")
    assert "assistant: Hm Yes" in rendered(messages=[*ASK, {"role": "assistant", "reasoning": "Hm", "content": "Yes"}])
    reply = http.post("/v1/chat/completions", json={"messages": ASK, "reasoning_effort": "none", "max_tokens": 5})
    assert reply.json()["choices"][0]["message"]["reasoning"] is None


def test_earlier_calls_reach_a_template_that_knows_only_content(serve):
    http = serve(chat_template="{{ tools }}<tool_call>{% for m in messages %}[{{ m.content }}]{% endfor %}").http
    call = {"id": "a", "type": "function", "function": {"name": "stock", "arguments": '{"fabric": "wool"}'}}
    body = {"messages": [*ASK, {"role": "assistant", "content": "Wait.", "tool_calls": [call]}], "tools": TOOLS}
    text = http.post("/detokenize", json={"tokens": http.post("/tokenize", json=body).json()["tokens"]}).json()[
        "prompt"
    ]
    assert text.endswith('[Wait.\n<tool_call>\n{"name": "stock", "arguments": {"fabric": "wool"}}\n</tool_call>]')


def test_an_agents_notes_stay_in_their_places_and_it_reasons_only_if_asked(serve):
    server = serve(chat_template=THINKS_AND_CALLS)
    turns = [("system", "B"), ("user", "C"), ("system", "D"), ("user", "E"), ("assistant", "F"), ("user", "G")]
    body = {"system": "A", "messages": [{"role": role, "content": text} for role, text in turns], "max_tokens": 3}
    expected = "system:  Asystem:  Buser:  Csystem:  Duser:  Eassistant:  Fuser:  Gnone<think></think>"
    counted = server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert counted == len(server.engine.get_tokenizer().encode(expected, add_special_tokens=False))
    assert [block["type"] for block in server.http.post("/v1/messages", json=body).json()["content"]] == ["text"]


def test_an_error_names_the_field_that_the_client_sent(serve):
    http = serve().http
    for route, body, name in [
        ("chat/completions", {"messages": ASK, "max_completion_tokens": 5000}, "max_completion_tokens"),
        ("responses", {"input": "a", "max_output_tokens": 5000}, "max_output_tokens"),
        ("messages", {"messages": ASK, "stop_sequences": ["a"] * 257}, "stop_sequences"),
    ]:
        assert name in http.post(f"/v1/{route}", json=body).json()["error"]["message"]


def test_tools_that_the_model_cannot_use_are_not_dropped_unless_the_server_is_told_to(serve, real):
    body = {"messages": ASK, "tools": TOOLS, "max_tokens": 300, "seed": 0}
    for settings, advice in (({}, "--chat-template"), ({"chat_template": "{{ tools }}"}, "--tool-call-parser")):
        http = serve(**settings).http
        error = http.post("/v1/chat/completions", json=body).json()["error"]
        assert (error["code"], error["param"]) == (400, "tools")
        assert advice in error["message"]
        assert "--ignore-unsupported-tools" in error["message"]
        assert http.post("/v1/chat/completions", json=body | {"tool_choice": NAMED}).json()["choices"][0]["message"][
            "tool_calls"
        ]
    http = serve(ignore_unsupported_tools=True).http
    with_tools, without = (
        http.post("/v1/chat/completions", json=each).json() for each in (body, body | {"tools": None})
    )
    assert with_tools["choices"] == without["choices"]
    with pytest.raises(ValueError, match="template ignores tools"):
        real(SMOL, "native").chat(ASK, tools=TOOLS)


def test_mistakes_come_in_each_protocols_own_shape(thinker):
    sdk, claude = thinker
    for fields, cause in [
        ({"previous_response_id": "resp_1"}, "response with id 'resp_1' was not found"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "only its provider runs"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image', but this model takes"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item with id 'a' was not found"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "'function_call' that is incomplete"),
        ({"reasoning": {"effort": "herculean"}}, "reasoning_effort is invalid"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            sdk.responses.create(**{"model": "tiny", "input": "hi"} | fields)
    with pytest.raises(anthropic.BadRequestError, match="'image'") as caught:
        claude.messages.create(model="tiny", max_tokens=5, messages=[{"role": "user", "content": [{"type": "image"}]}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.count_tokens(model="tiny", messages=ASK)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(model="other", max_tokens=5, messages=ASK)
