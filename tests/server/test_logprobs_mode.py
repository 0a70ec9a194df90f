import json

import pytest


def strict_json(response):
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=pytest.fail)


@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits"])
def test_tokens_that_could_not_be_drawn_are_left_out_and_the_json_stays_valid(serve, mode):
    http = serve({"logprobs_mode": mode}).http
    body = {"model": "tiny", "max_tokens": 3, "top_k": 2, "seed": 0, "ignore_eos": True}
    chat = body | {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 5}
    (choice,) = strict_json(http.post("/v1/chat/completions", json=chat))["choices"]
    assert [len(each["top_logprobs"]) for each in choice["logprobs"]["content"]] == [2, 2, 2]
    completion = body | {"prompt": "a", "logprobs": 5, "prompt_logprobs": 5}
    (choice,) = strict_json(http.post("/v1/completions", json=completion))["choices"]
    assert max(map(len, choice["logprobs"]["top_logprobs"])) <= 2
    assert len(choice["prompt_logprobs"][1]) >= 5

    ranked = http.post("/v1/completions", json=completion | {"best_of": 2})
    assert (ranked.status_code, "logprobs_mode" in ranked.text) == ((400, True) if "logits" in mode else (200, False))
