"""Images on the command line."""

import json
import re

import pytest

from tests.frontend.histories import say
from tests.images.sending import FIRST, SECOND, data_url, image_part, saved, text_part
from tests.support import generate_one, greedy, run_cli
from treadle import LLM
from treadle.cli import batch_client, bulk
from treadle.cli.main import app

FLAGS = ["--dtype", "float32", "--max-model-len", "1024"]
GREEDY = ["--temperature", "0", "--max-tokens", "8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory)[0]


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, dtype="float32", max_model_len=1024)


def answer(llm, *messages, **options):
    return llm.chat(list(messages), greedy(8), use_tqdm=False, **options)[0]


def num_tokens_in(result):
    return list(map(int, re.findall(r"(\d+) tokens in", result.stderr)))


def test_an_image_implies_a_chat_unless_the_prompt_has_its_place(folder, llm, tmp_path):
    FIRST.save(path := tmp_path / "a.png")
    result = run_cli("generate", folder, "Which?", "--image", path, "--image", data_url(SECOND), *FLAGS, *GREEDY)
    expected = answer(llm, say("user", [image_part(FIRST), image_part(SECOND), text_part("Which?")]))
    assert (result.stdout, num_tokens_in(result)) == (expected.outputs[0].text + "\n", [len(expected.prompt_token_ids)])

    result = run_cli("generate", folder, "See <image> and", "--image", path, *FLAGS, *GREEDY)
    expected = generate_one(llm, {"prompt": "See <image> and", "multi_modal_data": {"image": FIRST}}, greedy(8))
    assert (result.stdout, num_tokens_in(result)) == (expected.outputs[0].text + "\n", [len(expected.prompt_token_ids)])


def test_a_chat_takes_images_with_its_first_message_and_later(folder, llm, tmp_path):
    FIRST.save(first := tmp_path / "a.png")
    SECOND.save(second := tmp_path / "b c.png")
    typed = f"One\n/image {tmp_path}/absent.png\n/image ~absent\n/image '{second}'\nTwo\n/clear\nThree\n"
    result = run_cli("chat", folder, "--image", first, *FLAGS, *GREEDY, input=typed)
    one = say("user", [image_part(FIRST), text_part("One")])
    reply = say("assistant", answer(llm, one).outputs[0].text)
    histories = [[one], [one, reply, say("user", [image_part(SECOND), text_part("Two")])], [say("user", "Three")]]
    assert num_tokens_in(result) == [len(answer(llm, *each).prompt_token_ids) for each in histories]
    assert result.stderr.count("cannot be read") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "no-model", "hi"], "--image absent.png is not a file"),
        (["chat", "no-model"], "--image absent.png is not a file"),
        (["generate", "no-model", "--input", "a", "--output", "b"], "--image cannot go with --input"),
    ],
)
def test_a_mistake_is_found_before_the_model_is(arguments, message):
    with pytest.raises(ValueError, match=message):
        app([*arguments, "--image", "absent.png"], standalone_mode=False)


@pytest.mark.parametrize("command", ["generate", "run-batch"])
def test_the_lines_of_a_file_have_images_but_reach_only_the_allowed_folder(folder, llm, tmp_path, monkeypatch, command):
    (tmp_path / "open").mkdir()
    FIRST.save(inside := tmp_path / "open/a.png")
    FIRST.save(outside := tmp_path / "a.png")
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    lines = []
    for index, url in enumerate([data_url(FIRST), outside.as_uri(), str(inside), inside.as_uri()]):
        body = {
            "messages": [say("user", [{"type": "image", "url": url}])],
            "temperature": 0,
            "max_tokens": 8,
            **options,
        }
        fields = body if command == "generate" else {"url": "/v1/chat/completions", "body": body}
        lines.append(json.dumps({"custom_id": str(index), **fields}))
    (tmp_path / "in").write_text("\n".join(lines))
    # The first line is as much as may be read ahead, so it has to end before any other begins.
    for module in (bulk, batch_client):
        monkeypatch.setattr(module, "MOST_CHARACTERS_IN_FLIGHT", len(lines[0]))
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--allowed-local-media-path", inside.parent]
    assert app(list(map(str, [command, folder, *files, *FLAGS])), standalone_mode=False) == 1

    results = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert [bool(each.get("error")) for each in results] == [False, True, True, False]
    expected = answer(llm, say("user", [image_part(FIRST)]), **options).outputs[0].text
    for each in results[::3]:
        text = each["text"] if command == "generate" else each["response"]["body"]["choices"][0]["message"]["content"]
        assert text == expected
