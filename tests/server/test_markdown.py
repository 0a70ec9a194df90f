"""The chat page's routes, without a browser."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle.server.errors import ApiError
from treadle.server.pages import markdown
from treadle.server.pages.chat_routes import MAX_MARKDOWN_CHARACTERS
from treadle.server.pages.markdown import to_html

ROUTE = "/chat/markdown"
LINK = '<a href="https://a.test/b" target="_blank" rel="noopener noreferrer">'


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<script>alert(1)</script>", "&lt;script&gt;alert(1)&lt;/script&gt;"),
        ("[a](https://a.test/b)", f"{LINK}a</a>"),
        ("[](https://a.test/b)", f"{LINK}https://a.test/b</a>"),
        ("![<b>](https://a.test/b)", f"{LINK}Image: &lt;b&gt;</a>"),
        ("[![cat](https://a.test/c)](https://a.test/b)", f"{LINK}Image: cat</a>"),
        ("one\r\ntwo", "one<br>\ntwo"),
    ],
)
def test_markup_is_text_and_an_image_is_a_link(text, html):
    assert to_html(text) == f"<p>{html}</p>\n"


@pytest.mark.parametrize(
    "address",
    ["javascript:alert(1)", "JaVaScRiPt:a", "java&#115;cript:a", "data:image/png;base64,AA", "/v1", "//a.test"],
)
def test_a_link_that_is_not_to_the_web_stays_text(address):
    html = to_html(f"[a]({address}) ![a]({address}) <{address}> [b]\n\n[b]: {address}")
    assert html.replace("<p>", "").replace("</p>", "").count("<") == 0


def test_code_is_highlighted_if_it_is_small_and_its_language_is_known(monkeypatch):
    assert '<span class="k">if</span>' in to_html("```Python title=a\nif a < b: pass")
    for language, more in [("nonesuch", ""), ('"><b>', ""), ("python", "#" * 501), ("python", "pass\n" * 4000)]:
        html = to_html(f"```{language}\nif a < b: pass\n{more}\n```")
        assert "<code>if a &lt; b: pass\n" in html
        assert "<b>" not in html
    monkeypatch.setattr(markdown, "MAX_HIGHLIGHT_SECONDS", -1)
    assert "<code>if slow &lt; 1\n</code>" in to_html("```python\nif slow < 1\n```")


@pytest.mark.parametrize(
    "text", ["- a\n" * 60_000, "[" * 250_000, ("|a" * 250 + "\n" + "|-" * 250 + "\nb" * 250 + "\n\n") * 99]
)
def test_a_text_that_is_slow_to_render_is_given_up(text, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_CPU_SECONDS", 0.01)
    with pytest.raises(ApiError, match="seconds to render"):
        to_html(text)


def test_the_files_are_open_but_rendering_needs_the_key_and_only_failures_are_logged(serve, caplog):
    http, no_key = serve(api_key="sesame").http, {"Authorization": ""}
    assert "unsafe" not in http.get("/", headers=no_key).headers["content-security-policy"]
    for name in ("missing.js", "..%2Fchat_routes.py", "%2E%2E"):
        assert http.get(f"/static/chat/{name}", headers=no_key).status_code == 404
    with caplog.at_level(logging.INFO, "treadle.requests"):
        assert http.get("/static/chat/main.js", headers=no_key).headers["content-type"].startswith("text/javascript")
        assert http.post(ROUTE, json={"text": "*a*"}).json() == {"html": "<p><em>a</em></p>\n"}
        assert http.post(ROUTE, json={"text": "a"}, headers=no_key).status_code == 401
        refusal = http.post(ROUTE, json={"text": "a" * (MAX_MARKDOWN_CHARACTERS + 1)}).json()["error"]["message"]
        assert str(MAX_MARKDOWN_CHARACTERS) in refusal
        http.get("/health")
    lines = [line.split()[:3] for line in caplog.messages if "status=404" not in line]
    assert lines == [["POST", ROUTE, "status=401"], ["POST", ROUTE, "status=400"]]


def test_the_server_answers_while_it_renders(serve, monkeypatch):
    http, meeting = serve().http, threading.Barrier(2, timeout=30)
    monkeypatch.setattr(markdown, "to_html", lambda text: [meeting.wait(), meeting.wait(), text][-1])
    with ThreadPoolExecutor() as pool:
        rendering = pool.submit(http.post, ROUTE, json={"text": "a"})
        meeting.wait()
        assert http.get("/health").status_code == 200
        meeting.wait()
        assert rendering.result().json() == {"html": "a"}
