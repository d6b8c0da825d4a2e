"""Disconnects, overload and a model that fails or hangs."""

import json

import pytest

from mercury_serve.replica.engine_thread import EngineThread
from tests.support.checkpoints import EOS
from tests.support.servers import events_of, eventually


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_while_queued_prefilling_or_denoising_stop_their_work(
    serve_script, stream, monkeypatch
):
    server, loop = serve_script(b"x", {"max_sequences": 8, "chunk_size": 4})
    forward, submit, submitted, clients = loop.backend.forward, EngineThread.submit, [], []
    monkeypatch.setattr(EngineThread, "submit", lambda *args: submitted.append(submit(*args)))

    def send(numbers):
        for i in numbers:
            turns = [{"role": "user", "content": f"{i} " * 9}]
            clients.append(server.abandonable(stream=stream, messages=turns))
        eventually(lambda: len(submitted) == len(clients))

    def hang_once_all_three_states_exist(spans):
        if sorted(s.num_generated > 0 for s in loop.scheduler.running) == [False, True]:
            loop.backend.running.clear()
        return forward(spans)

    loop.backend.running.clear()
    send([0])  # Requests are prepared in threads, so a later one could start first.
    send(range(1, 100))
    assert server.metric("mercury_requests_in_flight") == 100
    loop.backend.forward = hang_once_all_three_states_exist
    loop.backend.running.set()
    eventually(lambda: not loop.backend.running.is_set())
    assert len(loop.scheduler.waiting) == 98

    passes = len(loop.backend.passes)
    for client in clients:
        client.close()
    eventually(lambda: server.metric("mercury_requests_total", outcome="cancelled") == 100)
    loop.backend.running.set()
    eventually(server.is_idle)
    assert len(loop.backend.passes) == passes + 1


def test_a_full_queue_refuses_with_429_and_every_counter_returns_to_zero(serve_script):
    server, loop = serve_script([*b"ok", EOS], max_requests=3)
    loop.backend.running.clear()
    clients = [server.abandonable() for _ in range(3)]
    eventually(lambda: server.metric("mercury_requests_in_flight") == 3)
    for stream in (False, True):
        response = server.chat(stream=stream)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert response.json()["error"]["type"] == "rate_limit_error"
    for client in clients:
        client.close()
    loop.backend.running.set()
    eventually(server.is_idle)
    assert server.chat().status_code == 200


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(serve_script):
    server, loop = serve_script([*b"ok", EOS])
    loop.backend.failures = 1
    failed = server.chat()
    assert (failed.status_code, failed.json()["error"]["type"]) == (500, "server_error")
    assert "scripted" not in failed.text
    assert server.chat().json()["choices"][0]["message"]["content"] == "ok"
    eventually(server.is_idle)


def test_a_stream_that_fails_midway_ends_with_an_error_event(serve_script):
    server, loop = serve_script(b"x", {"drafts": 0})
    loop.backend.seconds_per_pass = 0.1
    with server.stream() as response:
        loop.backend.failures = 1
        events = events_of(response)
    assert events[-1]["error"]["code"] == "server_error"
    assert '"finish_reason": "' not in json.dumps(events)


def test_health_follows_step_progress(serve_script):
    server, loop = serve_script([*b"ok", EOS], stall_seconds=0.2)
    assert server.health() == 200
    loop.backend.running.clear()
    assert server.chat().json()["error"]["code"] == "engine_stalled"
    assert server.health() == 503
    loop.backend.running.set()
    eventually(lambda: server.health() == 200)
