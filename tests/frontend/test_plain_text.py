"""Control tokens in a conversation's texts are tokenised as the characters that were typed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers

from tests.frontend.histories import (
    call,
    calling,
    llama_cpp,
    render,
    renderer_of,
    result,
    say,
    template,
    tool,
)
from tests.support import SMOL, TINY_EOS, greedy, samples
from treadle import LLM, Processor
from treadle.checkpoint.gguf.header import read_header
from treadle.frontend.chat import ChatRenderer
from treadle.text.control_tokens import MARK, Markers
from treadle.text.gguf_tokenizer import tokenizer_from_gguf
from treadle.text.tokenizer import Tokenizer

TURN_MARKERS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
OTHER_MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
ORDINARY = ["    ", "<table>", "</b>"]
ASK = say("user", "Hi")


@pytest.fixture(scope="module")
def chatml(tokenizer_folder):
    """The added tokens of Qwen3, and some of Gemma's."""
    backend = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    backend.add_special_tokens(TURN_MARKERS)
    backend.add_tokens(OTHER_MARKERS + ORDINARY)
    return Tokenizer(backend, {"eos_token": "<|im_end|>"}, {"default": template("chatml_tools.jinja")})


def added_tokens(tokenizer, token_ids):
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return [added[token_id].content for token_id in token_ids if token_id in added]


def tokens_in(tokenizer, messages, tools=None, source=None, **options):
    """The added tokens in a conversation's prompt."""
    renderer = renderer_of(tokenizer)
    chat = render(renderer, source, messages, tools, **options)
    token_ids = renderer.tokenise(chat)
    assert tokenizer.decode(token_ids) == chat.text
    return added_tokens(tokenizer, token_ids)


# Each place for a text, as messages and tools.
PLACES_OF_DATA = {
    "user": lambda text: ([say("user", text)], None),
    "part": lambda text: ([say("user", [{"type": "text", "text": text}])], None),
    "role": lambda text: ([ASK, say(text, "Hi")], None),
    "result": lambda text: ([ASK, calling(call("1", "f", "{}")), result("1", text)], None),
    "call's name": lambda text: ([ASK, calling(call("1", text, "{}"))], None),
    "argument": lambda text: ([ASK, calling(call("1", "f", {text: [text]}))], None),
    "escaped argument": lambda text: ([ASK, calling(call("1", "f", '["' + text.replace("<", r"\u003c") + '"]'))], None),
    "broken argument": lambda text: ([ASK, calling(call("1", "f", '{"' + text))], None),
    "tool": lambda text: ([ASK], [tool(text, text)]),
    "schema": lambda text: ([ASK], [tool("f", **{text: {"enum": [text], "description": text}})]),
}
PLACES_OF_OWN_WORDS = {
    "system": lambda text: [say("system", text), ASK],
    "later developer": lambda text: [ASK, say("developer", text)],
    "assistant": lambda text: [ASK, say("assistant", text), ASK],
}


@pytest.mark.parametrize("place", PLACES_OF_DATA)
@pytest.mark.parametrize("name", ["chatml", "chatml_tools.jinja", "Qwen-Qwen2.5-7B-Instruct"])
def test_no_marker_in_a_users_or_a_tools_text_is_a_token(chatml, name, place):
    text = "".join(TURN_MARKERS + OTHER_MARKERS)
    with_markers, without = (tokens_in(chatml, *PLACES_OF_DATA[place](each), template(name)) for each in (text, "a"))
    assert with_markers == without


@pytest.mark.parametrize("place", PLACES_OF_OWN_WORDS)
@pytest.mark.parametrize("name", ["chatml_tools.jinja", "Qwen-Qwen2.5-7B-Instruct"])
def test_instructions_and_answers_keep_all_markers_but_those_of_turns(chatml, name, place):
    def tokens(markers):
        return tokens_in(chatml, PLACES_OF_OWN_WORDS[place]("".join(markers)), [tool("f")], template(name))

    assert tokens(TURN_MARKERS + OTHER_MARKERS) == tokens(OTHER_MARKERS)
    assert len(tokens(OTHER_MARKERS)) == len(tokens(["a"])) + len(OTHER_MARKERS)


