"""No request harms the others: every input has a limit, and beyond it a quick refusal."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mercury_serve.gateway import http_response
from tests.support.checkpoints import EOS
from tests.support.servers import choice_of, eventually, joined, mercury_serve, refusal, saying


def chain(length, link):
    """Returns a schema nested `length` deep through references. `link` wraps each level around the next."""
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def in_object(inner):
    return {"type": "object", "properties": {"a": inner}}


def test_no_schema_ends_the_server(llama):
    hidden = {"type": "object", "$ref": "#d0", "$defs": {
        f"d{at}": {"$anchor": f"d{at}", **in_object({"$ref": f"#d{at + 1}"})} for at in range(1000)
    }}  # fmt: skip
    with mercury_serve(llama, "--lite", "--precision", "fp32") as (server, _):
        for link in (in_object, lambda s: s, lambda s: {"items": s}, lambda s: {"allOf": [s]}):
            for schema in (chain(1000, link), json.dumps(chain(300, link))):
                response = server.chat(max_tokens=2, guided_json=schema)
                assert refusal(response)[:2] == (400, "request_too_deep")
                assert "128 levels" in response.text
        assert "too complex" in server.chat(guided_json=hidden).json()["error"]["message"]
        assert server.chat(max_tokens=2, guided_json=chain(60, in_object)).status_code == 200


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/tokenize", {"prompt": "1" * 4_000_000}),
        ("/tokenize", {"messages": saying("1" * 4_000_000)}),
        ("/detokenize", {"tokens": [1] * 1_000_000}),
        ("/v1/completions", {"prompt": "1" * 4_000_000, "truncate_prompt_tokens": 9}),
        (
            "/v1/chat/completions",
            {"messages": saying("1" * 4_000_000), "truncate_prompt_tokens": 9},
        ),
    ],
)
def test_text_beyond_the_limit_is_refused_before_it_is_tokenised(
    serve_script, monkeypatch, route, fields
):
    from mercury_serve.text import tokenizer

    server, _ = serve_script([EOS])
    encode, read = tokenizer._encode, []
    monkeypatch.setattr(
        tokenizer, "_encode", lambda own, text, *a: read.append(len(text)) or encode(own, text, *a)
    )
    response = server.post(route, **fields)
    assert (refusal(response)[:2], "65536" in response.text) == (
        (400, "context_length_exceeded"),
        True,
    )
    assert sum(read) < 200_000
    assert server.post("/tokenize", prompt="1" * 60_000).json()["count"] == 60_000


def test_a_deadline_is_not_refused_or_slowed_for_long_prompts_that_have_none(serve_script):
    server, loop = serve_script([*b"0123456789" * 3, EOS], {"drafts": 0, "chunk_size": 64})
    loop.backend.running.clear()
    with ThreadPoolExecutor(5) as pool:
        long = [pool.submit(server.chat, messages=saying(letter * 450)) for letter in "abcd"]
        eventually(lambda: server.metric("mercury_requests_in_flight") == 4)
        short = pool.submit(server.chat, deadline_ms=600_000)
        eventually(lambda: server.metric("mercury_requests_in_flight") == 5)
        time.sleep(0.2)  # It is then in the engine's inbox.
        loop.backend.running.set()
        assert all(choice_of(each.result()) for each in (short, *long))
    assert any(1 in lengths and max(lengths) > 1 for lengths in loop.backend.passes[:4])


def test_a_silent_stream_is_kept_alive(serve_script, monkeypatch):
    monkeypatch.setattr(http_response, "KEEP_ALIVE_SECONDS", 0.05)
    server, loop = serve_script([*b"ok", EOS])
    loop.backend.running.clear()
    with server.stream() as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        loop.backend.running.set()
        *events, done = (line for line in lines if not line.startswith(":"))
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (joined(chunks), done) == ("ok", "data: [DONE]")


def test_a_caller_who_hangs_up_late_counts_as_a_missed_deadline(serve_script):
    server, loop = serve_script([*b"ok", EOS])
    loop.backend.running.clear()
    with server.abandonable(deadline_ms=500, stream=True):
        eventually(lambda: server.metric("mercury_requests_in_flight") == 1)
        time.sleep(0.6)
    eventually(lambda: server.metric("mercury_requests_total", outcome="cancelled") == 1)
    assert server.metric("mercury_deadlines_total", outcome="missed") == 1
    assert server.metric("mercury_first_token_seconds_sum") > 0.5


def test_an_error_says_if_a_retry_cannot_mend_it(serve_script):
    server, loop = serve_script([*b"ok", EOS])
    assert server.chat(n=0).headers["x-should-retry"] == "false"
    loop.backend.failures = 1
    assert "x-should-retry" not in server.chat().headers
