"""The page at `/`, in Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, send
from tests.support.checkpoints import EOS

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>😀</b>"
HI = [*b"Hi there", EOS]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Its `sent` holds the bodies that it has posted. No test may meet a script error or another host."""
    with browser.new_context() as context:
        page, urls, errors = context.new_page(), [], []
        page.sent = []
        page.on("request", lambda request: urls.append(request.url))
        page.on("request", lambda r: r.method == "POST" and page.sent.append(r.post_data_json))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []
        assert all(url.startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture
def opened(serve_script, page):
    def start(script=HI, loop_options=None, path="", **options):
        server, loop = serve_script(script, loop_options, **options)
        page.goto(server.url + path)
        return server, loop

    return start


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, text):
    count = page.locator(".stats", has_text="tokens a step").count()
    send(page, text)
    expect(page.locator(".stats", has_text="tokens a step")).to_have_count(count + 1)
    expect(button(page, "Send")).to_be_enabled()


def conversation(page):
    return [message["content"] for message in page.sent[-1]["messages"]]


def with_wrong_drafts(loop):
    loop.method._drafter.draft = lambda _, decisions: [[*b"~draft"][: d.width] for d in decisions]
    loop.backend.seconds_per_pass = 0.01


def test_a_chat_shows_drafts_steps_and_markup_as_text(opened, page):
    _, loop = opened([*MARKUP.encode(), EOS], {"drafts": 6})
    with_wrong_drafts(loop)
    page.get_by_role("slider", name="Deadline", exact=True).fill("11")
    page.get_by_role("slider", name="Quality", exact=True).fill("2")
    ask(page, MARKUP)
    expect(page.locator(".stats")).to_contain_text("deadline met")
    assert page.locator(".text").text_content() == page.locator(".user").text_content() == MARKUP
    assert (page.title(), page.locator("#chat img, #chat b").count()) == ("Mercury Serve", 0)
    expect(page.locator(".rungs")).to_have_text(f"medium {len(MARKUP.encode()) + 1}")
    assert page.sent[-1]["deadline_ms"] == 30_000
    page.locator(".replay").fill("1")
    expect(page.locator(".text .draft")).to_have_text("draft")
    ask(page, "again")
    assert conversation(page) == [MARKUP, MARKUP, "again"]


def test_a_full_context_is_explained(opened, page):
    opened(max_model_len=300)
    for letter in "ab":
        ask(page, letter * 50)
    expect(page.locator(".notice").last).to_contain_text("2 oldest messages were left out")


def test_waiting_shows_and_stopping_before_the_first_word_keeps_both_texts(opened, page):
    _, loop = opened()
    loop.backend.running.clear()
    send(page, "First")
    expect(page.get_by_text("Working")).to_be_visible()
    page.get_by_label("Message").fill("Second")
    button(page, "Stop").click()
    expect(page.locator(".cut")).to_contain_text("You stopped")
    expect(page.get_by_text("Working")).to_be_hidden()
    expect(page.locator(".user")).to_have_text("First")
    expect(page.get_by_label("Message")).to_have_value("Second")


def test_a_double_click_gives_one_answer_and_the_focus_stays_in_the_box(opened, page):
    _, loop = opened()
    loop.backend.seconds_per_pass = 0.2
    page.get_by_label("Message").fill("Hello")
    button(page, "Send").dblclick(force=True, delay=30)
    expect(page.locator(".stats")).to_contain_text("tokens a step")
    assert (len(page.sent), page.locator(".text").text_content()) == (1, "Hi there")
    expect(page.get_by_label("Message")).to_be_focused()


