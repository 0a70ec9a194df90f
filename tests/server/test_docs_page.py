"""/docs in a real browser."""

import json

import httpx
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from tests.server.browser import NARROW, WIDE, assert_accessible, assert_fits
from treadle.server.app import create_app
from treadle.server.catalog.catalog import Catalog


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def open_route(page, method, path):
    route = page.locator(f".opblock-{method}", has=page.locator(f'[data-path="{path}"]'))
    route.locator(".opblock-summary-control").press("Enter")
    return route


def execute(route):
    """Gives the reply that the page shows."""
    route.get_by_role("button", name="Execute").press("Enter")
    reply = route.locator(".live-responses-table tbody")
    expect(reply.locator(".response-col_status")).to_have_text("200")
    return json.loads(reply.locator(".highlight-code pre").inner_text())


@pytest.mark.parametrize(("size", "scheme"), [(WIDE, "light"), (NARROW, "dark")], ids=["wide-light", "narrow-dark"])
def test_the_key_is_entered_once_and_a_chat_can_be_tried(page, serve, size, scheme):
    server = serve(api_key="sesame")
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    page.goto(f"{server.url}/docs")
    enter_key(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That is not this server's key.")
    assert_accessible(page)
    enter_key(page, "sesame")

    chat = open_route(page, "post", "/v1/chat/completions")
    body = json.loads(chat.get_by_label("Request body").input_value()) | {"temperature": 0}
    chat.get_by_label("Request body").fill(json.dumps(body))
    assert execute(chat)["choices"] == server.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert execute(open_route(page, "get", "/v1/models/{name}"))["id"] == "tiny"
    assert page.evaluate("getComputedStyle(document.body).colorScheme") == scheme
    assert_accessible(page)
    assert_fits(page)

    chat.locator(".opblock-summary-control").press("Enter")
    rerank = open_route(page, "post", "/v1/rerank")
    expect(rerank).to_contain_text("No model on this server can serve this route")
    rerank.get_by_role("tab", name="Schema").first.press("Enter")
    expect(rerank.get_by_text("Only this many of the best documents are returned.")).to_be_visible()
    assert_fits(page)
    assert_accessible(page)
    authorize = page.get_by_role("button", name="Authorize", exact=True)
    authorize.press("Enter")
    expect(page.get_by_role("dialog")).to_be_focused()
    assert_accessible(page)
    page.keyboard.press("Escape")
    expect(authorize).to_be_focused()
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_behind_a_prefix_a_response_can_be_made_read_and_deleted(page, serve):
    server = serve()
    strays = []

    def proxy(route):
        if "/loom/" not in route.request.url:
            strays.append(route.request.url)
        route.fulfill(response=route.fetch(url=route.request.url.replace("/loom/", "/", 1)))

    page.route("**/*", proxy)
    page.goto(f"{server.url}/loom/docs")
    made = execute(open_route(page, "post", "/v1/responses"))
    assert execute(open_route(page, "get", "/v1/responses/{response_id}")) == made
    assert execute(open_route(page, "delete", "/v1/responses/{response_id}"))["deleted"]
    assert not strays


def test_a_route_can_be_tried_as_soon_as_its_button_shows_on_a_slow_machine(page, serve):
    page.add_init_script("const wait = setTimeout; setTimeout = (act, ms = 0, ...rest) => wait(act, 20 * ms, ...rest)")
    page.goto(f"{serve().url}/docs")
    assert execute(open_route(page, "get", "/v1/models"))["data"][0]["id"] == "tiny"


def test_the_files_are_open_and_name_no_model(serve):
    server = serve(api_key="sesame")
    page = httpx.get(f"{server.url}/docs")
    assert "tiny" not in page.text
    assert "unsafe" not in page.headers["content-security-policy"]
    assert httpx.get(f"{server.url}/openapi.json").status_code == 401
    for path, status in {"swagger/swagger-ui.css": 200, "swagger/__init__.py": 404, "docs/nothing.js": 404}.items():
        assert httpx.get(f"{server.url}/static/{path}").status_code == status


def test_the_same_is_open_when_the_app_is_mounted_under_a_prefix(serve):
    http = TestClient(create_app(Catalog.of(serve(api_key="sesame").service)), root_path="/loom")
    statuses = {"/docs": 200, "/static/docs/main.js": 200, "/health": 200, "/openapi.json": 401, "/v1/models": 401}
    assert {path: http.get(f"/loom{path}").status_code for path in statuses} == statuses
    assert http.post("/loom/v1/messages").json()["type"] == "error"
