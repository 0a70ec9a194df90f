import json

import httpx
import openai
import pytest

from tests.support import SMOL, generate_one, greedy, run_cli
from treadle import SamplingParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_models(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    assert client.models.retrieve("smol").max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match="this server has smol"):
        client.chat.completions.create(model="gpt-4", messages=QUESTION)


def test_chat_equals_the_python_api_and_is_not_cut_at_16_tokens(client, smol):
    messages = [{"role": "user", "content": "What is a loom? Answer in one sentence."}]
    (expected,) = smol.chat(messages, greedy(None))
    reply = client.chat.completions.create(model="smol", messages=messages, temperature=0)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.outputs[0].text, "stop")
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == len(expected.outputs[0].token_ids) > 16
    assert reply.system_fingerprint.startswith("treadle-")


def test_a_streamed_chat_assembles_to_the_whole_one(client):
    request = {"model": "smol", "messages": QUESTION, "n": 3, "seed": 1, "max_completion_tokens": 40, "stop": ["."]}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        assembled = stream.current_completion_snapshot
    for ours, theirs in zip(assembled.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert (ours.finish_reason, ours.logprobs.content) == (theirs.finish_reason, theirs.logprobs.content)
        assert {len(entry.top_logprobs) for entry in ours.logprobs.content} == {2}
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], whole.usage.completion_tokens)
    # The second time the prompt was cached, and still counts in full.
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.prompt_tokens_details.cached_tokens) == (37, 32)


def test_logprob_bytes_join_across_half_characters(client):
    messages = [
        {"role": "user", "content": "Repeat this: 天気 😀"},
        {"role": "assistant", "content": "天気 😀 天気 😀 天気"},
    ]
    extras = {"continue_final_message": True}
    reply = client.chat.completions.create(
        model="smol", messages=messages, temperature=0, max_tokens=8, logprobs=True, extra_body=extras
    )
    entries = reply.choices[0].logprobs.content
    assert any("\ufffd" in entry.token for entry in entries)
    assert (
        b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == reply.choices[0].message.content
    )


@pytest.mark.parametrize("stream", [False, True])
def test_batched_prompts_with_samples_and_extras(client, smol, stream):
    prompts, extras = ["One day", "The sea is"], {"top_k": 30, "repetition_penalty": 1.2, "min_tokens": 2}
    expected = [
        each for result in smol.generate(prompts, SamplingParams(n=2, seed=7, **extras)) for each in result.outputs
    ]
    for prompt in (prompts, [smol.get_tokenizer().encode(each) for each in prompts]):
        reply = client.completions.create(
            model="smol", prompt=prompt, n=2, seed=7, stream=stream, extra_body=extras | {"return_token_ids": True}
        )
        joined = {}
        for choice in (choice for chunk in (reply if stream else [reply]) for choice in chunk.choices):
            text, token_ids = joined.get(choice.index, ("", []))
            joined[choice.index] = text + choice.text, token_ids + getattr(choice, "token_ids", [])
        assert list(joined.items()) == [(index, (each.text, each.token_ids)) for index, each in enumerate(expected)]


@pytest.mark.parametrize("bias", [{}, {"2": 100}])
def test_scoring_as_lm_eval_does_it(client, smol, bias):
    token_ids = smol.get_tokenizer().encode("The capital of France is Paris")
    reply = client.completions.create(
        model="smol", prompt=[token_ids], echo=True, logprobs=1, max_tokens=1, temperature=0, logit_bias=bias
    )
    logprobs = reply.choices[0].logprobs
    scored = generate_one(smol, {"prompt_token_ids": token_ids}, SamplingParams(max_tokens=0)).prompt_logprobs
    assert logprobs.token_logprobs[:-1] == [
        entry and entry[token].logprob for token, entry in zip(token_ids, scored, strict=True)
    ]
    assert logprobs.token_logprobs[-2] == max(logprobs.top_logprobs[-2].values())
    assert logprobs.text_offset[:6] == [0, 3, 11, 14, 21, 24]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 1)


def test_of_two_ids_that_read_the_same_the_better_is_listed(client, smol):
    prompt = {"prompt_token_ids": smol.get_tokenizer().encode("😀 😀")[:-1]}
    position = generate_one(smol, prompt, greedy(1, logprobs=20)).outputs[0].logprobs[0]
    same = [each.logprob for each in position.values() if each.decoded_token == "\ufffd"]
    reply = client.completions.create(
        model="smol", prompt=prompt["prompt_token_ids"], logprobs=20, max_tokens=1, temperature=0
    )
    assert len(same) > 1
    assert reply.choices[0].logprobs.top_logprobs[0]["\ufffd"] == max(same)


def test_what_guidellm_sends(smol_url):
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "stop": None,
        "ignore_eos": True,
        "max_completion_tokens": 5,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    text = httpx.post(f"{smol_url}/v1/chat/completions", json=body).text
    *events, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    counts = [json.loads(event)["usage"]["completion_tokens"] for event in events]
    assert (counts[0], counts[-1], counts == sorted(counts), done) == (0, 5, True, "[DONE]")
    assert "tool_calls" not in text
    assert text.count('"role"') == 1


def test_the_tokenizer_routes(smol_url, smol):
    with httpx.Client(base_url=smol_url) as http:
        tokens = http.post("/tokenize", json={"prompt": "Hi 天気<|im_end|>", "add_special_tokens": False}).json()[
            "tokens"
        ]
        assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "Hi 天気<|im_end|>"}
        assert (
            http.post("/tokenize", json={"messages": QUESTION}).json()["tokens"]
            == smol.chat(QUESTION, greedy(1))[0].prompt_token_ids
        )
        info = http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", smol.get_tokenizer().chat_template)


def test_bench_drives_a_server(smol_url):
    result = run_cli("bench", SMOL, "--base-url", f"{smol_url}/v1", "--only", "decode", "--repeat", 1, "--json")
    assert json.loads(result.stdout).keys() == {"workload", "tok_s", "first_token_ms", "between_tokens_ms"}