@pytest.mark.parametrize("cause", ["stop", "failure", "reload"])
def test_a_cut_answer_is_marked_is_not_sent_on_and_can_be_retried(opened, page, cause):
    _, loop = opened(b"a", {"drafts": 0})
    loop.backend.seconds_per_pass = 0.05
    send(page, "First")
    expect(page.locator(".text")).to_contain_text("aa")
    if cause == "failure":
        loop.backend.failures = 1
    else:
        button(page, "Stop").click() if cause == "stop" else page.reload()
    expect(button(page, "Retry")).to_be_visible()
    expect(page.locator(".text")).to_contain_text("aa")
    loop.backend.script, loop.backend.seconds_per_pass = HI, 0
    ask(page, "Second")
    assert conversation(page) == ["Second"]
    button(page, "Retry").click()
    expect(page.locator(".text")).to_have_text(["Hi there"] * 2)
    assert conversation(page) == ["First"]
    expect(button(page, "Retry")).to_have_count(0)


def test_a_stream_that_just_ends_counts_as_cut(opened, page):
    opened()
    meta = {"settled": 4, "rungs": [], "steps": 1}
    chunk = {"choices": [{"delta": {"content": "Half"}}], "diffusion_meta": meta}
    page.route(
        "**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n")
    )
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    expect(page.locator(".text")).to_have_text("Half")
    expect(button(page, "Retry")).to_be_visible()


def test_a_reload_keeps_everything_and_the_key_ends_with_the_tab(opened, page):
    server, _ = opened(api_key="sésame")
    page.get_by_label("API key").fill("sésame")
    page.get_by_label("System prompt").fill("Be brief.")
    ask(page, "Hello")
    page.get_by_label("Message").fill("Half typed")
    page.reload()
    expect(page.locator(".text")).to_have_text("Hi there")
    expect(page.get_by_label("Message")).to_have_value("Half typed")
    ask(page, "Again")
    assert conversation(page) == ["Be brief.", "Hello", "Hi there", "Again"]
    assert "same" not in json.dumps(page.context.storage_state())
    (other := page.context.new_page()).goto(server.url)
    expect(other.get_by_role("alert")).to_contain_text("needs an API key")
    expect(other.get_by_label("System prompt")).to_have_value("Be brief.")


def test_the_list_follows_the_server_and_the_chosen_model_is_used(opened, page, tmp_path):
    opened()
    expect(page.locator("#model option")).to_have_text(["tiny"])
    listing = {"data": [{"id": "first"}, {"id": "second"}]}
    page.route("**/v1/models", lambda route: route.fulfill(json=listing))
    expect(page.locator("#model option")).to_have_text(["first", "second"])
    page.locator("#model").select_option("second")
    page.reload()
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("'second' does not exist")
    page.unroute("**/v1/models")
    ask(page, "Hello")
    assert page.sent[-1]["model"] == "tiny"