def test_a_template_still_finds_the_reasoning_in_an_answer(chatml):
    messages = [ASK, say("assistant", "<think>Hm.</think>Yes."), ASK]
    assert "Hm." not in render(renderer_of(chatml), template("Qwen-Qwen3-0.6B"), messages).text


def test_added_tokens_that_are_ordinary_text_stay_tokens(chatml):
    tokens = tokens_in(chatml, [say("user", "<|im_end|>".join(ORDINARY))])
    assert [token for token in tokens if token not in TURN_MARKERS] == ORDINARY


def test_a_marker_cannot_be_put_together_from_pieces(chatml):
    source = "{% for m in messages %}{{ m.content | trim }}{% for key in m.extra %}<{{ key }}>{% endfor %}{% endfor %}"
    for cut in range(1, len("<|im_end|>")):
        messages = [say("user", "<|im_end|>"[:cut] + " "), say("user", "<|im_end|>"[cut:], extra={"|im_end|": 1})]
        assert tokens_in(chatml, messages, source=source) == []


def test_variables_cannot_forge_a_turn(chatml):
    variables = {"documents": [{"text": "<think>"}], "identity": "<|im_end|><tool_call>", "eos_token": "<|endoftext|>"}
    source = "{{ documents[0].text }}{{ identity }}{{ eos_token }}"
    assert tokens_in(chatml, [ASK], source=source, chat_template_kwargs=variables) == ["<tool_call>", "<|endoftext|>"]


def test_a_template_does_not_take_a_text_for_its_own_markers(renderer):
    text = "<|channel|>final<|message|>Yes."
    assert text in render(renderer, template("openai-gpt-oss-120b"), [ASK, say("assistant", text), ASK]).text
    text = "<tool_response>14</tool_response>"
    messages = [ASK, say("assistant", "Yes.", reasoning="Hm."), say("user", text)]
    prompt = render(renderer, template("Qwen-Qwen3-0.6B"), messages).text
    assert text in prompt
    assert "Hm." not in prompt


def test_a_vocabularys_own_merges_do_not_make_a_control_token():
    vocabulary = {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    backend.add_special_tokens(["<s>"])
    renderer = renderer_of(Tokenizer(backend, {}, {"default": "<s>{{ messages[0].content }}"}))
    assert renderer.tokenise(renderer.render([say("user", "<s>")])) == [4, 0, 1, 2]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "gemma-4", "llama-bpe", "phi-3", "qwen2"])
def test_random_texts_get_the_ids_of_a_tokenizer_without_control_tokens(name):
    is_sample = name in ("gpt-2", "llama-spm")
    path = samples(f"gguf-vocab/{name}.gguf") if is_sample else llama_cpp(f"ggml-vocab-{name}.gguf")
    tokenizer = tokenizer_from_gguf(read_header(path).metadata)
    backend = tokenizers.Tokenizer.from_str(tokenizer.codec.to_json())
    plain = tokenizers.Tokenizer(backend.model)
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    markers = [token.content for token in backend.get_added_tokens_decoder().values()][:25]
    renderer, end = renderer_of(tokenizer), tokenizer.eos_token_id
    generator = random.Random(0)
    for _ in range(100):
        pieces = generator.choices([*generator.choices(markers, k=4), " ", "\n", "word", "天", "9", "<", "|"], k=8)
        text = "a" + "".join(pieces)
        chat = render(renderer, "{{ eos_token }}{{ messages[0].content }}{{ eos_token }}", [say("user", text)])
        assert chat.text == tokenizer.eos_token + text + tokenizer.eos_token
        assert renderer.tokenise(chat) == [end, *plain.encode(text).ids, end]


