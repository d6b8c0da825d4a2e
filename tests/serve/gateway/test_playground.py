"""The page at `/`, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.checkpoints import EOS
from tests.support.servers import eventually

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>😀</b>"
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    path = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    )
    if path is None:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_shows_drafts_steps_and_markup_as_text(serve_script, page):
    server, loop = serve_script([*MARKUP.encode(), EOS], {"drafts": 6})
    loop.method._drafter.draft = lambda sequences, decisions: [
        [*b"~draft"][: d.width] for d in decisions
    ]
    loop.backend.seconds_per_pass = 0.01
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(server.url)
    page.locator("#deadline").fill("11")
    page.locator("#quality").fill("2")
    expect(page.locator("#deadline-shown")).to_have_text("30 s")
    send(page, MARKUP)
    expect(page.locator(".stats")).to_contain_text("deadline met")
    assert page.locator(".text").text_content() == page.locator(".user").text_content() == MARKUP
    assert (page.title(), page.locator("#chat img, #chat b").count()) == ("Mercury Serve", 0)
    expect(page.locator(".rungs")).to_have_text(f"medium {len(MARKUP.encode()) + 1}")
    assert requests[-1].post_data_json["deadline_ms"] == 30_000
    page.locator(".replay").fill("1")
    expect(page.locator(".text .draft")).to_have_text("draft")
    send(page, "again")
    expect(page.locator(".stats").nth(1)).to_contain_text("tokens a step")
    assert [m["content"] for m in requests[-1].post_data_json["messages"]] == [
        MARKUP,
        MARKUP,
        "again",
    ]
    assert all(request.url.startswith(server.url) for request in requests)
    assert problems == []


def test_a_key_is_asked_for_and_a_refused_message_is_not_lost(serve_script, page):
    server, loop = serve_script(b"a", {"drafts": 0}, api_key="sesame")
    loop.backend.seconds_per_pass = 0.2
    page.goto(server.url)
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_label("API key").fill("sesame")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".text")).to_contain_text("aa")
    page.get_by_role("button", name="Stop").click()
    eventually(lambda: server.metric("mercury_requests_total", outcome="cancelled"))
