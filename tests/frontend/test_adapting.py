"""What each kind of history becomes, and that a history which needs no change gets none."""

import copy
import re
from functools import reduce

import pytest
import transformers
from openai.types.chat import ChatCompletionMessageFunctionToolCall

from tests.frontend.histories import (
    SAMPLE_TEMPLATES,
    SCHEMAS,
    TEMPLATES,
    TOOLS,
    call,
    calling,
    render,
    renderer_of,
    result,
    say,
    template,
    tool,
)
from treadle import InvalidRequestError, Processor
from treadle.frontend.chat import ChatRenderer

GEMMA4 = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
QWEN3 = "Qwen-Qwen3-0.6B"
QWEN35 = "Qwen3.5-4B"

SYSTEM, ASK, ANSWER, AGAIN = say("system", "S"), say("user", "Q"), say("assistant", "A"), say("user", "R")
STOCK, PRICE = call("stock0001", "stock", {"sku": "B12"}), call("price0001", "price", {"sku": "C34"})
ROUND = [calling(STOCK, content=""), result("stock0001", "14")]
TWO_CALLS = [calling(STOCK, PRICE, content=""), result("stock0001", "14"), result("price0001", "2.50")]


@pytest.fixture
def prompt(renderer):
    return lambda name, *arguments, **options: render(renderer, template(name), *arguments, **options).text


def in_order(text, *pieces):
    return re.search(".*".join(map(re.escape, pieces)), text, re.DOTALL)


WHOLE_HISTORIES = [
    ([ASK, ANSWER, AGAIN], ["chatml", *SAMPLE_TEMPLATES, GEMMA4, QWEN35]),
    ([SYSTEM, ASK, ANSWER, AGAIN], ["chatml", *(name for name in SAMPLE_TEMPLATES if "gemma" not in name), QWEN35]),
    ([ASK, *ROUND, ANSWER, AGAIN], ["chatml_tools.jinja", GEMMA4, GPT_OSS, LLAMA, NEMO, QWEN3, QWEN35]),
    ([ASK, *TWO_CALLS], ["chatml_tools.jinja", GEMMA4, NEMO, QWEN3, QWEN35]),
    ([ASK, TWO_CALLS[0], TWO_CALLS[2], TWO_CALLS[1]], [GEMMA4, NEMO]),
    ([ASK, calling(STOCK, content="Wait."), ROUND[1], AGAIN], ["chatml_tools.jinja", GPT_OSS, QWEN3, QWEN35]),
    ([SYSTEM, SYSTEM, ASK, SYSTEM, AGAIN, ANSWER, ANSWER], ["chatml", GEMMA4, LLAMA, QWEN3]),
    ([ASK, AGAIN, ANSWER, ANSWER, ASK], [GPT_OSS, QWEN35]),
    ([ANSWER, result("gone", "14"), calling(call("c", "stock", '{"sku'), content="")], ["chatml_tools.jinja", QWEN3]),
]


@pytest.mark.parametrize(("messages", "name"), [(each, name) for each, names in WHOLE_HISTORIES for name in names])
def test_a_history_that_the_template_takes_whole_gets_transformers_ids(renderer, tokenizer_folder, messages, name):
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    for tools in (None, TOOLS):
        options = {"tools": tools, "chat_template": template(name), "add_generation_prompt": True}
        chat = render(renderer, template(name), messages, tools)
        assert chat.text == theirs.apply_chat_template(messages, tokenize=False, **options)
        assert renderer.tokenise(chat) == theirs.apply_chat_template(messages, **options)["input_ids"]


def test_turns_are_joined_and_stood_in_for(prompt):
    messages = [SYSTEM, say("developer", "D"), ASK, say("system", "N"), AGAIN, ANSWER, ANSWER, say("user", None)]
    expected = "<user>S\n\nD\n\nQ\n\nN\n\nR<assistant>A\n\nA<user>(no message)"
    assert prompt("only alternating turns", messages) == expected
    assert prompt("only alternating turns", [ANSWER, ASK]) == "<user>(no message)<assistant>A<user>Q"


