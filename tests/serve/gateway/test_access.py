"""Keys, their rates, glossaries, the content filter and CORS."""

import asyncio
import json
import logging

import pytest

from mercury_engines.drafters.base import Draft
from mercury_serve.gateway.core.rate_limiter import LocalRateLimiter, Rates
from mercury_serve.protocol.access import digest
from tests.support.checkpoints import EOS
from tests.support.servers import choice_of, eventually, joined, refusal, run_mercury, saying


def key(name, **fields):
    return {"name": name, "sha256": digest(f"secret-{name}".encode()), **fields}


def using(server, name):
    server.http.headers["authorization"] = f"Bearer secret-{name}"
    return server


def test_each_key_has_its_models_deadline_priority_and_glossary(serve_script):
    keys = [
        key(
            "bot",
            deadline_ms=600_000,
            priority=5,
            glossary={"replace": {"it": "this", "is": "was"}},
        ),
        key("other", models=["large"]),
    ]
    server, loop = serve_script([*b"It is.", EOS], keys=keys)
    priorities, add = [], loop.add
    loop.add = lambda request: priorities.append(request.priority) or add(request)
    reply = using(server, "bot").chat(glossary={"keep": ["IS"]}).json()
    assert (reply["choices"][0]["message"]["content"], reply["denoising"]["deadline_met"]) == (
        "This IS.",
        True,
    )
    server.chat(priority=-9), server.chat(priority=9)
    assert priorities == [5, 5, 9]
    assert refusal(using(server, "other").chat())[:2] == (404, "model_not_found")
    assert server.http.get("/v1/models").json()["data"] == []
    for route in ("/tokenize", "/detokenize", "/v1/fim/completions", "/v1/edit/completions"):
        assert refusal(using(server, "nobody").post(route))[:2] == (401, "invalid_api_key")
    assert server.http.get("/v1/fim/completions/models").status_code == 401
    assert server.metric("mercury_key_tokens_total", key="bot", kind="completion") == 21
    assert server.metric("mercury_key_requests_total", key="other", outcome="model_not_found") == 1


def test_a_spent_key_gets_429_and_the_others_go_on(serve_script):
    keys = [key("few", requests_per_minute=1), key("short", tokens_per_minute=30), key("free")]
    server, _ = serve_script([*b"a" * 200, EOS], keys=keys)
    for name in ("few", "short"):
        assert using(server, name).chat().status_code == 200
        response = server.chat(stream=True)
        assert refusal(response)[:2] == (429, "rate_limit_reached")
    assert int(response.headers["retry-after"]) > 60  # The long answer left a debt.
    assert using(server, "free").chat().status_code == 200


def test_an_abandoned_answer_is_paid_for(serve_script):
    server, loop = serve_script(b"a", {"drafts": 0}, keys=[key("bot", tokens_per_minute=1000)])
    loop.backend.seconds_per_pass = 0.02
    with using(server, "bot").stream() as response:
        next(response.iter_lines())
    eventually(lambda: server.metric("mercury_key_tokens_total", key="bot", kind="completion") > 0)


def test_an_allowance_refills_evenly_and_takes_back_what_was_not_used():
    now = [0.0]
    rate_limiter, rates = LocalRateLimiter(lambda: now[0]), Rates("k", 2, 600)

    def wait(tokens):
        refused = asyncio.run(rate_limiter.take(rates, tokens))
        return refused and refused.retry_seconds

    assert (wait(500), wait(200)) == (None, 10)
    asyncio.run(rate_limiter.settle(rates, -100))
    assert (wait(200), wait(0)) == (None, 30)
    now[0] = 30
    assert (wait(5000), wait(300)) == (30, None)


def test_the_key_command_makes_an_entry_that_admits_its_key(serve_script):
    made = json.loads(run_mercury("key", "bot", "--json").stdout)
    secret = made.pop("key")
    server, _ = serve_script([EOS], keys=[made])
    assert server.openai.with_options(api_key=secret).models.list().data
    assert (
        server.http.get(
            "/v1/models", headers={"authorization": f"Bearer {made['sha256']}"}
        ).status_code
        == 401
    )


