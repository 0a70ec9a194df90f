"""The chat page, in a real browser against a real server."""

import base64
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.images.sending import png, saved
from tests.images.tiny import picture
from tests.server.browser import NARROW, assert_accessible, assert_fits
from tests.server.chatting import (
    PNG,
    alert,
    answers,
    box,
    button,
    chats,
    converse,
    next_request,
    questions,
    say,
    set_up,
    visit,
)
from tests.support import greedy, wait_until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
CODE = 'def f(a):  # A comment.\n    return len(a) < 2 or "' + "long " * 20 + '"'
RICH = f"""## Title
1. one
2. `two`

| a | b |
|---|--:|
| {"w" * 60} | 2 |

```python
{CODE}
```
{MARKUP} ![cat](http://127.0.0.1:1/cat.png) [run](javascript:alert(1))"""
GIVE_FILE = """([type, name, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), each => each.charCodeAt())], name, {type: "image/png"}));
    const event = type === "paste" ? new ClipboardEvent(type, {clipboardData: transfer, bubbles: true})
        : new DragEvent(type, {dataTransfer: transfer, bubbles: true});
    document.activeElement.dispatchEvent(event);
}"""
ALL_THAT_IS_STORED = """async () => {
    const done = request => new Promise(resolve => request.onsuccess = () => resolve(request.result));
    const kept = [{...localStorage}, {...sessionStorage}, document.cookie, location.href];
    for (const {name} of await indexedDB.databases()) {
        const database = await done(indexedDB.open(name));
        for (const table of database.objectStoreNames)
            kept.push(await done(database.transaction(table).objectStore(table).getAll()));
    }
    return JSON.stringify(kept);
}"""


def until_stored(page, text):
    wait_until(lambda: text in page.evaluate(ALL_THAT_IS_STORED))


def allow_steps(server, count):
    """The first few are the prompt's."""
    for _ in range(count):
        server.gate.allow_a_step()


def test_a_real_models_answers_follow_the_settings(page, smol_url, smol):
    page.goto(smol_url)
    set_up(page, system="You write HTML.", temperature=0, max_tokens=8)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    messages = [{"role": "system", "content": "You write HTML."}]
    for text in (f"Repeat this exactly: {MARKUP}", "Now write a <p> element."):
        converse(page, text)
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": smol.chat(messages, greedy(8))[0].outputs[0].text})
        button(page, "Copy answer").last.click()
        assert page.evaluate("navigator.clipboard.readText()") == messages[-1]["content"]
    expect(questions(page).first).to_have_text(messages[1]["content"])
    expect(page.locator(".assistant").last).to_contain_text(
        re.compile(r"Cut off at the limit.*smol · [\d.]+ tokens/s", re.S)
    )
    expect(page.locator("#figures")).to_have_text("0 queued 0.0% of cache")