def test_calls_and_results_become_text_where_the_template_knows_neither(prompt):
    assert prompt("drops what it does not know", [ASK, *ROUND, say("critic", "No.")]) == (
        '<user>Q<assistant><tool_call>\n{"name": "stock", "arguments": {"sku": "B12"}}\n</tool_call>'
        "<user>The tool stock returned:\n14<user>critic: No."
    )
    assert "<|im_start|>critic\nNo." in prompt("chatml", [ASK, say("critic", "No.")])


@pytest.mark.parametrize(
    "turns",
    [
        TWO_CALLS,
        [TWO_CALLS[0], TWO_CALLS[2], TWO_CALLS[1]],
        [calling(STOCK), calling(PRICE), TWO_CALLS[2], TWO_CALLS[1]],
        [calling(STOCK["function"], PRICE["function"]), say("tool", "14"), say("tool", "2.50")],
        [calling(STOCK, PRICE), say("function", "2.50", name="price"), say("function", "14", name="stock")],
        [calling(*map(ChatCompletionMessageFunctionToolCall.model_validate, [
            call("stock0001", "stock", '{"sku": "B12"}'), call("price0001", "price", '{"sku": "C34"}')
        ])), *TWO_CALLS[1:]],
    ],
    ids=["in order", "reversed", "a message each", "no ids", "by name", "the SDK's objects"],
)  # fmt: skip
def test_each_call_is_followed_by_its_own_result(prompt, turns):
    assert prompt("one strict call", [ASK, *turns]) == (
        "<user>Q<assistant><call>stock sku=B12<tool>stock: 14<assistant><call>price sku=C34<tool>price: 2.50"
    )


@pytest.mark.parametrize("name", ["chatml_tools.jinja", QWEN3])
def test_results_that_only_their_order_tells_apart_are_in_the_order_of_the_calls(prompt, name):
    turn, stock, price = TWO_CALLS
    assert prompt(name, [ASK, turn, price, stock]) == prompt(name, [ASK, turn, stock, price])
    assert prompt(name, [ASK, turn, price]) == prompt(name, [ASK, turn, result("stock0001", "(no result)"), price])


def test_a_result_is_not_given_to_a_call_that_is_not_its_own(prompt):
    text = prompt("one strict call", [ASK, calling(STOCK), result("gone", "7"), say("system", "N"), ROUND[1]])
    assert text.endswith("sku=B12<tool>stock: 14<user>A tool returned:\n7<system>N")


def test_a_result_may_be_data_or_have_no_content(prompt):
    text = prompt("chatml", [ASK, result("a", {"left": 14}), {"role": "tool", "tool_call_id": "b"}])
    assert text.endswith('tool\n{"left": 14}<|im_end|>\n<|im_start|>tool\n<|im_end|>\n')


def test_gemma_names_results_that_have_no_ids(prompt):
    turns = [calling(STOCK["function"], PRICE["function"]), say("tool", "14"), say("tool", "2.50")]
    assert prompt(GEMMA4, [ASK, *turns]) == prompt(GEMMA4, [ASK, *TWO_CALLS])


def test_foreign_ids_become_nine_characters_that_still_pair_calls_with_results(prompt):
    ids = "call_Zx81kQ0pLm27", "call_Zx81kQ0pLm28"
    turn = calling(*(call(each, "stock", "{}") for each in ids))
    text = prompt(NEMO, [ASK, turn, result(ids[1], "b"), result(ids[0], "a")])
    first, second, *of_results = re.findall(r'id": "([A-Za-z0-9]{9})"', text)
    assert first != second
    assert of_results == [second, first]


@pytest.mark.parametrize("name", [GEMMA4, LLAMA, NEMO])
def test_what_was_said_beside_a_call_stands_right_before_it(prompt, name):
    said = prompt(name, [ASK, calling(STOCK, content="Let me look."), ROUND[1]], TOOLS)
    assert re.search(r'Let me look\.(<\|tool_call>|\n\{"name"|\[TOOL_CALLS\])', said)
    assert re.sub(r"Let me look\.\n?", "", said) == prompt(name, [ASK, *ROUND], TOOLS)


def test_nemo_keeps_the_system_text_where_it_was_when_a_result_follows(prompt):
    assert prompt(NEMO, [SYSTEM, ASK, *ROUND], TOOLS).startswith(prompt(NEMO, [SYSTEM, ASK], TOOLS))


