"""Images in conversations: the shapes of their parts, their way through templates, and tools' results."""

import asyncio
import functools
import threading

import pytest

from tests.frontend.histories import OWN_TEMPLATES, call, calling, result, say, template
from tests.images.sending import (
    FIRST,
    SECOND,
    THIRD,
    anthropic_part,
    data_url,
    encoded,
    image_part,
    png,
    saved,
    text_part,
)
from tests.support import generate_one, greedy
from treadle import LLM, AsyncLLM, EngineArgs
from treadle.errors import ContextOverflowError, InvalidRequestError
from treadle.text.answers.tools import ToolUse

URL, BASE64 = data_url(FIRST), encoded(FIRST)
QUESTION = text_part("What is it?")
# It has the habit of SmolVLM2's: a text that is not in a part is passed over.
ONLY_PARTS = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(model_type="idefics3", **options):
        return LLM(saved(tmp_path_factory, model_type)[0], dtype="float32", max_model_len=1024, **options)

    return load


def render(llm, messages, **options):
    return llm.llm_engine.front_end.chat.render(messages, tool_use=ToolUse(), **options)


def ask(llm, messages, **options):
    (output,) = llm.chat(messages, greedy(2, logprobs=0, ignore_eos=True), use_tqdm=False, **options)
    return output.prompt_token_ids, output.outputs[0].cumulative_logprob


def shown(chat):
    return [each.decode().tobytes() for each in chat.images.pictures]


def pixels(*images):
    return [each.tobytes() for each in images]


def screenshots(*contents):
    rounds = [
        [calling(call(f"look0000{i}", "look", {})), result(f"look0000{i}", each)] for i, each in enumerate(contents)
    ]
    return [say("user", "Look."), *(message for pair in rounds for message in pair)]


SHAPES = {
    "OpenAI": image_part(FIRST, detail="high"),
    "a bare URL": {"type": "image_url", "image_url": URL},
    "vLLM's object": {"type": "image_pil", "image_pil": FIRST},
    "transformers' object": {"type": "image", "image": FIRST},
    "transformers' URL": {"type": "image", "url": URL},
    "a file's bytes": {"type": "image", "image": png(FIRST)},
    "Responses": {"type": "input_image", "image_url": URL, "file_id": None, "detail": "auto"},
    "Anthropic": anthropic_part(FIRST),
    "Anthropic's URL": {"type": "image", "source": {"type": "url", "url": URL}},
    "Anthropic's document": {"type": "document", "source": {"type": "content", "content": [anthropic_part(FIRST)]}},
    "MCP": {"type": "image", "data": BASE64, "mimeType": "image/png"},
    "MCP's resource": {"type": "resource", "resource": {"uri": "a", "blob": BASE64, "mimeType": "image/png"}},
    "LangChain": {"type": "image", "base64": BASE64, "mime_type": "image/png"},
    "older LangChain": {"type": "image", "source_type": "base64", "data": BASE64, "mime_type": "image/png"},
    "a file part": {"type": "file", "file": {"filename": "a.png", "file_data": URL}},
}


@pytest.mark.parametrize("part", SHAPES.values(), ids=SHAPES)
def test_every_shape_of_part_shows_the_image_from_a_user_and_from_a_tool(load, part):
    plain = {"prompt": "user: <image>What is it?<|end|>assistant: ", "multi_modal_data": {"image": FIRST}}
    output = generate_one(load(), plain, greedy(2, logprobs=0, ignore_eos=True))
    assert ask(load(), [say("user", [part, QUESTION])]) == (
        output.prompt_token_ids,
        output.outputs[0].cumulative_logprob,
    )
    assert shown(render(load(), screenshots([part]))) == pixels(FIRST)


def test_a_user_may_leave_out_the_type_but_a_tools_record_is_not_an_image(load):
    expected = ask(load(), [say("user", [image_part(FIRST), QUESTION])])
    assert ask(load(), [say("user", [{"image_url": URL}, QUESTION])]) == expected
    assert ask(load(), [say("user", "What is it?", images=[BASE64])]) == expected
    assert ask(load(), [say("user", [image_part(SECOND), QUESTION])])[1] != expected[1]
    chat = render(load(), screenshots([{"image_url": "shop/a.png"}, {"type": "image", "stars": 5}]))
    assert (chat.images, "shop/a.png" in chat.text, '"stars": 5' in chat.text) == (None, True, True)


def test_a_string_never_opens_a_file_but_a_path_does(load, tmp_path):
    FIRST.save(path := tmp_path / "a.png")
    assert shown(render(load(), [say("user", [{"type": "image", "path": path}])])) == pixels(FIRST)
    for field in ("path", "url", "image", "image_url", "image_pil"):
        for text in (str(path), path.as_uri()):
            with pytest.raises(InvalidRequestError, match="image 1 cannot be read"):
                render(load(), [say("user", [{"type": "image", field: text}])])
    with pytest.raises(InvalidRequestError, match="'input_image' without a URL or data"):
        render(load(), [say("user", [{"type": "input_image", "file_id": "file-1"}])])


