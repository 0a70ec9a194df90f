"""The parts of the chat page, and what a user does with them."""

from playwright.sync_api import expect

from tests.images.sending import png
from tests.images.tiny import picture

PNG = {"name": "a.png", "mimeType": "image/png", "buffer": png(picture())}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def questions(page):
    return page.locator(".user .text")


def answers(page):
    return page.locator(".assistant .text")


def chats(page):
    return page.locator("#conversations a")


def alert(page, text):
    return page.get_by_role("alert").filter(has_text=text)


def say(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def converse(page, text):
    """Waits for the answer too."""
    count = answers(page).count()
    say(page, text)
    expect(button(answers(page).nth(count).locator(".."), "Regenerate")).to_be_visible()


def set_up(page, **settings):
    button(page, "Settings").click()
    for name, value in settings.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    page.keyboard.press("Escape")


def visit(page, server):
    page.goto(f"http://127.0.0.1:{server.port}")
    expect(page.get_by_label("Model", exact=True)).not_to_be_empty()


def next_request(page, action):
    with page.expect_request("**/v1/chat/completions") as sent:
        action()
    return sent.value.post_data_json
