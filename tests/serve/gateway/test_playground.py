"""The page at `/`, in Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from mercury_engines.drafters.base import Draft
from tests.support.browser import chromium, send
from tests.support.checkpoints import EOS
from tests.support.servers import eventually

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>😀</b>"
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)
SHAPE = (
    "draft => [...draft.childNodes].map(part => part.className ? '_' : part.textContent).join('')"
)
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
    loop.method.drafter.draft = lambda works: [
        Draft([*b"~draft"][: w.decision.width]) for w in works
    ]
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


def test_masks_are_shown_apart_from_the_tokens_that_are_filled_in_between_them(
    serve, diffusion, page
):
    server, engine = serve(diffusion, sampling_defaults={"max_tokens": 12})
    start, forward = engine.loop.method.start, engine.loop.backend.forward
    engine.loop.backend.forward = lambda spans: time.sleep(0.03) or forward(spans)

    def in_random_order(sequence):
        sequence.sampling = replace(
            sequence.sampling, order="random", temperature=0, seed=1, logit_bias=LETTERS
        )
        sequence.seed = 1
        start(sequence)

    engine.loop.method.start = in_random_order
    page.goto(server.url)
    ask(page, "Go on: a")
    shapes = []
    for frame in range(int(page.locator(".replay").get_attribute("max"))):
        page.locator(".replay").fill(str(frame))
        shapes.append(page.locator(".text .draft").evaluate(SHAPE))
    assert any(re.search(r"_\w*[a-z]", shape) for shape in shapes)
    page.locator(".replay").fill(str(len(shapes)))
    expect(page.locator(".text .mask")).to_have_count(0)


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


def choose(page, mode):
    page.locator("#mode").select_option(mode)


def slider(page, name, side="A"):
    return page.get_by_role("group", name=f"Setting {side}").get_by_role(
        "slider", name=name, exact=True
    )


def copied(page, language="curl"):
    button(page, f"Copy as {language}").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    words = page.get_by_role("dialog").text_content()
    code = page.get_by_label("Code", exact=True).input_value()
    button(page, "Close").click()
    return words, code


CARDS = b'["card","card"]'
TOPICS = {"type": "array", "items": {"enum": ["card", "refund"]}}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (TOPICS | {"uniqueItems": True}, "200"),
        (TOPICS | {"not": {"contains": {"const": "card"}}}, "200"),
        ({"name": "topics", "schema": TOPICS | {"uniqueItems": True}}, "200"),
        ({"name": "topics", "schema": TOPICS, "strict": True}, "5"),
    ],
    ids=["uniqueItems", "not", "wrapped", "unfinished"],
)
def test_an_answer_that_breaks_its_schema_is_marked_and_not_sent_on(opened, page, schema, limit):
    opened([*CARDS, EOS])
    choose(page, "json")
    page.locator("#schema").fill(json.dumps(schema))
    page.get_by_label("Token limit").fill(limit)
    ask(page, "First")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("The schema is not met: the answer")
    page.locator("#schema").fill(json.dumps(TOPICS))
    page.get_by_label("Token limit").fill("200")
    ask(page, "Second")
    expect(page.locator(".text").last).to_have_text(CARDS.decode())
    expect(page.get_by_role("alert")).to_have_count(1)
    assert conversation(page) == ["Second"]


def test_a_schema_is_found_inside_the_wrappers_of_the_apis(opened, page):
    opened()
    choose(page, "json")
    named = {"name": "seven", "schema": {"const": 7}, "strict": True}
    wrappers = [
        named,
        {"type": "json_schema", "json_schema": named},
        {"type": "function", "function": {"name": "seven", "parameters": {"const": 7}}},
    ]
    for wrapper in wrappers:
        page.locator("#schema").fill(json.dumps(wrapper))
        ask(page, "Hello")
    expect(page.locator(".text")).to_have_text(["7"] * 3)
    strict = [body["response_format"]["json_schema"].get("strict") for body in page.sent]
    assert strict == [True, True, None]


def test_chat_does_not_hear_of_json_turns_and_compare_hears_of_none(opened, page):
    opened()
    ask(page, "Prose")
    choose(page, "json")
    page.locator("#schema").fill('{"const": 7}')
    ask(page, "Data")
    ask(page, "More")
    assert conversation(page) == ["Prose", "Hi there", "Data", "7", "More"]
    choose(page, "chat")
    ask(page, "Again")
    assert conversation(page) == ["Prose", "Hi there", "Again"]
    choose(page, "compare")
    page.get_by_label("System prompt").fill("Be brief.")
    send(page, "Prose")
    expect(page.locator(".compare .text")).to_have_text(["Hi there"] * 2)
    sent = [[message["content"] for message in body["messages"]] for body in page.sent[-2:]]
    assert sent == [["Be brief.", "Prose"]] * 2


def answer_with(page, *answers):
    """Answers each request with a text and a count of tokens, in place of the server."""
    waiting = list(answers)

    def fulfill(route):
        text, tokens = waiting.pop(0)
        chunk = {
            "choices": [{"delta": {"content": text}, "finish_reason": "stop"}],
            "diffusion_meta": {"settled": len(text), "rungs": [], "steps": 1},
            "denoising": {"steps": 1, "tokens_per_step": 1, "tokens_by_quality": {"low": tokens}},
        }
        route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    page.route("**/chat/completions", fulfill)


@pytest.mark.parametrize(
    ("a", "b", "faster", "parting"),
    [
        (
            ("Call your bank", 1),
            ("Call your banker", 10**6),
            "B",
            "differ after word 2, “Call your”",
        ),
        (("Yes", 10**6), ("No", 1), "A", "differ from the first word"),
        (("<b>Yes", 1), ("<b>Yes, do", 10**6), "B", "differ after word 2, “<b>Yes”"),
        (("Yes", 1), ("Yes", 10**6), "B", "both gave the same answer"),
    ],
)
def test_compare_says_what_was_gained_and_where_the_answers_part(
    opened, page, a, b, faster, parting
):
    opened()
    answer_with(page, a, b)
    choose(page, "compare")
    send(page, "Hello")
    sentence = re.compile(rf"^{faster} was [\d.]+ times as fast as .*, and .*{parting}\.$")
    expect(page.locator(".verdict")).to_have_text(sentence)
    page.reload()
    expect(page.locator(".verdict")).to_have_text(sentence)
    assert "rung" not in page.locator("body").inner_text()


def test_two_settings_have_their_own_headings_and_one_seed(opened, page):
    opened()
    choose(page, "compare")
    slider(page, "Quality", "B").fill("3")
    slider(page, "Lowest quality for a deadline", "B").fill("0")
    page.get_by_label("Temperature").fill("1")
    send(page, "Hello")
    expect(page.locator(".text")).to_have_text(["Hi there"] * 2)
    expect(page.locator(".label")).to_have_text(
        [
            "A: quality high, deadline none, lowest quality low",
            "B: quality high, deadline none, lowest quality instant",
        ]
    )
    assert page.sent[0]["seed"] == page.sent[1]["seed"] is not None


LONG = [*b"line\n" * 39, EOS]


@pytest.mark.parametrize("cause", ["stop", "failure"])
def test_the_note_and_retry_come_into_view_in_a_full_window(opened, page, cause):
    _, loop = opened(LONG, max_model_len=500)
    ask(page, "First")
    loop.backend.script, loop.backend.seconds_per_pass = b"a", 0.3
    send(page, "Second")
    expect(page.locator(".text").last).to_contain_text("aa")
    if cause == "failure":
        loop.backend.failures = 1
    else:
        button(page, "Stop").click()
    expect(button(page, "Retry")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("width", [1200, 360])
def test_the_second_answer_is_in_view_after_a_long_first(opened, page, width):
    page.set_viewport_size({"width": width, "height": 640})
    _, loop = opened(LONG)
    add, added = loop.add, []

    def hold_the_second(request):
        added.append(request)
        if len(added) == 2:
            loop.backend.running.clear()
        return add(request)

    loop.add = hold_the_second
    choose(page, "compare")
    send(page, "Hello")
    expect(page.locator(".stats").first).to_contain_text("tokens a step")
    expect(page.locator(".working").last).to_be_in_viewport(ratio=1)
    eventually(lambda: not loop.backend.running.is_set())
    loop.backend.running.set()
    expect(page.locator(".verdict")).to_be_in_viewport(ratio=1)


def test_a_reader_who_scrolls_back_is_left_there(opened, page):
    _, loop = opened(LONG, max_model_len=500)
    ask(page, "First")
    loop.backend.running.clear()
    with page.expect_request("**/chat/completions"):
        send(page, "Second")
    expect(page.locator(".working").last).to_be_in_viewport()
    page.locator("#chat").evaluate("log => log.scrollTo(0, 0)")
    loop.backend.running.set()
    expect(page.locator(".stats").last).to_contain_text("tokens a step")
    expect(button(page, "Send")).to_be_enabled()
    assert page.locator("#chat").evaluate("log => log.scrollTop") == 0


@pytest.mark.parametrize("down", ["**/v1/**", "**/chat/completions"])
def test_a_retry_that_fails_keeps_the_partial_answer(opened, page, down):
    _, loop = opened(b"a", {"drafts": 0})
    loop.backend.seconds_per_pass = 0.05
    send(page, "Hello")
    expect(page.locator(".text")).to_contain_text("aa")
    button(page, "Stop").click()
    expect(button(page, "Retry")).to_be_visible()
    partial = page.locator(".text").text_content()
    page.route(down, lambda route: route.abort())
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.reload()
    assert page.locator(".text").text_content() == partial
    expect(page.locator(".cut")).to_contain_text("You stopped")


@pytest.mark.parametrize("name", ["Stop", "New chat"])
def test_an_answer_can_be_ended_while_the_server_hangs(opened, page, name):
    opened()
    expect(page.locator("#model")).to_have_value("tiny")
    page.route("**/v1/**", lambda route: None)
    send(page, "Hello")
    expect(page.get_by_text("Working")).to_be_visible()
    button(page, name).click()
    expect(page.get_by_text("Working")).to_be_hidden()
    expect(button(page, "Send")).to_be_enabled()


def test_the_copy_dialog_names_the_keys_variable_if_one_is_needed(opened, page):
    opened()
    assert "MERCURY_API_KEY" not in copied(page)[0]
    opened(api_key="sesame")
    page.get_by_label("API key").fill("sesame")
    assert "MERCURY_API_KEY" in copied(page)[0]
    assert 'os.environ["MERCURY_API_KEY"]' in copied(page, "Python")[1]


def test_the_copied_request_is_of_the_chosen_mode_and_the_dialog_says_which(opened, page):
    opened()
    assert "an example request, in Chat mode" in copied(page)[0]
    ask(page, "Hello")
    choose(page, "json")
    words, code = copied(page)
    assert "for your last message, in JSON schema mode" in words
    assert ("response_format" in code, "Hello" in code, "Hi there" in code) == (True, True, False)
    choose(page, "infill")
    words, code = copied(page)
    assert ("an example" in words, "v1/completions" in code) == (True, True)
    page.get_by_label("Message").fill("def")
    assert "the text that you are typing, in Infill mode" in copied(page)[0]


def test_a_refused_message_is_not_called_cut_off(opened, page):
    opened()
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    with page.expect_request("**/chat/completions"):
        send(page, "First")
    page.get_by_label("Message").fill("Second")
    held[0].fulfill(status=429, json={"error": {"message": "too many requests"}})
    expect(page.locator(".cut")).to_contain_text("The server refused this message.")
    expect(page.get_by_role("alert")).to_contain_text("too many requests")


@pytest.mark.parametrize("mode", ["json", "infill"])
def test_a_mode_that_is_always_at_full_quality_has_no_slider_for_it(opened, page, mode):
    opened()
    choose(page, mode)
    expect(page.get_by_role("slider", name="Deadline", exact=True)).to_be_visible()
    expect(page.get_by_role("slider", name="quality")).to_have_count(0)


def test_infill_says_how_to_send(opened, page):
    opened()
    choose(page, "infill")
    expect(page.get_by_text("Ctrl and Enter")).to_be_in_viewport()
    page.get_by_label("Token limit").fill("2")
    page.get_by_label("Message").fill("<")
    page.get_by_label("Message").press("Control+Enter")
    expect(page.locator(".text")).to_have_text("<HH")


def test_only_an_empty_token_limit_means_none(opened, page):
    opened()
    for limit in ("0", "-1", "1.5"):
        page.get_by_label("Token limit").fill(limit)
        send(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("token limit must be a whole number")
        expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_label("Token limit").fill("")
    ask(page, "Hello")
    assert [body["max_tokens"] for body in page.sent] == [None]


def test_the_replay_slider_has_a_visible_label(opened, page):
    # Steps that follow at once may reach the page as one frame, which leaves nothing to replay.
    _, loop = opened([*MARKUP.encode(), EOS], {"drafts": 6})
    with_wrong_drafts(loop)
    ask(page, "Hello")
    expect(page.get_by_text("Replay the denoising")).to_be_visible()
    expect(page.get_by_role("slider", name="Replay the denoising")).to_be_visible()
