import json
import subprocess
import sys

import pytest
import transformers

from tests.support import GPT2, SMOL, TINY_BOS, TINY_TEMPLATE, copy_model, edit_json, greedy, samples
from treadle import LLM, InvalidRequestError, Processor, register_processor
from treadle.text import processor
from treadle.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hi, a<b & 天気"}]
TALK = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": "Yes? "}]
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "a<b & 天気",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}},
    },
}


@pytest.fixture(scope="module")
def both(real):
    return real(SMOL, "native").get_tokenizer(), transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.mark.parametrize(("name", "fixture"), [(SMOL, "smol"), (GPT2, "gpt2")])
def test_everyday_calls_answer_as_transformers_does(request, name, fixture):
    ours, theirs = request.getfixturevalue(fixture).get_tokenizer(), transformers.AutoTokenizer.from_pretrained(name)
    text = "Hello , 天気 😀 it's<|endoftext|> here"
    ids = theirs.encode(text)
    for call in [
        lambda t: (len(t), t.vocab_size, t.get_vocab(), t.encode(text), t.tokenize(text), t(text).input_ids),
        lambda t: (dict(t([text, "b"])), t(text, return_tensors="np")["input_ids"].tolist()),
        lambda t: t.batch_decode(t(text, return_tensors="pt")["input_ids"], skip_special_tokens=True),
        lambda t: (t.decode(ids), t.decode(ids[0]), t.convert_ids_to_tokens(ids), t.convert_tokens_to_ids(["a", "b"])),
        lambda t: (t.bos_token, t.bos_token_id, t.eos_token, t.eos_token_id, t.pad_token, t.pad_token_id),
    ]:
        assert call(ours) == call(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {
            "continue_final_message": True,
            "chat_template": "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}",
        },
        {
            "chat_template": "{{ strftime_now('%Y') }} {{ eos_token }}"
            " {{ tools | tojson }}{{ tools | tojson(indent=2) }}",
            "tools": [TOOL],
        },
        {
            "chat_template": "{% for m in messages %}\n  {% generation %}{{ m.role }}{% endgeneration %}"
            "\n{% break %}{% endfor %}\n"
        },
        {"chat_template": "{{ mood }}{{ tools is none }}{{ documents is none }}", "mood": "calm"},
    ],
)
def test_templates_render_as_in_transformers(both, options):
    ours, theirs = (each.apply_chat_template(TALK, tokenize=False, **options) for each in both)
    assert ours == theirs
    ours, theirs = (dict(each.apply_chat_template(TALK, **options)) for each in both)
    assert ours == theirs


@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_published_templates_render_as_in_transformers(both, tools):
    paths = list(samples("chat-templates").glob("*.jinja"))
    assert paths
    for path in paths:
        options = {"tools": tools, "chat_template": path.read_text(), "tokenize": False, "add_generation_prompt": True}
        ours, theirs = (each.apply_chat_template([*TALK[1:], *HELLO], **options) for each in both)
        assert ours == theirs, path.name


def test_parts_null_content_and_replayed_tool_calls(both):
    call = {"type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": "天気"})}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    template = "{{ messages | join(attribute='content') }}{{ messages[1].tool_calls[0].function.arguments | tojson }}"
    assert both[0].apply_chat_template(messages, chat_template=template, tokenize=False) == 'a\nb{"city": "天気"}'


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        (HELLO, "{{ raise_exception('no users') }}", "no users"),
        (HELLO, "{{ messages.__class__.__mro__ }}", "unsafe"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "takes only text"),
        ([{"content": "hi"}], None, "role"),
        ([{"role": "user", "contnet": "hi"}], None, "no content"),
        ([], None, "at least one"),
    ],
)
def test_bad_conversations_are_refused(tiny, messages, template, message):
    with pytest.raises(InvalidRequestError, match=message):
        tiny().chat(messages, chat_template=template)


def test_there_is_one_bos_at_every_entry_point(tiny):
    llm = tiny()
    for token_ids in (
        llm.chat(HELLO, greedy(1))[0].prompt_token_ids,
        llm.generate("hi", greedy(1))[0].prompt_token_ids,
        llm.llm_engine.processor.apply_chat_template(HELLO)["input_ids"],
        llm.get_tokenizer().apply_chat_template(HELLO, return_dict=False),
    ):
        assert (token_ids[0], token_ids.count(TINY_BOS)) == (TINY_BOS, 1)
    assert TINY_BOS not in llm.llm_engine.processor("hi")["input_ids"]


def test_every_way_to_store_templates_and_special_tokens(tiny_folder, tmp_path):
    folder = copy_model(tiny_folder, tmp_path)
    named = [{"name": "default", "template": "plain{{ bos_token }}"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named, bos_token={"content": "<|pad|>", "lstrip": False})

    def render(**options):
        return Tokenizer.from_folder(folder).apply_chat_template(HELLO, tokenize=False, **options)

    assert (render(), render(tools=[TOOL]), render(chat_template="tool_use")) == ("plain<|pad|>", "tools", "tools")
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffrom\r\nfile\r\n")
    assert render() == "from\nfile"


def test_a_broken_template_disables_chat_only(tiny_folder, tmp_path):
    folder = copy_model(tiny_folder, tmp_path)
    (folder / "chat_template.jinja").write_text("{% for %}")
    llm = LLM(folder)
    with pytest.raises(InvalidRequestError, match="template is broken at line 1"):
        llm.chat(HELLO)
    assert llm.generate("hi")[0].finished
    assert llm.chat(HELLO, chat_template=TINY_TEMPLATE)[0].finished


def test_a_registered_processor_serves_its_model_type(tiny, monkeypatch):
    monkeypatch.setattr(processor, "_PROCESSORS", processor._PROCESSORS.copy())

    @register_processor("llama")
    class Shouting(Processor):
        def __call__(self, prompt, **options):
            return super().__call__(prompt.upper(), **options)

    llm = tiny()
    assert llm.generate("hi")[0].prompt_token_ids == llm.get_tokenizer().encode("HI")


def test_padding_and_truncation_as_in_transformers(tiny_folder, both):
    for options in ({"padding": True}, {"padding": "max_length", "truncation": True, "max_length": 3}):
        ours, theirs = (dict(each(["one two three four", "a"], **options)) for each in both)
        assert ours == theirs
    with_bos = Tokenizer.from_folder(tiny_folder), transformers.AutoTokenizer.from_pretrained(tiny_folder)
    ours, theirs = (
        each.encode("abcdef", truncation=True, max_length=3, return_tensors="pt").tolist() for each in with_bos
    )
    assert ours == theirs


TOKENIZERS_THAT_COME_AND_GO = """
import pathlib, random, sys
import psutil
from treadle.text.tokenizer import Tokenizer

draw = random.Random(0)
for _ in range(4):
    words = ["".join(draw.choices("abcdefgh", k=200)) for _ in range(2000)]
    Tokenizer.from_folder(pathlib.Path(sys.argv[1]))(words)
    print(psutil.Process().memory_info().rss)
"""


def test_a_tokenizer_leaves_no_words_behind(tiny_folder):
    """The library would keep 13 MB for each tokenizer. In pytest's process, reuse of freed memory would hide that."""
    output = subprocess.check_output([sys.executable, "-c", TOKENIZERS_THAT_COME_AND_GO, tiny_folder])
    _, second, _, last = map(int, output.split())
    assert last - second < 8 << 20
