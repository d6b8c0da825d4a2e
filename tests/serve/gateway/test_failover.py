"""Failover, tested with an async engine whose outputs break off as if its replica had died."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from mercury_serve.gateway.failover import Failover
from mercury_serve.protocol.errors import replica_lost
from tests.support.checkpoints import EOS
from tests.support.servers import choice_of, eventually, joined, refusal, saying


class DyingReplicas:
    """A replica client whose i-th replica dies after `lifetimes[i]` tokens. Later replicas survive."""

    def __init__(self):
        self.lifetimes, self.requests, self.outcomes = [], [], []
        self.spare = threading.Event()
        self.spare.set()

    def behind(self, retries=10, patience_seconds=60):
        def wrap(engine):
            self.engine = engine
            return Failover(self, retries, patience_seconds, self.outcomes.append)

        return wrap

    async def generate(self, request):
        self.requests.append(request)
        lifetime = self.lifetimes[request.losses] if request.losses < len(self.lifetimes) else None
        sent = 0
        async with aclosing(self.engine.generate(request)) as outputs:
            async for output in outputs:
                if lifetime is not None and (sent >= lifetime or output.finish_reason):
                    raise replica_lost()
                sent += len(output.tokens)
                yield output

    async def is_ready(self):
        return True

    async def stats(self):
        return await self.engine.stats() * (2 if self.spare.is_set() else 1)

    async def num_wanted(self):
        return 2


def slow_down(loop):
    """Slows the steps, so that each one's tokens reach the replica client as a separate output."""
    forward, pause = loop.backend.forward, threading.Event()
    loop.backend.forward = lambda spans: pause.wait(0.003) or forward(spans)


def logprobs_of(events):
    return [
        entry
        for event in events
        for choice in event["choices"]
        for entry in (choice.get("logprobs") or {}).get("content", ())
    ]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("llada", "masked"),
        ("sdar", "block"),
        pytest.param("gemma", "uniform", marks=pytest.mark.slow),
        ("converted", "verify"),
    ],
)
def test_a_moved_stream_equals_an_undisturbed_one(serve, name, method):
    client = DyingReplicas()
    server, engine = serve(name, client.behind(), method=method)
    pace = {"denoising_steps": 8} if method == "uniform" else {}  # Its own is slow.
    slow_down(engine.loop)
    for fields in (
        {"temperature": 0, "ignore_eos": True, **pace},
        {"ignore_eos": True, "logprobs": True, "frequency_penalty": 1.0, **pace},
        {"ignore_eos": True, "quality": "instant"},
        {"guided_regex": "[a-zé]{12}!", **pace},
    ):
        body = {"max_tokens": 72, "seed": 5, "stream_options": {"include_usage": True}} | fields
        client.lifetimes = []
        undisturbed = server.events(**body)
        client.lifetimes, client.requests = [0, 3, 1], []
        moved = server.events(**body)
        assert [request.losses for request in client.requests] == [0, 1, 2, 3]
        assert client.requests[1].resume is None
        assert client.requests[-1].resume.tokens
        assert joined(moved) == joined(undisturbed), fields
        assert (
            moved[-1]["usage"]["completion_tokens"] == undisturbed[-1]["usage"]["completion_tokens"]
        )
        assert [s["bytes"] for s in logprobs_of(moved)] == [
            s["bytes"] for s in logprobs_of(undisturbed)
        ]
        assert [s["logprob"] for s in logprobs_of(moved)] == pytest.approx(
            [s["logprob"] for s in logprobs_of(undisturbed)], abs=1e-3
        )
    eventually(server.is_idle)