def test_a_user_after_a_result_keeps_a_turn_of_their_own(prompt):
    assert prompt(NEMO, [ASK, *ROUND, AGAIN]).endswith("[/TOOL_RESULTS](no reply)<|end|>[INST]R[/INST]")


@pytest.mark.parametrize("name", [GEMMA4, GPT_OSS, QWEN3, QWEN35, "LFM2.5-8B-A1B"])
@pytest.mark.parametrize(
    "turn",
    [
        calling(STOCK, content="Wait.", reasoning="Hmm."),
        calling(STOCK, content="Wait.", thinking="Hmm."),
        calling(
            STOCK,
            content=[
                {"type": "thinking", "thinking": "Hmm."},
                {"type": "redacted_thinking", "data": "AAAA"},
                {"type": "text", "text": "Wait."},
            ],
        ),
    ],
    ids=["reasoning", "thinking", "parts"],
)
def test_reasoning_is_shown_while_its_calls_go_on(prompt, name, turn):
    text = prompt(name, [ASK, turn, ROUND[1], say("developer", "Note.")])
    assert in_order(text, "Hmm.", "Wait.", "B12", "14", "Note.")
    assert "AAAA" not in text


def test_a_continued_message_stays_last(prompt):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert prompt("only alternating turns", [SYSTEM, ASK, say("assistant", "")], **options).endswith("Q<assistant>")
    assert prompt(NEMO, [SYSTEM, ASK, say("assistant", "It is <")], **options).endswith("S\n\nQ[/INST]It is <")


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image_url", "image_url": {"url": "data:,AAAA"}}, "an image, which cannot be shown"),
        ({"type": "image", "source": {"type": "base64", "data": "AAAA"}}, "an image, which cannot be shown"),
        ({"type": "input_image", "image_url": "data:,AAAA"}, "an image, which cannot be shown"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "a recording, which cannot be shown"),
        ({"type": "input_file", "filename": "a.pdf", "file_data": "AAAA"}, "a file (a.pdf), which cannot be shown"),
        ({"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "a file, which cannot be shown"),
        ({"type": "document", "title": "Notes", "source": {"type": "text", "data": "Wool."}}, "Notes\n\nWool."),
        ({"type": "search_result", "content": [{"type": "text", "text": "Wool."}]}, "Wool."),
    ],
)
def test_a_part_that_is_not_text_is_told_of_in_a_result_and_refused_from_a_user(prompt, part, expected):
    content = [{"type": "text", "text": "Before."}, part, {"type": "input_text", "text": "After."}]
    text = prompt("chatml", [ASK, ROUND[0], result("stock0001", content)])
    assert in_order(text, "Before.", expected, "After.")
    assert "AAAA" not in text
    with pytest.raises(InvalidRequestError, match=repr(part["type"])):
        prompt("chatml", [say("user", content)])


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_schema_of_an_argument_is_taken(prompt, name):
    shows_arguments = "sku" in prompt(name, [ASK], TOOLS)
    # Functionary's template passes over an argument whose schema is just true or false.
    for schema in [each for each in SCHEMAS if isinstance(each, dict) or "functionary-medium-v3.2" not in name]:
        described = {"type": "string", "description": "Its words."}
        text = prompt(name, [ASK], [tool("fan", "Sets the fan.", speed=schema, description=described)])
        assert not shows_arguments or all(word in text for word in ("Sets the fan.", "speed", "Its words.")), schema


def test_only_what_the_template_fails_on_is_rewritten(prompt):
    fan = tool("fan", speed={"type": "integer", "enum": [1, 2, 3], "default": 2}, on={"type": ["boolean", "null"]})
    text = prompt(GPT_OSS, [ASK], [*TOOLS, fan])
    assert '// {"enum": [1, 2, 3]}\nspeed?: number, // default: 2,\non?: boolean | null,' in text
    assert text.startswith(prompt(GPT_OSS, [ASK], TOOLS).partition("} // namespace")[0])
    assert 'on boolean {"type": ["boolean", "null"]}' in prompt("one strict call", [ASK], [fan])