def test_low_detail_and_the_processors_settings_give_one_tile(load):
    def num_image_tokens(part, **options):
        return ask(load(), [say("user", [part, QUESTION])], **options)[0].count(image_id)

    image_id = load().get_tokenizer().convert_tokens_to_ids("<image>")
    assert num_image_tokens(image_part(FIRST)) == 45
    assert num_image_tokens(image_part(FIRST, detail="low")) == 9
    assert num_image_tokens({"type": "input_image", "image_url": URL, "detail": "low"}) == 9
    assert num_image_tokens(image_part(FIRST), mm_processor_kwargs={"do_image_splitting": False}) == 9


@pytest.mark.parametrize(("model_type", "name"), [("gemma4", "google-gemma-4-31B-it"), ("qwen3_5", "Qwen3.5-4B")])
def test_a_published_template_gives_transformers_ids(load, tmp_path_factory, model_type, name):
    reference, source = saved(tmp_path_factory, model_type)[1], template(name)
    first, second, third = ({"type": "image", "image": each} for each in (FIRST, SECOND, THIRD))
    messages = [
        say("system", "Be brief."),
        say("user", [text_part("This \n"), first, second, text_part(" or that?\n")]),
        say("assistant", "That."),
        say("user", [third]),
    ]
    images = [FIRST, SECOND, THIRD]
    # Gemma 4's template would drop it, and so transformers has nothing to compare with.
    if model_type == "qwen3_5":
        messages += screenshots([text_part("Here:"), first, text_part("Done.")])[1:]
        images.append(FIRST)
    options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True, "add_vision_id": True}
    text = reference.processor.tokenizer.apply_chat_template(messages, **options)
    assert load(model_type).get_tokenizer().apply_chat_template(messages, **options) == text
    expected = reference.inputs(text, images, add_special_tokens=False)["input_ids"][0].tolist()
    assert (
        ask(load(model_type), messages, chat_template=source, chat_template_kwargs={"add_vision_id": True})[0]
        == expected
    )


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_5"])
@pytest.mark.parametrize("name", [*OWN_TEMPLATES, "tekken v3", "google-gemma-4-31B-it", "Qwen3.5-4B"])
def test_images_keep_their_places_in_any_role_and_any_template(load, tmp_path_factory, model_type, name):
    def between(word, image):
        return [text_part(f"{word}<"), image_part(image), text_part(f">{word}")]

    messages = [
        say("system", between("S", THIRD)),
        say("user", between("U", FIRST)),
        calling(call("a", "look", {}), call("b", "look", {}), content=between("A", SECOND)),
        result("b", between("B", FIRST)),
        result("a", between("R", THIRD)),
        say("user", between("V", SECOND)),
    ]
    chat = render(load(model_type), messages, chat_template=template(name))
    image_text = saved(tmp_path_factory, model_type)[1].image_text
    images = {"S": THIRD, "U": FIRST, "A": SECOND, "B": FIRST, "R": THIRD, "V": SECOND}
    order = sorted(images, key=lambda word: chat.text.index(f"{word}<{image_text}>{word}"))
    assert shown(chat) == pixels(*map(images.get, order))


def test_an_earlier_turn_renders_the_same_once_a_tool_returns_an_image(load):
    messages = [say("user", [text_part("This "), image_part(FIRST)]), *screenshots([image_part(SECOND)])[1:]]
    options = {"chat_template": template("google-gemma-4-31B-it"), "add_generation_prompt": False}
    assert render(load("gemma4"), messages, **options).text.startswith(
        render(load("gemma4"), messages[:1], **options).text
    )


def test_a_template_that_takes_only_parts_gets_them(load):
    messages = [say("system", "S"), say("user", [image_part(FIRST), QUESTION]), say("assistant", "A"), say("user", "U")]
    assert (
        render(load(), messages, chat_template=ONLY_PARTS).text
        == "[system]S[user]<image>What is it?[assistant]A[user]U"
    )
    assert render(load(), messages[3:], chat_template=ONLY_PARTS).text == "[user]U"


def test_a_template_cannot_lose_an_image_or_add_one(load):
    messages = [say("user", [image_part(FIRST)]), say("assistant", "A"), say("user", [image_part(SECOND)])]
    with pytest.raises(InvalidRequestError, match="leaves out a message that has an image"):
        render(load(), messages, chat_template="{{ messages[-1].content }}")
    with_its_own = "{{ '<image>' if messages | length == 3 and odd }}" + ONLY_PARTS
    token_ids, _ = ask(load(), messages, chat_template=with_its_own, chat_template_kwargs={"odd": True})
    assert token_ids.count(load().get_tokenizer().convert_tokens_to_ids("<image>")) == 90


def test_a_message_with_an_image_can_be_continued(load):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert render(load(), [say("user", [image_part(FIRST), QUESTION])], **options).text.endswith("<image>What is it?")
    assert render(load(), [say("user", [QUESTION, image_part(FIRST)])], **options).text.endswith("What is it?<image>")


