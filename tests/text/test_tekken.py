"""Mistral's tekken.json, against mistral-common and the real files in its package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.frontend.histories import renderer_of, say
from tests.support import ROOT, greedy, reference_logits, save_tiny_model
from tests.text.vocabularies import as_ollama_reads_json, random_texts, written
from treadle import LLM, CheckpointError, InvalidRequestError, SamplingParams, StructuredOutputsParams
from treadle.text.answers import calls
from treadle.text.answers.tools import ToolUse
from treadle.text.detokenizer import Detokenizer, Vocabulary
from treadle.text.gguf_tokenizer import tokenizer_from_gguf
from treadle.text.pipelines import PRE_TOKENIZERS
from treadle.text.tokenizer import Tokenizer

PACKAGES = ROOT / "build/mistral-common"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PACKAGES.exists(), reason="`make test` has not installed mistral-common"),
]
REAL_FILE = PACKAGES / "mistral_common/data/tekken_240911.json"
VERSIONS = ["v3", "v7", "v11", "v13", "v15"]
SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[PREFIX]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    *("[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"),
]
SMALL_SIZE = 3000
TEXTS = random_texts(count=500)
TOOLS = [
    {"type": "function", "function": {"parameters": {"type": "object"}, "name": "weather", "description": "a<b 天気"}},
    {"type": "function", "function": {"name": "time", "strict": True}},
]
CALLS = [
    {"id": "abcdefgh1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"天"}'}},
    {"id": "abcdefgh2", "type": "function", "function": {"name": "time", "arguments": "{}"}},
]
CALLED = [
    say("system", "Be brief."),
    say("user", "Weather?"),
    say("assistant", None, tool_calls=CALLS),
    say("tool", '{"sky": "blue"}', tool_call_id="abcdefgh1"),
    say("tool", 'It is "noon"', tool_call_id="abcdefgh2"),
]
CHATS = [
    {"messages": [say("user", "Hi")]},
    {"messages": [say("system", "Be brief."), say("user", " Hi\n"), say("assistant", "Yes?  "), say("user", "Why?")]},
    {"messages": [say("system", "One."), say("system", "Two."), say("user", "a"), say("user", "b")]},
    {"messages": [say("user", "What are [INST], </s> and <SPECIAL_900>?")]},
    {"messages": CALLED, "tools": TOOLS},
    {"messages": [*CALLED, say("assistant", "Blue."), say("user", "Thanks")], "tools": TOOLS},
]
THOUGHT = [say("user", "Hi"), say("assistant", "Yes?", reasoning="Hm."), say("user", "Why?")]
LATER_CHATS = {"v13": [{"messages": THOUGHT}], "v15": [{"messages": THOUGHT, "reasoning_effort": "high"}]}


def chats_of(version):
    return CHATS + LATER_CHATS.get(version, [])


def folder_with(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The real file, which is of version 3, and its first tokens under each version."""
    root = tmp_path_factory.mktemp("tekken")
    (root / "real").mkdir()
    shutil.copy(REAL_FILE, root / "real/tekken.json")
    real = json.loads(REAL_FILE.read_text())
    for version in VERSIONS:
        config = real["config"] | {"version": version, "default_vocab_size": SMALL_SIZE}
        content = {"config": config, "vocab": real["vocab"][:SMALL_SIZE]}
        if version not in ("v3", "v7"):
            special = SPECIAL_TOKENS + ["[THINK]", "[/THINK]"] * (version != "v11")
            content["special_tokens"] = [{"rank": rank, "token_str": token} for rank, token in enumerate(special)]
        if version == "v15":
            effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
            content["model_settings_builder"] = {"reasoning_effort": effort}
        folder_with(root / version, content)
    return {folder.name: folder for folder in root.iterdir()}


@pytest.fixture(scope="module")
def expected(folders):
    """By the folder's name, the ids of `TEXTS` and then of the chats."""
    questions = {str(folder / "tekken.json"): TEXTS + chats_of(name) for name, folder in folders.items()}
    command = [sys.executable, "-P", Path(__file__).with_name("ask_mistral_common.py")]
    environment = os.environ | {"PYTHONPATH": str(PACKAGES)}
    answers = json.loads(subprocess.check_output(command, input=json.dumps(questions).encode(), env=environment))
    return {Path(path).parent.name: ids for path, ids in answers.items()}


@pytest.fixture(scope="module")
def converted(folders):
    """The small vocabulary as transformers converts it to a tokenizer.json."""
    return MistralConverter(str(folders["v13"] / "tekken.json")).converted()


def test_a_real_file_encodes_and_streams_as_mistral_common_does(folders, expected):
    tokenizer = Tokenizer.from_folder(folders["real"])
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.pad_token_id) == (131072, 2, 11)
    vocabulary = Vocabulary(tokenizer)
    for text, token_ids in zip(TEXTS, expected["real"], strict=False):
        assert tokenizer.encode(text) == token_ids
        stream = Detokenizer(vocabulary, [], skip_special_tokens=True)
        assert "".join(map(stream.push, token_ids)) + stream.flush() == text
        assert b"".join(map(vocabulary.bytes_of, token_ids[1:])) == text.encode()


