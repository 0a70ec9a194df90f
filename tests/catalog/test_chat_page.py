"""The chat page of a server with several models."""

import threading

from playwright.sync_api import expect

from tests.images.sending import saved
from tests.lora.adapter_files import write_adapter
from tests.server.browser import assert_accessible, chromium, page  # noqa: F401
from tests.server.chatting import (
    PNG,
    alert,
    answers,
    box,
    button,
    converse,
    next_request,
    questions,
    say,
    set_up,
    visit,
)


def test_a_model_is_chosen_waited_for_and_replaced_when_it_fails(page, command, folder, tmp_path_factory):  # noqa: F811
    (folder / "seer").symlink_to(saved(tmp_path_factory)[0])
    adapter = write_adapter(folder / "lora", folder / "chat")
    server = command("chat", "embedder", "other", "seer", "--lora-modules", f"warp={adapter}")
    (folder / "other/model.safetensors").unlink()
    visit(page, server)
    choice = page.get_by_label("Model", exact=True)
    expect(choice.get_by_role("option")).to_have_text(["chat", "warp (adapter of chat)", "other", "seer"])
    set_up(page, max_tokens=3)

    choice.select_option("other")
    say(page, "hello")
    expect(alert(page, "The model 'other' could not be loaded")).to_be_visible()
    expect(choice).to_contain_text("other (failed)")
    button(page, "Choose another model").click()
    expect(choice).to_be_focused()

    may_load, load = threading.Event(), server.models["chat"].load
    server.models["chat"].load = lambda model: may_load.wait(60) and load(model)
    choice.select_option("warp")
    assert next_request(page, button(page, "Try again").click)["model"] == "warp"
    expect(page.locator(".assistant")).to_contain_text("Loading warp")
    may_load.set()
    expect(button(page, "Regenerate")).to_be_visible()

    page.locator("#files").set_input_files(PNG)
    expect(alert(page, "warp cannot see images. Remove the image to send, or choose seer.")).to_be_visible()
    say(page, "What is it?")
    expect(box(page)).to_have_value("What is it?")
    assert_accessible(page)
    choice.select_option("seer")
    converse(page, "What is it?")

    choice.select_option("chat")
    expect(alert(page, "gets only the text of this chat")).to_be_visible()
    assert next_request(page, lambda: converse(page, "And?"))["messages"][-1] == {"role": "user", "content": "And?"}
    expect(questions(page)).to_have_text(["hello", "What is it?", "And?"])
    expect(answers(page)).to_have_count(3)
    expect(page.locator("#queue")).to_have_text("0 queued")