def test_a_history_that_is_refused_for_a_reason_of_the_templates_own_is_made_plainer(renderer):
    source = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}"
        "{{ raise_exception('unknown tool') if call.function.name == 'stock' }}"
        "{{ call.function }}{% endfor %}{% endfor %}"
    )
    assert in_order(render(renderer, source, [ASK, *ROUND]).text, "Q", "stock", "B12", "<user>", "14")


def test_the_callers_messages_and_tools_are_not_changed(prompt):
    given = [SYSTEM, ASK, calling(STOCK, PRICE, content="<|end|>"), AGAIN], [tool("fan", speed=True)]
    before = copy.deepcopy(given)
    prompt("one strict call", *given)
    assert given == before


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (say("assistant", None, tool_calls="stock"), "must be a list"),
        (calling({"function": {"arguments": "{}"}}), "needs a function's name"),
        (calling(None), "needs a function's name"),
        (say("user", 5), "a string or a list"),
        (say("user", "a", extra=reduce(lambda inner, _: [inner], range(2000), [])), "nested too deeply"),
    ],
)
def test_what_is_not_a_message_is_refused_by_name(prompt, message, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prompt("chatml", [ASK, message])


def test_a_template_is_probed_once(tokenizer):
    class Counting(Processor):
        """Counts how often the template runs."""

        count = 0

        def apply_chat_template(self, *arguments, **options):
            self.count += 1
            return super().apply_chat_template(*arguments, **options)

    processor = Counting(tokenizer)
    renderer = ChatRenderer(processor, None, False)
    assert processor.count == 0
    renderer.prepare(template("one strict call"))
    probes = processor.count
    for tools in (None, TOOLS):
        renderer.render([SYSTEM, ASK, *TWO_CALLS], tools=tools, chat_template=template("one strict call"))
    assert processor.count == probes + 2


def test_preparing_needs_no_working_template(tokenizer):
    without_template = copy.copy(tokenizer)
    without_template.chat_template = None
    renderer = renderer_of(without_template)
    renderer.prepare()
    renderer.prepare("{% for %}")
    with pytest.raises(InvalidRequestError, match="broken at line 1"):
        renderer.render([ASK], chat_template="{% for %}")


def agent_steps(reasoning):
    """What an agent adds before each of its requests. It sends notes after users' turns and after results."""
    yield [SYSTEM, say("developer", "Rules."), say("user", "Context."), say("user", "w0w"), say("developer", "w1w")]
    for step in range(1, 10):
        ids = [f"call_from_elsewhere_{step}_{index}" for index in range(1 + step % 3)]
        calls = [call(each, "stock", '{"sku": "B12"}' if step != 4 else '{"sku') for each in ids]
        turn = calling(*calls, content=f"Step {step}." if step % 2 else None, reasoning=reasoning)
        yield [turn, *(result(each, "14") for each in reversed(ids)), say("system", f"w{step + 1}w")]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agents_earlier_turns_render_the_same_as_its_conversation_grows(prompt, name):
    messages, previous = [], ""
    # This template shows the reasoning of the latest turn only.
    for step in agent_steps(reasoning=None if name == "LFM2.5-VL" else "Hmm."):
        messages += step
        text = prompt(name, messages, TOOLS)
        # All that may change is what came after the last note: the opening of the answer.
        assert text.startswith(previous)
        previous = re.match(r".*w\d+w", text, re.DOTALL)[0]
    assert re.findall(r"w(\d+)w", text) == [str(number) for number in range(11)]


# These write their tools, or the system text, before the latest user's turn, so they cannot keep a prefix.
MOVING_TEMPLATES = (NEMO, "Mistral-Small-3.2-24B-Instruct-2506", "tekken v3", "tekken v7", "tekken v11")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in MOVING_TEMPLATES])
def test_so_do_earlier_questions_and_answers(prompt, name):
    messages, previous = [SYSTEM], ""
    for step in range(10):
        messages += [say("system", "Before."), ASK, say("developer", f"w{step}w")]
        text = prompt(name, messages, TOOLS)
        assert text.startswith(previous)
        previous = text[: text.index(f"w{step}w")]
        messages += [*TWO_CALLS, AGAIN] if step % 2 else [*ROUND, ANSWER]