@pytest.mark.parametrize("name", ["real", *VERSIONS])
def test_chats_get_mistral_commons_ids(folders, expected, name):
    renderer = renderer_of(Tokenizer.from_folder(folders[name]))
    for chat, token_ids in zip(chats_of(name), expected[name][len(TEXTS) :], strict=True):
        variables = {key: value for key, value in chat.items() if key == "reasoning_effort"}
        prompt = renderer.render(chat["messages"], tools=chat.get("tools"), chat_template_kwargs=variables)
        assert renderer.tokenise(prompt) == token_ids, prompt.text


@pytest.mark.parametrize(
    ("version", "call_format", "thinks"),
    [("v7", calls.MISTRAL, False), ("v11", calls.MISTRAL_ARGS, False), ("v13", calls.MISTRAL_ARGS, True)],
)
def test_answers_are_read_as_the_version_writes_them(folders, version, call_format, thinks):
    renderer = renderer_of(Tokenizer.from_folder(folders[version]))
    turn = renderer.render([say("user", "Hi")], tools=TOOLS, tool_use=ToolUse()).turn
    assert (turn.calls, bool(turn.reasoning)) == (call_format, thinks)


def test_a_model_with_only_tekken_json_chats_and_follows_a_grammar(folders, expected, tmp_path):
    reference = save_tiny_model(tmp_path, "mistral", vocab_size=SMALL_SIZE)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    shutil.copy(folders["v13"] / "tekken.json", tmp_path)
    llm = LLM(tmp_path, dtype="float32")
    (result,) = llm.chat(CHATS[1]["messages"], greedy(1, logprobs=5))
    assert result.prompt_token_ids == expected["v13"][len(TEXTS) + 1]
    logprobs = torch.as_tensor(reference_logits(reference, result.prompt_token_ids))[-1].log_softmax(-1)
    for token_id, ours in result.outputs[0].logprobs[0].items():
        assert ours.logprob == pytest.approx(logprobs[token_id].item(), abs=1e-4)
    wanted = StructuredOutputsParams(regex=r"天気 (is|was) [a-z]{5} [0-9]{2}")
    (result,) = llm.generate("Hi", SamplingParams(seed=0, max_tokens=40, structured_outputs=wanted))
    assert re.fullmatch(wanted.regex, result.outputs[0].text)


def test_tokenizer_json_wins_but_gets_tekkens_pattern_and_template(folders, expected, converted, tmp_path):
    description = json.loads(converted.to_str())
    description["pre_tokenizer"]["pretokenizers"] = PRE_TOKENIZERS["llama3"]
    published = tokenizers.Tokenizer.from_str(json.dumps(description))
    published.add_tokens(["<tuned>"])
    published.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(folders["v13"] / "tekken.json", tmp_path)
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert tokenizer.encode("<tuned>") == [SMALL_SIZE]
    without_bos = [token_ids[1:] for token_ids in expected["v13"][: len(TEXTS)]]
    assert tokenizer(TEXTS).input_ids == without_bos != [published.encode(text).ids for text in TEXTS]
    assert tokenizer.apply_chat_template(CHATS[0]["messages"], return_dict=False) == expected["v13"][len(TEXTS)]


def test_a_published_template_wins(folders, tmp_path):
    shutil.copy(folders["v7"] / "tekken.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}own")
    assert Tokenizer.from_folder(tmp_path).apply_chat_template([say("user", "Hi")], tokenize=False) == "<s>own"


@pytest.mark.parametrize("architecture", ["mistral3", "llama"])
def test_ollamas_file_of_it_gives_the_same_ids(expected, converted, tmp_path, architecture):
    vocabulary = as_ollama_reads_json(converted, bos="<s>", eos="</s>")
    tokenizer = tokenizer_from_gguf(written(tmp_path / "blob", architecture, vocabulary))
    assert tokenizer(TEXTS).input_ids == expected["v13"][: len(TEXTS)]


@pytest.mark.parametrize("name", ["tekken", "pixtral"])
def test_both_of_llama_cpps_names_for_it_give_the_same_ids(expected, converted, tmp_path, name):
    vocabulary = as_ollama_reads_json(converted, bos="<s>", eos="</s>") | {"pre": name}
    del vocabulary["scores"], vocabulary["add_bos_token"]
    tokenizer = tokenizer_from_gguf(written(tmp_path / "file", "mistral3", vocabulary))
    assert tokenizer(TEXTS).input_ids == expected["v13"][: len(TEXTS)]


def test_a_later_version_encodes_and_asks_for_a_template(folders, expected, tmp_path):
    content = json.loads((folders["v13"] / "tekken.json").read_text())
    content["config"]["version"] = "v99"
    tokenizer = Tokenizer.from_folder(folder_with(tmp_path, content))
    assert tokenizer(TEXTS).input_ids == expected["v13"][: len(TEXTS)]
    with pytest.raises(InvalidRequestError, match="no chat template"):
        tokenizer.apply_chat_template([say("user", "Hi")])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"version": "v13"}, "lists no special tokens"),
        ({"default_vocab_size": 10**6}, "does not have the ranks"),
        ({"default_num_special_tokens": 10**12}, "do not fit"),
        ({"pattern": "("}, "not a valid tokenizer"),
    ],
)
def test_a_damaged_file_is_named(folders, tmp_path, config, message):
    content = json.loads((folders["v7"] / "tekken.json").read_text())
    with pytest.raises(CheckpointError, match=rf"tekken\.json.* {message}"):
        Tokenizer.from_folder(folder_with(tmp_path, content | {"config": content["config"] | config}))