@pytest.mark.parametrize("trusts", [False, True])
def test_a_typed_placeholder_stays_text_in_every_role(load, trusts):
    llm, typed = load("gemma3", trust_special_tokens=trusts), "<start_of_image><image_soft_token>"
    messages = [
        say("system", typed),
        say("user", [text_part(typed), image_part(FIRST)]),
        calling(call("a", "look", {"at": typed}), content=typed),
        result("a", typed),
    ]
    token_ids, _ = ask(llm, messages)
    tokenizer = llm.get_tokenizer()
    assert [token_ids.count(each) for each in tokenizer.encode(typed, add_special_tokens=False)] == [1, 25]
    assert tokenizer.decode(token_ids, skip_special_tokens=True).count(typed) == 5


def test_a_conversation_without_images_looks_nothing_up(load, monkeypatch):
    monkeypatch.setattr(load().llm_engine.front_end.images, "sight", None)
    assert render(load(), [say("user", [QUESTION, QUESTION])]).text.endswith(
        "What is it?\nWhat is it?<|end|>assistant: "
    )


def test_the_tokenizer_builds_a_prompt_for_generate(load, tiny):
    messages = [say("user", [{"type": "image"}, QUESTION])]
    text = load().get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    output = generate_one(load(), {"prompt": text, "multi_modal_data": {"image": FIRST}}, greedy(1))
    # A plain prompt gets a BOS of its own, as in vLLM.
    assert output.prompt_token_ids[1:] == ask(load(), [say("user", [image_part(FIRST), QUESTION])])[0]
    with pytest.raises(InvalidRequestError, match="no place for an image"):
        tiny().get_tokenizer().apply_chat_template(messages)


def test_a_huge_text_is_refused_or_cut_along_with_the_images_before_it(load):
    messages = [say("user", [image_part(SECOND), text_part("a" * 300_000), image_part(FIRST), QUESTION])]
    with pytest.raises(ContextOverflowError, match="characters, about"):
        ask(load(), messages)
    short = [say("user", [text_part("a" * 300), image_part(FIRST), QUESTION])]
    params = greedy(2, logprobs=0, truncate_prompt_tokens=200)
    assert len({each.outputs[0].cumulative_logprob for each in load().chat([messages, short], params, False)}) == 1


@pytest.mark.parametrize(
    ("options", "reason"), [(None, "takes only text"), ({"limit_mm_per_prompt": "image=0"}, "no images")]
)
def test_a_model_that_cannot_see_refuses_a_users_image_and_is_told_of_a_tools(load, tiny, options, reason):
    llm = load(**options) if options else tiny()
    with pytest.raises(InvalidRequestError, match=f"'image_url', but .*{reason}"):
        render(llm, [say("user", [image_part(FIRST)])])
    assert (
        "[The tool returned an image, which cannot be shown here.]"
        in render(llm, screenshots([image_part(FIRST)])).text
    )


def test_a_tools_bad_image_becomes_a_note_that_says_why(load, caplog, tmp_path):
    cut_off = {"type": "image", "data": BASE64[:2000], "mimeType": "image/png"}
    forbidden = {"type": "image_url", "image_url": (tmp_path / "a.png").as_uri()}
    messages = screenshots([text_part("Two:"), cut_off, forbidden], [image_part(SECOND)])
    chat = render(load(), messages)
    assert shown(chat) == pixels(SECOND)
    assert "Two:\n[The tool returned an image, which cannot be shown here: it" in chat.text
    assert ("--allowed-local-media-path" in chat.text, BASE64[:40] in chat.text) == (True, False)
    ask(load(), messages)
    assert caplog.text.count("has become a note") == 2


def test_the_oldest_results_make_room_and_a_users_images_never_do(load):
    llm = load(limit_mm_per_prompt="image=2")
    messages = [say("user", [image_part(THIRD)]), *screenshots([image_part(FIRST)], [image_part(SECOND)])]
    chat = render(llm, messages)
    assert (shown(chat), chat.text.count("limit_mm_per_prompt allows only 2")) == (pixels(THIRD, SECOND), 1)
    with pytest.raises(InvalidRequestError, match="3 images, and limit_mm_per_prompt allows 2"):
        render(llm, [say("user", [image_part(FIRST)] * 3)])


def test_asyncllm_reads_images_off_the_event_loop(tmp_path_factory, monkeypatch):
    llm = AsyncLLM(EngineArgs(saved(tmp_path_factory)[0], max_model_len=512))
    images, threads = llm.llm_engine.front_end.images, []
    read = images.read
    monkeypatch.setattr(images, "read", lambda *given: threads.append(threading.current_thread()) or read(*given))

    async def answer():
        prompt = {"prompt": "<image>?", "multi_modal_data": {"image": FIRST}}
        return [output async for output in llm.generate(prompt, greedy(1), "a")]

    assert asyncio.run(answer())[-1].finished
    assert [each is threading.main_thread() for each in threads] == [False]
    llm.shutdown()
