"""`mercury serve` on Ray Serve. The tests share one cluster and run in order: the last stops it."""

import json
import os
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect

from mercury_serve.protocol.messages import Message
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.browser import chromium, send
from tests.support.checkpoints import greedy_answer, oracle
from tests.support.servers import (
    HELLO,
    events_of,
    eventually,
    joined,
    loopback_only,
    mercury_serve,
    none_survive,
)

pytestmark = pytest.mark.ray

ENDLESS = {"ignore_eos": True, "temperature": 1.5}
LIMITS = {"MERCURY_MAX_SEQUENCES": "4", "MERCURY_MAX_QUEUE": "4", "MERCURY_SCALE_DOWN_SECONDS": "5"}


@pytest.fixture(scope="module")
def network():
    with loopback_only():
        yield


@pytest.fixture(scope="module")
def service(network, converted):
    with mercury_serve(
        converted, "--precision", "fp32", "--max-replicas", "2", **LIMITS
    ) as started:
        yield started


def named(process, name):
    titles = {}
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            titles[child] = "".join(child.cmdline()[:1])
    return [child for child, title in titles.items() if name in title]


def test_answers_pass_through_haproxy_and_equal_transformers(service, converted):
    server, process = service
    tokenizer = Tokenizer(converted / "base")
    expected = greedy_answer(
        oracle(converted / "base"), tokenizer.encode_chat([Message(**HELLO[0])]), 30
    )
    ask = {"model": "tiny", "messages": HELLO, "max_tokens": 30, "temperature": 0}
    whole = server.openai.chat.completions.create(**ask)
    chunks = server.openai.chat.completions.create(**ask, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (
        whole.choices[0].message.content == streamed == tokenizer.decode(expected).rstrip("\ufffd")
    )
    assert whole.usage.completion_tokens == len(expected)
    # At `high`, whether drafting pays depends on this machine's speed. Below it the width is fixed.
    drafted = server.chat(max_tokens=30, temperature=0, ignore_eos=True, quality="instant")
    assert drafted.json()["denoising"]["steps"] < 15
    (haproxy,) = named(process, "haproxy")
    assert ("127.0.0.1", server.port) in [
        connection.laddr for connection in haproxy.net_connections()
    ]


def test_the_fallback_proxy_is_not_on_the_port_that_a_second_server_would_share(service):
    (proxy,) = named(service[1], "ProxyActor")
    ports = {each.laddr.port for each in proxy.net_connections() if each.status == "LISTEN"}
    assert ports
    assert ports.isdisjoint({8500, 9500})


def test_the_gateway_does_not_load_torch(service):
    (gateway,) = named(service[1], "Gateway")
    assert not any("libtorch" in region.path for region in gateway.memory_maps())


def test_refusals_keep_their_shape(service):
    server, _ = service
    assert (
        server.chat(stream=True, max_tokens=10**6).json()["error"]["code"]
        == "context_length_exceeded"
    )
    assert (
        server.http.post("/v1/completions", content=b"{").json()["error"]["code"] == "invalid_json"
    )
    assert server.http.post("/v1/completions", content=b" " * 5 * 2**20).status_code == 413


def test_after_a_burst_with_refusals_and_disconnects_all_returns_to_the_minimum(service):
    server, _ = service
    clients = [server.abandonable(stream=bool(i % 2), **ENDLESS) for i in range(8)]
    eventually(lambda: server.metric("mercury_sequences_waiting") == 4)
    with ThreadPoolExecutor(6) as pool:
        refused = list(pool.map(lambda _: server.chat(stream=True, max_tokens=1), range(6)))
    assert {(r.status_code, r.json()["error"]["code"]) for r in refused} == {(429, "overloaded")}

    def grown():
        clients.append(server.abandonable(**ENDLESS))
        time.sleep(1)
        return server.metric("mercury_replicas") == 2

    eventually(grown, 180)
    for client in clients:
        client.close()
    eventually(
        lambda: time.sleep(1) or (server.is_idle() and server.metric("mercury_replicas") == 1), 180
    )
    assert server.metric("mercury_requests_total", outcome="cancelled") >= 4


def test_a_client_that_leaves_after_a_large_body_stops_its_work(service):
    server, _ = service

    def cancelled():
        return server.metric("mercury_requests_total", outcome="cancelled")

    for _ in range(2):
        before = cancelled()
        clients = [server.abandonable(n=128, user="x" * 45_000, **ENDLESS) for _ in range(2)]
        eventually(lambda: server.metric("mercury_requests_in_flight") == 2)
        for client in clients:
            client.close()
        eventually(server.is_idle)
        assert cancelled() == before + 2
    eventually(lambda: server.metric("mercury_replicas_wanted") == 1, 120)


def test_every_listener_is_on_loopback(service):
    _, process = service
    family = [process, *process.children(recursive=True)]
    sockets = [
        each for member in family if member.is_running() for each in member.net_connections()
    ]
    addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(addresses) > 8
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_callers_whose_gateway_dies_get_a_json_503_and_a_retry_is_answered(service):
    server, process = service
    (gateway,) = named(process, "mercury:Gateway")
    callers = [socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(40)]
    for caller in callers:  # Their bodies never end, so the gateway holds them all.
        caller.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
    eventually(lambda: len(gateway.net_connections()) > len(callers))
    gateway.kill()
    # HAProxy closes without a response if it sent the request over a reused connection.
    (reply,) = {caller.recv(4096) for caller in callers} - {b""}
    head, body = reply.split(b"\r\n\r\n")
    assert (head.split()[1], json.loads(body)["error"]["code"]) == (b"503", "not_ready")
    eventually(lambda: server.chat(max_tokens=1).is_success, 120)


def test_the_only_replica_dies_and_its_replacement_finishes_the_stream(service):
    server, process = service
    ask = {"max_tokens": 800, "seed": 3, **ENDLESS}
    undisturbed = server.events(**ask)
    (replica,) = eventually(lambda: len(found := named(process, "mercury:Replica")) == 1 and found)
    with server.stream(**ask) as response:
        replica.kill()
        moved = events_of(response)
    assert joined(moved) == joined(undisturbed)
    assert moved[-1]["denoising"]["replica"] != undisturbed[-1]["denoising"]["replica"]
    assert server.metric("mercury_failovers_total", outcome="moved") == 1
    assert len(response.headers.get_list("x-request-id")) == 1


def test_the_playground_and_the_other_apis_work_through_ray_serve(service):
    server, _ = service
    with chromium() as browser:
        (page := browser.new_page()).goto(server.url)
        page.get_by_label("Token limit").fill("5")
        send(page, "Hello")
        expect(page.locator(".stats")).to_contain_text("tokens a step")
    question = {"type": "predicate", "instructions": "Is it?"}
    (answer,) = server.openai.decisions.create(
        model="tiny", input="Hi", questions=[question]
    ).answers
    assert 0 < answer.probability < 1
    first = server.openai.responses.create(model="tiny", input="Hi", max_output_tokens=2)
    again = {"input": "Hi", "max_output_tokens": 2, "previous_response_id": first.id}
    assert (
        server.openai.responses.create(model="tiny", **again).usage.input_tokens
        > first.usage.input_tokens
    )


def test_sigterm_drains_a_stream_and_leaves_no_process(service):
    server, process = service
    family = process.children(recursive=True)
    with server.stream(max_tokens=2500, **ENDLESS) as response:
        os.killpg(process.pid, signal.SIGTERM)  # As `timeout` does: Ray's processes get it too.
        eventually(lambda: server.health() == 503)
        assert events_of(response)[-1]["choices"][0]["finish_reason"] == "length"
    assert process.wait(120) == 0
    assert none_survive(family)


@pytest.mark.slow
def test_one_of_two_models_scales_1_3_0_1_without_errors_and_ctrl_c_leaves_no_process(
    network, converted, llama, tmp_path
):
    scaling = {
        "min_replicas": 0,
        "max_replicas": 3,
        "scale_down_seconds": 10,
        "target_utilization": 0.1,
    }
    models = [
        {"model": str(converted), "served_model_name": "tiny"} | scaling,
        {"model": str(llama), "served_model_name": "other/one"},
    ]
    (tmp_path / "c.yaml").write_text(json.dumps({"models": models}))
    with mercury_serve(None, "--config", tmp_path / "c.yaml") as (server, process):
        statuses, answered_by, busy = Counter(), set(), threading.Event()

        def client():
            while busy.is_set():
                reply = server.chat(max_tokens=200, **ENDLESS)
                statuses[reply.status_code] += 1
                answered_by.add(reply.json()["denoising"]["replica"])
                time.sleep(0.2)

        def replicas(model="tiny"):
            time.sleep(0.5)
            return server.metric("mercury_replicas", model=model)

        assert server.chat(max_tokens=1).status_code == 200
        assert replicas() == 1
        with ThreadPoolExecutor(6) as pool:
            busy.set()
            clients = [pool.submit(client) for _ in range(6)]
            try:
                eventually(lambda: replicas() == 3 and len(answered_by) >= 3, 180)
            finally:
                busy.clear()
        assert [each.exception() for each in clients] == [None] * 6
        assert set(statuses) == {200}

        eventually(lambda: replicas() == 0 and len(named(process, "mercury:Replica")) == 1, 180)
        assert (server.health(), replicas("other/one")) == (200, 1)
        assert server.chat(model="other/one", max_tokens=1).status_code == 200

        refused = server.chat(deadline_ms=20000)
        assert (refused.status_code, refused.json()["error"]["code"]) == (
            429,
            "deadline_unreachable",
        )
        assert int(refused.headers["retry-after"]) > 20
        eventually(lambda: replicas() == 1, 180)
        assert server.chat(max_tokens=1, deadline_ms=20000).json()["denoising"]["deadline_met"]

        with server.stream(**ENDLESS) as response:
            family = process.children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
            assert events_of(response)[-1]["error"]["code"] == "shutting_down"
        assert process.wait(120) == 0
        assert none_survive(family)


@pytest.mark.slow
def test_a_driver_that_is_killed_outright_frees_its_port(network, converted):
    with mercury_serve(converted) as (server, process):
        family = process.children(recursive=True)
        process.kill()
        process.wait()
        eventually(lambda: none_survive(family), 120)
        assert server.health() is None