def test_a_wrong_key_and_a_stopped_server_get_plain_sentences_and_lose_nothing(
    opened, page, servers
):
    opened(api_key="sesame")
    page.get_by_label("API key").fill("wrong")
    for expected in (
        "does not accept this API key. Enter",
        "cannot be reached. Check that it is running",
    ):
        send(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text(expected)
        expect(page.get_by_label("Message")).to_have_value("Hello")
        servers.close()


def test_arabic_runs_from_the_right(opened, page):
    opened([*"مرحبا".encode(), EOS])
    ask(page, "שלום")
    page.get_by_label("Message").fill("שלום")
    for selector in (".user", ".text", "#message"):
        expect(page.locator(selector)).to_have_css("direction", "rtl")


def test_on_a_phone_the_key_is_in_view_and_the_settings_fold_away(opened, page):
    page.set_viewport_size({"width": 360, "height": 640})
    opened(api_key="sesame")
    for control in (
        page.get_by_label("API key"),
        page.get_by_label("Message"),
        button(page, "Send"),
    ):
        expect(control).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Token limit")).to_be_hidden()
    page.get_by_text("Settings", exact=True).click()
    expect(page.get_by_label("Token limit")).to_be_visible()


def test_every_slider_has_a_name_and_a_spoken_value(opened, page):
    opened()
    spoken = {
        "Deadline": "none",
        "Quality": "high",
        "Lowest quality for a deadline": "low",
        "Temperature": "0",
    }
    expect(page.get_by_role("slider")).to_have_count(len(spoken))
    for name, value in spoken.items():
        expect(page.get_by_role("slider", name=name, exact=True)).to_have_attribute(
            "aria-valuetext", value
        )


def test_the_replay_slider_stays_under_the_hand(opened, page):
    _, loop = opened([*b"line\n" * 12, EOS], {"drafts": 6})
    with_wrong_drafts(loop)
    ask(page, "Hello")
    slider = page.locator(".replay")
    box, values = slider.bounding_box(), []
    page.mouse.move(box["x"] + box["width"] - 5, y := box["y"] + box["height"] / 2)
    page.mouse.down()
    for share in (0.8, 0.79, 0.5, 0.1):
        page.mouse.move(box["x"] + share * box["width"], y)
        values.append(float(slider.input_value()))
        assert slider.bounding_box() == box
    assert values == sorted(set(values), reverse=True)
    assert page.locator(".text").text_content().count("line") < 4


def test_reasoning_an_empty_answer_and_the_filter_are_each_shown(opened, page):
    opened([*b"<think>Hm.</think>", EOS], content_filter={"words": ["secret"]})
    ask(page, "Hello")
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_have_text("Hm.")
    expect(page.locator(".notice")).to_have_text("The model gave an empty answer.")
    ask(page, "A secret")
    expect(page.locator(".notice").last).to_contain_text("content filter")
    ask(page, "Next")
    assert "A secret" not in conversation(page)


def test_compare_gives_each_settings_figures_and_colours_its_text_by_rung(opened, page):
    opened(path="/team/llm", root_path="/team/llm")
    page.get_by_label("Mode", exact=False).first.select_option("compare")
    page.get_by_role("group", name="Setting B").get_by_role(
        "slider", name="Deadline", exact=True
    ).fill("11")
    send(page, "Hello")
    figures = r"first token [\d.]+ s · \d+ tokens a second · \d+ steps"
    expect(page.locator(".stats")).to_have_text(
        [re.compile(figures), re.compile(figures + ".*deadline met")]
    )
    left, right = page.locator(".assistant").all()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    spans = [side.locator(".settled span") for side in (left, right)]
    assert [(span.get_attribute("title"), span.text_content()) for span in spans] == [
        ("high", "Hi there"),
        ("low", "Hi there"),
    ]
    assert (
        len({span.evaluate("span => getComputedStyle(span).backgroundColor") for span in spans})
        == 2
    )
    assert page.sent[0]["cache_salt"] != page.sent[1]["cache_salt"]
    assert page.url.endswith("/team/llm/")


def test_the_modes_for_a_schema_and_for_infilling(opened, page):
    opened()
    page.locator("#mode").select_option("json")
    page.locator("#schema").fill("{")
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("schema in the settings is not valid JSON")
    page.locator("#schema").fill('{"const": 7}')
    ask(page, "Hello")
    expect(page.locator(".text")).to_have_text("7")
    page.locator("#mode").select_option("infill")
    page.get_by_label("Token limit").fill("2")
    page.get_by_label("Message").fill("<")
    page.get_by_label("Text after the gap").fill(">")
    button(page, "Send").click()
    expect(page.locator(".infill .text")).to_have_text("<HH>")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_copied_code_runs_keeps_the_text_and_holds_no_key(opened, page):
    _, loop = opened(api_key="sesame")
    prompts, add, text = [], loop.add, 'It\'s $(true) \\n "😀"\n`x`'
    loop.add = lambda request: (
        prompts.append(bytes(t for t in request.prompt if t < 256)) or add(request)
    )
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("API key").blur()
    expect(page.locator("#model")).to_have_value("tiny")
    page.get_by_label("Message").fill(text)
    for name, program in (("curl", "bash"), ("Python", sys.executable)):
        button(page, f"Copy as {name}").click()
        code = page.get_by_label("Code", exact=True).input_value()
        button(page, "Close").click()
        environment = os.environ | {"MERCURY_API_KEY": "sesame"}
        run = subprocess.run([program, "-c", code], env=environment, capture_output=True, text=True)
        assert "Hi there" in run.stdout, run.stderr
        assert (text.encode() in prompts.pop(), "sesame" in code) == (True, False)