def test_markdown_is_shown_safely_copied_and_kept_when_the_server_is_gone(page, scripted):
    server = scripted()
    server.says = RICH
    visit(page, server)
    converse(page, MARKUP)
    answer = answers(page)
    expect(answer.get_by_role("listitem")).to_have_text(["one", "two"])
    expect(answer.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    expect(answer.get_by_role("link")).to_have_text(["Image: cat"])
    expect(answer).to_contain_text(f"{MARKUP} Image: cat [run](javascript:alert(1))")
    assert page.locator("#messages :is(img, b)").count() == 0

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(page, "Copy code").click()
    expect(button(page, "Copy code")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    # As over plain HTTP from another host.
    page.evaluate("window.board = navigator.clipboard; delete Navigator.prototype.clipboard")
    button(page, "Copy answer").click()
    assert page.evaluate("board.readText()") == RICH
    expect(button(page, "Copy answer")).to_be_focused()

    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours |= {
            answer.locator(kind).first.evaluate("each => getComputedStyle(each).color") for kind in (".k", ".n")
        }
        assert_accessible(page)
        page.set_viewport_size(NARROW)
    assert len(colours) == 4
    assert_fits(page)
    assert page.locator("#scroller").evaluate("each => each.scrollWidth <= each.clientWidth")

    page.reload()
    expect(answer.get_by_role("table")).to_be_visible()
    page.set_viewport_size({"width": 1000, "height": 700})
    button(page, "New chat").click()
    server.stop()
    expect(alert(page, "The server does not answer")).to_be_visible()
    chats(page).click()
    expect(answer.get_by_role("table")).to_be_visible()


def test_a_growing_answer_keeps_the_selection_the_scroll_and_the_focus(page, scripted):
    server = scripted()
    server.says = "**First** words\n\n" + "a\n\n" * 25 + "Middle\n\n" + "b" * 40
    page.set_viewport_size(NARROW)
    visit(page, server)
    server.gate.closed = True
    box(page).fill("hello")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(button(page, "Stop")).to_be_focused()
    expect(page.get_by_role("status")).to_have_text("Answering")
    allow_steps(server, server.says.index("Middle") + 15)
    # An answer is plain text until it has been rendered once.
    expect(answers(page).locator("p", has_text="Middle")).to_be_in_viewport()
    page.evaluate(
        "scroller.scrollTop = 0; getSelection().selectAllChildren(document.querySelector('.assistant .text p'))"
    )
    allow_steps(server, 20)
    expect(answers(page)).to_contain_text("b" * 15)
    assert page.evaluate("[scroller.scrollTop, String(getSelection()).trim()]") == [0, "First words"]
    assert_accessible(page)

    page.keyboard.press("Enter")
    expect(button(page, "Send")).to_be_focused()
    expect(page.locator(".note")).to_have_text("Stopped.")
    server.gate.open()
    wait_until(lambda: not server.engine.has_unfinished_requests())


def test_reasoning_is_folded_and_is_not_sent_back(page, scripted):
    server = scripted(chat_template="{% for each in messages %}{{ each.content }}{% endfor %}<think>")
    server.says = "Let me see.</think>Four."
    visit(page, server)
    converse(page, "2 + 2?")
    expect(answers(page)).to_have_text("Four.")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    assert next_request(page, lambda: say(page, "Sure?"))["messages"][1] == {"role": "assistant", "content": "Four."}


def test_chats_drafts_and_settings_survive_a_reload_and_the_key_does_not(page, scripted):
    server = scripted(api_key="sesame")
    page.goto(server.url)
    set_up(page, system="Be brief.")
    say(page, "first")
    expect(alert(page, "The API key is missing or wrong")).to_be_visible()
    for key in ("wröng ☃", " sesame "):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        if key == "wröng ☃":
            expect(page.get_by_text("That API key is wrong")).to_be_visible()
            assert_accessible(page)
    expect(answers(page)).to_have_text(["Yes."])
    expect(box(page)).to_be_focused()

    button(page, "New chat").click()
    expect(questions(page)).to_have_count(0)
    converse(page, "second")
    assert "Be brief." in server.prompt
    assert "first" not in server.prompt
    box(page).fill("half a thought")
    until_stored(page, "half a thought")
    page.reload()
    expect(box(page)).to_have_value("half a thought")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(page.get_by_label("API key")).to_have_value("")
    assert "sesame" not in page.evaluate(ALL_THAT_IS_STORED)

    expect(chats(page)).to_have_text(["second", "first"])
    chats(page).last.click()
    expect(questions(page)).to_have_text(["first"])
    expect(box(page)).to_have_value("")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete second").click()
    wait_until(lambda: not re.search("second|thought", page.evaluate(ALL_THAT_IS_STORED)))
    expect(chats(page)).to_have_text(["first"])


def test_two_tabs_keep_each_others_work(page, scripted):
    server, other = scripted(), page.context.new_page()
    visit(page, server)
    visit(other, server)
    converse(page, "mine")
    box(other).fill("a draft")
    expect(chats(page)).to_have_text(["a draft", "mine"])
    chats(other).last.click()
    expect(answers(other)).to_have_text(["Yes."])

    # Each goes on from the same messages, since a tab that is answering takes over nothing.
    server.gate.closed = True
    say(page, "from one")
    expect(questions(other)).to_have_count(2)
    say(other, "from the other")
    until_stored(other, "from the other")
    server.gate.open()
    expect(alert(page, "Both versions are in the list")).to_be_visible()
    for tab, asked in [(page, ["mine", "from one"]), (other, ["mine", "from one", "from the other"])]:
        expect(button(tab, "Regenerate")).to_be_visible()
        tab.reload()
        expect(questions(tab)).to_have_text(asked)
        expect(chats(tab)).to_have_count(3)


def test_a_store_that_is_full_or_forbidden_says_so_and_the_page_works_on(page, scripted):
    server = scripted()
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    visit(page, server)
    converse(page, "hello")
    expect(alert(page, "storage is full")).to_be_visible()

    page.add_init_script("IDBFactory.prototype.open = () => { throw new DOMException('', 'SecurityError'); }")
    page.reload()
    expect(alert(page, "does not let the page store")).to_be_visible()
    converse(page, "again")
    button(page, "New chat").click()
    expect(answers(page)).to_have_count(0)
    chats(page).click()
    expect(answers(page)).to_have_text(["Yes."])


def test_when_the_server_stops_nothing_is_lost_and_it_can_be_tried_again(page, scripted):
    server = scripted({"max_model_len": 256, "num_kv_blocks": 20})
    server.says = "Half and the rest"
    visit(page, server)
    server.gate.closed = True
    say(page, "hello")
    expect(page.locator("#cache")).to_have_text(re.compile(r"[1-9]\d\.0% of cache"))
    box(page).fill("typed meanwhile")
    allow_steps(server, 12)
    expect(answers(page)).to_contain_text("Half")
    stopping = threading.Thread(target=server.stop)
    stopping.start()
    expect(alert(page, "Nothing is lost")).to_be_visible()
    server.gate.open()
    stopping.join()
    button(page, "Try again").click()
    expect(alert(page, "check that “treadle serve” is running")).to_be_visible()
    expect(page.locator(".assistant")).to_contain_text(re.compile("Half.*This answer is not complete", re.S))
    assert_accessible(page)

    scripted(port=server.port)
    button(page, "Try again").click()
    expect(answers(page)).to_have_text(["Yes."])
    expect(questions(page)).to_have_text(["hello"])
    expect(box(page)).to_have_value("typed meanwhile")
    expect(alert(page, re.compile("."))).to_have_count(0)


def test_an_overflow_has_a_way_on(page, scripted):
    server = scripted({"max_model_len": 320})
    visit(page, server)
    converse(page, "a" * 80)
    converse(page, "b" * 10)
    say(page, "c" * 60)
    button(page, "Leave out the oldest messages").click()
    expect(answers(page)).to_have_text(["Yes."] * 3)
    assert [letter * 10 in server.prompt for letter in "abc"] == [False, True, True]
    expect(page.locator(".user").nth(1).get_by_text("The model is not shown what is above")).to_be_visible()

    say(page, "d" * 400)
    button(page, "Leave out the oldest messages").click()
    button(page, "Edit the message").click()
    expect(page.locator(":focus")).to_have_value("d" * 400)
    assert_accessible(page)
    set_up(page, max_tokens=1000)
    page.get_by_role("textbox", name="Edited text").fill("short")
    button(page, "Save and send").click()
    button(page, "Remove the limit on tokens").click()
    expect(answers(page)).to_have_text(["Yes."] * 4)

    set_up(page, top_p=7)
    say(page, "e")
    button(page, "Open the settings").click()
    expect(page.get_by_label("Top-p")).to_be_focused()


def test_editing_and_regenerating_by_keyboard_on_a_narrow_screen(page, scripted):
    def use(name):
        for _ in range(40):
            if (
                page.evaluate("(({ariaLabel, textContent}) => ariaLabel ?? textContent)(document.activeElement)")
                == name
            ):
                expect(page.locator(":focus")).to_be_in_viewport(ratio=0.99)
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        return pytest.fail(f"Tab does not reach {name}")

    server = scripted()
    page.set_viewport_size(NARROW)
    visit(page, server)
    expect(box(page)).to_be_focused()
    converse(page, "one")
    converse(page, "two")
    server.says = "No."
    use("Regenerate")
    expect(page.get_by_role("status")).to_have_text("No.")
    expect(answers(page)).to_have_text(["Yes.", "No."])
    expect(button(page, "Send")).to_be_focused()

    use("Edit")
    page.keyboard.press("Escape")
    expect(button(page, "Edit").first).to_be_focused()
    use("Edit")
    page.keyboard.press("Control+A")
    page.keyboard.type("uno")
    assert next_request(page, lambda: page.keyboard.press("Enter"))["messages"] == [{"role": "user", "content": "uno"}]
    expect(answers(page)).to_have_text(["No."])

    use("Settings")
    page.keyboard.press("Tab")
    expect(page.get_by_label("System prompt")).to_be_focused()
    assert_accessible(page)
    page.keyboard.press("Escape")
    use("Conversations")
    assert_accessible(page)
    use("one")
    expect(questions(page)).to_have_text(["one", "two"])
    expect(button(page, "New chat")).to_be_hidden()
    assert_fits(page)


def test_images_are_attached_pasted_dropped_sent_and_kept(page, serve, tmp_path_factory):
    visit(page, serve({"max_model_len": 1024}, saved(tmp_path_factory)[0]))
    set_up(page, max_tokens=3)
    with page.expect_file_chooser() as choosing:
        button(page, "Attach an image").click()
    large = {"name": "large.png", "mimeType": "image/png", "buffer": png(picture(2400, 600))}
    choosing.value.set_files([large, PNG, PNG | {"name": "broken.png", "buffer": b"text"}])
    expect(alert(page, "broken.png could not be read")).to_be_visible()
    for how in ("paste", "drop"):
        page.evaluate(GIVE_FILE, [how, f"{how}.png", base64.b64encode(PNG["buffer"]).decode()])
        expect(page.get_by_alt_text(f"{how}.png")).to_be_visible()
    button(page, "Remove a.png").click()
    assert_accessible(page)

    *images, text = next_request(page, lambda: converse(page, "What is it?"))["messages"][0]["content"]
    unchanged = f"data:image/png;base64,{base64.b64encode(PNG['buffer']).decode()}"
    assert [each["image_url"]["url"] for each in images[1:]] == [unchanged] * 2
    assert text == {"type": "text", "text": "What is it?"}
    page.reload()
    expect(page.locator(".user img")).to_have_count(3)
    expect(page.get_by_alt_text("large.png")).to_have_js_property("naturalWidth", 2048)
    expect(page.locator("#attachments img")).to_have_count(0)


def test_the_page_of_an_embedder_says_what_it_serves(page, serve):
    page.goto(serve({"convert": "embed"}).url)
    expect(alert(page, "No model here chats. This server answers on /v1/embeddings")).to_be_visible()
    expect(box(page)).to_be_disabled()