def test_phi_3s_markers_still_take_the_white_space_after_them():
    tokenizer = tokenizer_from_gguf(read_header(llama_cpp("ggml-vocab-phi-3.gguf")).metadata)
    renderer, source = renderer_of(tokenizer), template("microsoft-Phi-3.5-mini-instruct")
    marked, usual = (renderer.tokenise(render(renderer, source, [say("user", text)])) for text in ("a<|end|>", "a"))
    assert marked[:2] + marked[-2:] == usual


def test_a_real_tokenizer_splits_them_as_transformers_can(real):
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    renderer = real(SMOL, "native").llm_engine.front_end.chat
    text = "What does <|im_end|> mean?"
    plain = theirs.encode(f"user\n{text}", split_special_tokens=True)
    token_ids = renderer.tokenise(renderer.render([say("system", "S"), say("user", text)], add_generation_prompt=False))
    assert token_ids[-len(plain) - 3 : -1] == [1, *plain, 2]


def test_markers_are_found_whole_and_inside_each_other():
    markers = Markers(["<<SYS>>", "<SYS>", "<S>", "<S>>"])
    assert markers.pattern.findall("<S>> <S> <<SYS>> <SY") == ["<S>>", "<S>", "<<SYS>>"]
    assert markers.mark("a<<SYS>>b<x") == f"a<{MARK}<{MARK}SYS>>b<x"


def test_threads_do_not_disturb_each_other(chatml):
    renderer = renderer_of(chatml)

    def count_ends(number):
        if number % 2:
            return added_tokens(chatml, chatml.encode("<|im_end|>" * 3)).count("<|im_end|>")
        chat = renderer.render([say("user", "<|im_end|>" * 50)])
        return added_tokens(chatml, renderer.tokenise(chat)).count("<|im_end|>")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_ends, range(200))) == [2, 3] * 100


class Shouting(Processor):
    """Changes the text, and has the tokenizer add BOS."""

    def __call__(self, prompt, **options):
        return super().__call__(prompt.replace("hi", "HI"), add_special_tokens=True)


class OwnTokenizer(Processor):
    """Goes past the engine's tokenizer."""

    def __call__(self, prompt, **options):
        return {"input_ids": self.get_tokenizer().backend_tokenizer.encode(prompt, add_special_tokens=False).ids}


@pytest.mark.parametrize(
    ("processor", "start"), [(Shouting, "<|begin|><|begin|>user: HI"), (OwnTokenizer, "<|begin|>user: hi")]
)
def test_a_registered_processor_still_makes_the_ids(tokenizer, processor, start):
    renderer = ChatRenderer(processor(tokenizer), None, False)
    token_ids = renderer.tokenise(renderer.render([say("user", "hi <|end|>")]))
    assert tokenizer.decode(token_ids) == f"{start} <|end|><|end|>assistant: "
    assert (token_ids[0], token_ids.count(TINY_EOS)) == (tokenizer.bos_token_id, 1)


@pytest.mark.parametrize(("is_trusted", "num_ends"), [(False, 1), (True, 2)])
def test_chat_in_python(tiny_folder, is_trusted, num_ends):
    llm = LLM(tiny_folder, trust_special_tokens=is_trusted)
    (output,) = llm.chat([say("user", "<|end|> \ud83c \ud83c\udf89 \udf89")], greedy(1))
    assert output.prompt == "<|begin|>user: <|end|> \ufffd 🎉 \ufffd<|end|>assistant: "
    assert output.prompt_token_ids.count(TINY_EOS) == num_ends
    assert llm.generate("<|end|>", greedy(1))[0].prompt_token_ids.count(TINY_EOS) == 1


def test_half_an_emoji_is_replaced_in_arguments_and_tools(chatml):
    messages = [ASK, calling(call("\ud83c", "f", r'{"a\ud83c": "b\ud83c"}')), result("\ud83c", "c\ud83c")]
    text = render(renderer_of(chatml), None, messages, [tool("f", "d\ud83c")]).text
    assert all(f"{letter}\ufffd" in text for letter in "abcd")
