"""Every way in renders a conversation alike, and the fingerprint covers what decides an answer."""

import dataclasses
import functools
import threading

import pytest

from tests.support import greedy, wait_until
from treadle import LLM
from treadle.executor import identity

# Like SmolLM3's, it offers tools but leaves earlier calls to the text of a turn.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}<|end|>{% endfor %}"
    "{# <tool_call> #}"
)
TOOLS = [{"type": "function", "function": {"name": "cut"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "cut", "arguments": '{"size": 3}'}}
MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Cut it."}], "name": None},
    {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Done.", "tool_call_id": "1"},
]


def test_python_and_http_render_the_same_prompt(serve, tiny_folder):
    (result,) = LLM(tiny_folder).chat(MESSAGES, greedy(1), tools=TOOLS, chat_template=TEMPLATE)
    assert result.prompt == (
        "cut;system: Be brief.<|end|>user: Cut it.<|end|>"
        'assistant: Hm.<tool_call>\n{"name": "cut", "arguments": {"size": 3}}\n</tool_call><|end|>tool: Done.<|end|>'
    )
    body = {"messages": MESSAGES, "tools": TOOLS, "max_tokens": 1, "return_token_ids": True}
    reply = serve(chat_template=TEMPLATE).http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["prompt_token_ids"] == result.prompt_token_ids


def test_a_request_cannot_be_changed_through_what_its_caller_holds(tiny_folder):
    engine, token_ids, params = LLM(tiny_folder).llm_engine, [5, 6, 7], greedy(3, ignore_eos=True)
    handle = engine.add_request("a", {"prompt_token_ids": token_ids}, params)
    token_ids.clear()
    params.max_tokens = 9
    engine.step()[0].prompt_token_ids.clear()
    with pytest.raises(dataclasses.FrozenInstanceError):
        handle.request.prompt_token_ids = ()
    while engine.has_unfinished_requests():
        engine.step()
    output = handle.whole_output()
    assert (output.prompt_token_ids, len(output.outputs[0].token_ids)) == ([5, 6, 7], 3)


def test_the_fingerprint_changes_with_the_servers_own_settings_only_if_they_change_answers(serve):
    def fingerprint(**settings):
        reply = serve(**settings).http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
        return reply.json()["system_fingerprint"]

    changes = [{}, {"chat_template": TEMPLATE}, {"chat_template_kwargs": {"a": 1}}, {"tool_call_parser": "hermes"}]
    fingerprints = [fingerprint(**settings) for settings in changes]
    assert len(set(fingerprints)) == len(changes)
    assert fingerprint(max_pending_requests=5) == fingerprints[0]


@pytest.mark.parametrize(
    "limits", [{"_WAIT_SECONDS": 0}, {"_WAIT_SECONDS": 600, "_MOST_BYTES_TO_WAIT_FOR": 0}], ids=str
)
def test_a_server_answers_while_its_weights_are_still_being_hashed(serve, monkeypatch, limits):
    may_hash, content_hash = threading.Event(), identity.content_hash
    monkeypatch.setattr(identity, "content_hash", lambda *given: may_hash.wait() and content_hash(*given))
    for name, value in limits.items():
        monkeypatch.setattr(f"treadle.server.fingerprint.{name}", value)
    ask = functools.partial(serve().http.post, "/v1/completions", json={"prompt": "a", "max_tokens": 1})
    early = ask().json()
    may_hash.set()
    assert (early["system_fingerprint"], early["usage"]["completion_tokens"]) == (None, 1)
    wait_until(lambda: ask().json()["system_fingerprint"])