@pytest.mark.parametrize("drafts", [0, 3, 99])
@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({"words": ["top  SECRET"]}, "Secrets: "),
        ({"patterns": [r"\d{4}-\d{4}"]}, "Secrets: top secret "),
    ],
)
def test_filtered_text_shows_nowhere_however_steps_cut_it(serve_script, drafts, rules, kept):
    script = [*b"Secrets: top secret 1234-5678", *b" and on" * 60, EOS]
    server, _ = serve_script(script, {"drafts": drafts}, content_filter=rules)
    reply = server.chat(logprobs=True).json()
    (whole,) = reply["choices"]
    assert (whole["message"]["content"], whole["finish_reason"]) == (kept, "content_filter")
    assert kept.startswith("".join(score["token"] for score in whole["logprobs"]["content"]))
    assert reply["usage"]["completion_tokens"] <= 30
    events = server.events()
    assert (joined(events), events[-1]["choices"][0]["finish_reason"]) == (kept, "content_filter")
    assert all(kept.startswith(joined([frame])) for frame in server.events(diffusing=True))
    eventually(server.is_idle)


def test_a_draft_is_filtered_without_ending_the_answer(serve_script):
    server, loop = serve_script(
        [*b"abcdefghijklmnopqrst", EOS], {"drafts": 12}, content_filter={"words": ["bad"]}
    )
    loop.method.drafter.draft = lambda works: [
        Draft([*b"# ok, bad no"][: w.decision.width]) for w in works
    ]
    loop.backend.seconds_per_pass = 0.01
    frames = [joined([event]) for event in server.events(diffusing=True)]
    assert any(frame.endswith(" ok, ") for frame in frames)
    assert not any("bad" in frame for frame in frames)
    assert frames[-2] == "abcdefghijklmnopqrst"


def test_filtered_input_never_reaches_the_model(serve_script):
    server, loop = serve_script([*b"ok", EOS], content_filter={"words": ["bad"]})
    tools = [{"type": "function", "function": {"name": "f", "description": "BAD"}}]
    for response in (
        server.chat(messages=saying("so \uff22a\u200bd")),
        server.chat(tools=tools),
        server.post("/v1/completions", prompt=[*b"bad"]),
        server.post("/v1/fim/completions", prompt="a", suffix="bad"),
    ):
        assert choice_of(response)["finish_reason"] == "content_filter"
    assert loop.backend.passes == []
    assert choice_of(server.chat(messages=saying("badge")))["finish_reason"] == "stop"
    swapped = choice_of(server.chat(glossary={"replace": {"ok": "bad"}}))
    assert (swapped["message"]["content"], swapped["finish_reason"]) == ("", "content_filter")


def test_a_hook_judges_whole_sentences_and_its_failure_lets_nothing_through(
    serve_script, tmp_path, caplog
):
    (tmp_path / "hook.py").write_text(
        "def check(text, place):\n"
        "    if 'fail' in text and place == 'output':\n"
        "        raise ValueError(text)\n"
        "    return 'refund' in text\n"
    )
    rules = {"hook": f"{tmp_path}/hook.py:check"}
    server, _ = serve_script(
        [*b"Hello. I promise a refund. Bye.", EOS], content_filter=rules, keys=[key("bot")]
    )
    caplog.set_level(logging.DEBUG, "mercury_serve")
    assert joined(using(server, "bot").events()) == "Hello. "
    assert choice_of(server.chat(messages=saying("refund")))["message"]["content"] == ""
    assert server.chat(glossary={"replace": {"hello": "fail Private"}}).status_code == 500
    assert "ValueError" in caplog.text
    assert "Private" not in caplog.text
    assert "secret-bot" not in caplog.text


def test_cors_is_off_unless_an_origin_is_listed(serve_script):
    def allowed(server, origin):
        asking = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return server.http.options("/v1/chat/completions", headers=asking).headers.get(
            "access-control-allow-origin"
        )

    assert allowed(serve_script([EOS])[0], "https://app.example") is None
    server, _ = serve_script([EOS], cors_origins=["https://app.example"])
    assert allowed(server, "https://app.example") == "https://app.example"
    assert allowed(server, "https://other.example") is None
