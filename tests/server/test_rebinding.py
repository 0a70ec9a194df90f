"""A foreign page cannot use a loopback server that has no key."""

import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

from treadle.server import process

BODY = {"prompt": "a", "max_tokens": 1}
FETCH = """async ([body, options]) => {
    const headers = {"Content-Type": "application/json"};
    const reply = await fetch("/v1/completions", {method: "POST", headers, body: JSON.stringify(body), ...options});
    return reply.status;
}"""


def post(server, origin=None, host=None):
    given = {"Origin": origin, "Host": host}
    headers = {name: value.format(port=server.port) for name, value in given.items() if value}
    return server.http.post("/v1/completions", json=BODY, headers=headers)


def test_a_foreign_name_at_the_servers_port_is_refused(serve):
    server = serve()
    for name in ("foreign.test", "localhost.foreign.test", "127.0.0.1.foreign.test", "notlocalhost", "foreign.test."):
        for origin in (f"http://{name}:{{port}}", "null"):
            reply = post(server, origin, f"{name}:{{port}}")
            assert reply.status_code == 403
            assert "--allowed-origins" in reply.json()["error"]["message"]


def test_programs_local_pages_and_pages_behind_a_proxy_are_served(serve):
    server = serve()
    local = [f"http://{host}:{{port}}" for host in ("localhost", "app.localhost", "127.0.0.1", "[::1]", "192.0.2.1")]
    proxied = ["https://chat.test", "http://chat.test", "http://chat.test:1"]
    for origin in [*local, *proxied, "null", "vscode-webview://abc", "http://[", "http://a:b"]:
        assert post(server, origin).status_code == 200, origin
    assert post(server, host="model.test:{port}").status_code == 200
    assert post(server, "https://chat.test", "chat.test").status_code == 200


def test_a_key_or_an_allowed_origin_lifts_the_refusal(serve):
    assert post(serve(api_key="k"), "http://mine.test:{port}").status_code == 200
    assert post(serve(allowed_origins=["*"]), "http://mine.test:{port}").status_code == 200
    # The port is not known before the server starts.
    origins = ["http://other.test"]
    server = serve(allowed_origins=origins)
    origins.append(f"http://mine.test:{server.port}")
    assert [post(server, f"http://{name}.test:{{port}}").status_code for name in ("mine", "foreign")] == [200, 403]


def test_a_server_that_is_open_to_the_network_has_names_of_its_own(serve, monkeypatch):
    not_loopback = SimpleNamespace(ip_address=lambda _: SimpleNamespace(is_loopback=False))
    monkeypatch.setattr(process, "ipaddress", not_loopback)
    assert post(serve(), "http://mine.test:{port}").status_code == 200


def test_a_real_browser_is_refused_under_a_foreign_name_even_if_it_hides_its_origin(serve):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    port = serve().port
    flags = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP foreign.test 127.0.0.1"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        for host, status in (("foreign.test", 403), ("localhost", 200)):
            page.goto(f"http://{host}:{port}/")
            for options in ({}, {"mode": "same-origin", "referrerPolicy": "no-referrer"}):
                assert page.evaluate(FETCH, [BODY, options]) == status
        page.goto(f"http://foreign.test:{port}/")
        page.get_by_role("textbox", name="Message", exact=True).fill("hello")
        page.keyboard.press("Enter")
        page.get_by_text("name it in --allowed-origins").wait_for()
