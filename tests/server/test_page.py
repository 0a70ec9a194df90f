import re

from playwright.sync_api import expect

from tests.server.browser import assert_accessible
from tests.support import greedy, wait_until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_with_settings_in_which_markup_stays_text(page, smol_url, smol):
    page.goto(smol_url)
    page.get_by_label("System prompt").fill("You write HTML.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("40")
    messages = [{"role": "system", "content": "You write HTML."}]
    for turn, text in enumerate([f"Repeat this exactly: {MARKUP}", "Now write a <p> element."]):
        say(page, text)
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": smol.chat(messages, greedy(40))[0].outputs[0].text})
        expect(page.locator(".assistant").nth(turn)).to_have_text(messages[-1]["content"])
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert "<" in messages[2]["content"] + messages[4]["content"]
    expect(page.locator(".user").first).to_contain_text(MARKUP)
    assert (page.locator("#log div *").count(), page.title()) == (0, "Treadle")
    expect(page.locator("header")).to_contain_text(re.compile(r"smol\s+[\d.]+ tokens/s\s+0 queued\s+0.0% of cache"))


def test_the_key_errors_and_the_stop_button(page, serve):
    server = serve({"num_kv_blocks": 10}, api_key="sesame")
    page.goto(server.url)
    say(page, "hello")
    expect(page.locator(".error")).to_have_text("the API key is missing or wrong")
    expect(page.get_by_label("Message")).to_have_value("hello")
    page.get_by_label("API key").fill("sesame")
    server.gate.closed = True
    say(page, "hello")
    expect(page.locator("#cache")).to_have_text("20.0%")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    wait_until(lambda: not server.engine.has_unfinished_requests())


def test_the_page_of_an_embedder_says_what_it_serves(page, serve):
    page.goto(serve({"convert": "embed"}).url)
    expect(page.get_by_role("log")).to_contain_text("This model does not chat. It answers on /v1/embeddings")
    expect(page.get_by_label("Message")).to_be_disabled()
    assert_accessible(page, ["critical"])