def test_a_request_without_a_seed_goes_on_with_the_one_it_was_given(serve):
    client = DyingReplicas()
    server, engine = serve("converted", client.behind())
    slow_down(engine.loop)
    client.lifetimes = [5]
    moved = joined(server.events(max_tokens=40, ignore_eos=True))
    client.lifetimes = []
    seed = client.requests[1].resume.seed
    assert moved == joined(server.events(max_tokens=40, ignore_eos=True, seed=seed))


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("añ€😀b", {}, "añ€😀b"),
        ("one ST two STOP three", {"stop": "STOP"}, "one ST two "),
        ("ask acme corp now", {"glossary": {"replace": {"acme corp": "us"}}}, "ask us now"),
        ("```python\nx = (1,\n2)\ny = 3\n```", {"code_language": "python"}, None),
    ],
)
def test_text_that_was_held_back_is_neither_lost_nor_repeated(
    serve_script, script, fields, expected
):
    client, tokens = DyingReplicas(), [*script.encode(), EOS]
    server, loop = serve_script(tokens, {"drafts": 0}, behind=client.behind())
    slow_down(loop)
    for lifetime in range(len(tokens)):
        client.lifetimes = [lifetime]
        assert joined(server.events(**fields)) == (expected or script), lifetime
    assert client.outcomes == ["moved"] * len(tokens)


def test_a_request_that_has_begun_is_finished_though_its_deadline_passed_in_the_move(serve_script):
    client = DyingReplicas()
    server, loop = serve_script([*b"late but whole", EOS], {"drafts": 0}, behind=client.behind())
    slow_down(loop)
    client.lifetimes = [2, 2]
    client.spare.clear()
    threading.Timer(2.5, client.spare.set).start()
    events = server.events(deadline_ms=2000)
    assert (joined(events), events[-1]["denoising"]["deadline_met"]) == ("late but whole", False)


def test_a_prompt_that_kills_replicas_takes_a_bounded_number_and_never_the_last(serve_script):
    client = DyingReplicas()
    server, _ = serve_script([*b"ok", EOS], behind=client.behind(retries=2))
    client.lifetimes = [0] * 9
    client.spare.clear()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.chat)
        eventually(lambda: client.outcomes == ["moved", "moved"])
        assert (server.health(), len(client.requests)) == (200, 2)
        client.spare.set()
        assert refusal(answer.result()) == (500, "request_quarantined", None)
    assert refusal(server.chat()) == (500, "request_quarantined", None)
    assert (len(client.requests), client.outcomes) == (3, ["moved", "moved", "given_up"])
    client.lifetimes = []
    assert choice_of(server.chat(messages=saying("Another")))["message"]["content"] == "ok"


@pytest.mark.parametrize(("retries", "tries"), [(0, 1), (2, 2)])
def test_with_no_retries_or_no_replica_to_spare_the_loss_is_told(serve_script, retries, tries):
    client = DyingReplicas()
    server, _ = serve_script([*b"ok", EOS], behind=client.behind(retries, patience_seconds=0.1))
    client.lifetimes = [0] * 9
    client.spare.clear()
    assert refusal(server.chat()) == (503, "replica_lost", None)
    assert len(client.requests) == tries
    client.lifetimes = []
    assert server.chat().status_code == 200


def test_those_that_ran_beside_a_fatal_prompt_are_not_blamed_with_it(serve_script):
    class Shared(DyingReplicas):
        """One replica, which dies with all of its requests if one of them is fatal."""

        held = set()  # noqa: RUF012

        async def generate(self, request):
            self.held.add(entry := (request.id, ord("!") in request.prompt))
            while request.losses < 2 and len(self.held) < 4 and entry in self.held:
                await asyncio.sleep(0.01)  # They all get onto the first two replicas.
            await asyncio.sleep(0.05)
            if any(is_fatal for _, is_fatal in self.held):
                self.held.clear()
            if entry not in self.held:
                raise replica_lost()
            self.held.remove(entry)
            async for output in self.engine.generate(request):
                yield output

    server, _ = serve_script([*b"ok", EOS], behind=Shared().behind(retries=2))
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda text: server.chat(messages=saying(text)), "a!bc")
        assert [reply.status_code for reply in replies] == [200, 500, 200, 200]
