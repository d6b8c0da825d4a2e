"""One tenant's costly requests hold up no other's, and one that is over its rates costs nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mercury_serve.protocol.access import digest
from mercury_serve.text import tokenizer
from tests.support.checkpoints import EOS
from tests.support.servers import eventually, refusal, saying

OTHER = {"x-api-key": "other"}


def questions(count):
    return [{"type": "predicate", "instructions": f"Is it {number}?"} for number in range(count)]


@pytest.fixture
def start(serve_script):
    def start(script=(*b"ok", EOS), loop_options=None, rates=None, **options):
        keys = [{"name": name, "sha256": digest(name.encode())} for name in ("busy", "other")]
        server, _ = serve_script(
            script, loop_options, keys=[keys[0] | (rates or {}), keys[1]], **options
        )
        server.http.headers["x-api-key"] = "busy"
        return server

    return start


@pytest.mark.parametrize("rates", [{"requests_per_minute": 1}, {"tokens_per_minute": 60}])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/decisions", {"input": "a " * 200, "questions": questions(128)}),
        ("/v1/completions", {"prompt": ["a " * 200] * 128}),
    ],
)
def test_a_key_that_is_over_its_rates_is_refused_before_any_tokenising(
    start, monkeypatch, rates, route, fields
):
    server = start(rates=rates)
    assert server.chat(messages=saying("x" * 35)).status_code == 200
    encode, read = tokenizer._encode, []
    monkeypatch.setattr(tokenizer, "_encode", lambda *given: read.append(given) or encode(*given))
    assert (refusal(server.post(route, **fields))[:2], read) == ((429, "rate_limit_reached"), [])


@pytest.mark.parametrize("length", [10, 40_000])
def test_slow_tokenising_holds_only_its_own_tenants_threads(start, monkeypatch, length):
    server, encode, held, free = start(), tokenizer._encode, [], threading.Event()

    def slowly(own, text, *others):
        if "slow" in text:
            held.append(text)
            free.wait()
        return encode(own, text, *others)

    monkeypatch.setattr(tokenizer, "_encode", slowly)
    with ThreadPoolExecutor(40) as pool:
        try:
            for _ in range(40):
                pool.submit(server.post, "/tokenize", prompt="slow".ljust(length))
            eventually(lambda: held)
            for _ in range(20):
                ask = {"prompt": "x" * length}
                assert server.http.post("/tokenize", json=ask, headers=OTHER, timeout=30).is_success
        finally:
            free.set()


@pytest.mark.parametrize(
    ("route", "fields", "key"),
    [
        ("/v1/decisions", {"input": "Hi", "questions": questions(40)}, "answers"),
        ("/v1/completions", {"prompt": "Hi", "n": 40, "max_tokens": 2}, "choices"),
    ],
)
def test_a_request_that_is_larger_than_the_queue_is_answered(start, route, fields, key):
    server = start(loop_options={"max_sequences": 2}, max_sequences=2, max_queue=4, max_requests=6)
    assert len(server.post(route, **fields).json()[key]) == 40


def test_a_tenant_that_fills_the_batch_does_not_keep_another_waiting(serve_script):
    keys = [{"name": name, "sha256": digest(name.encode())} for name in ("busy", "other")]
    server, loop = serve_script(b"x", {"max_sequences": 2, "drafts": 0}, keys=keys)
    loop.backend.seconds_per_pass = 0.05
    server.http.headers["x-api-key"] = "busy"
    with server.stream(n=4, max_tokens=400):
        ask = {"model": "tiny", "prompt": "Hi", "max_tokens": 2}
        assert server.http.post("/v1/completions", json=ask, headers=OTHER).is_success
        assert max(each.num_generated for each in loop.scheduler.running) < 300
        assert len(loop.scheduler.running) + len(loop.scheduler.waiting) == 4
