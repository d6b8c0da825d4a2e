"""Replicas that die under a request, played by workers whose answers break off."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from mercury_serve.gateway.failover import Failover
from mercury_serve.protocol.errors import replica_lost
from tests.support.checkpoints import EOS
from tests.support.servers import choice_of, eventually, joined, refusal, saying


class Mortal:
    """A fleet whose replicas each die after some tokens. The one after `lives` survives."""

    def __init__(self):
        self.lives, self.jobs, self.outcomes = [], [], []
        self.spare = threading.Event()
        self.spare.set()

    def behind(self, retries=10, patience_seconds=60):
        def wrap(worker):
            self.worker = worker
            return Failover(self, retries, patience_seconds, self.outcomes.append)

        return wrap

    async def generate(self, job):
        self.jobs.append(job)
        life = self.lives[job.losses] if job.losses < len(self.lives) else None
        sent = 0
        async with aclosing(self.worker.generate(job)) as deltas:
            async for delta in deltas:
                if life is not None and (sent >= life or delta.finish_reason):
                    raise replica_lost()
                sent += len(delta.tokens)
                yield delta

    async def is_ready(self):
        return True

    async def stats(self):
        return await self.worker.stats() * (2 if self.spare.is_set() else 1)

    async def num_wanted(self):
        return 2


def in_step(loop):
    """Slow enough that each step's tokens reach the fleet on their own."""
    forward, pause = loop.backend.forward, threading.Event()
    loop.backend.forward = lambda spans: pause.wait(0.003) or forward(spans)


def scores(events):
    return [
        score
        for event in events
        for choice in event["choices"]
        for score in (choice.get("logprobs") or {}).get("content", ())
    ]


@pytest.mark.parametrize(
    ("name", "method"),
    [("llada", "masked"), ("sdar", "block"), ("gemma", "uniform"), ("converted", "verify")],
)
def test_a_moved_stream_equals_an_undisturbed_one(serve, name, method):
    fleet = Mortal()
    server, engine = serve(name, fleet.behind(), method=method)
    pace = {"denoising_steps": 8} if method == "uniform" else {}  # Its own is slow.
    in_step(engine.loop)
    for fields in (
        {"temperature": 0, "ignore_eos": True, **pace},
        {"ignore_eos": True, "logprobs": True, "frequency_penalty": 1.0, **pace},
        {"ignore_eos": True, "quality": "instant"},
        {"guided_regex": "[a-zé]{12}!", **pace},
    ):
        ask = {"max_tokens": 72, "seed": 5, "stream_options": {"include_usage": True}} | fields
        fleet.lives = []
        calm = server.events(**ask)
        fleet.lives, fleet.jobs = [0, 3, 1], []
        moved = server.events(**ask)
        assert [job.losses for job in fleet.jobs] == [0, 1, 2, 3]
        assert fleet.jobs[1].resume is None
        assert fleet.jobs[-1].resume.tokens
        assert joined(moved) == joined(calm), fields
        assert moved[-1]["usage"]["completion_tokens"] == calm[-1]["usage"]["completion_tokens"]
        assert [s["bytes"] for s in scores(moved)] == [s["bytes"] for s in scores(calm)]
        assert [s["logprob"] for s in scores(moved)] == pytest.approx(
            [s["logprob"] for s in scores(calm)], abs=1e-3
        )
    eventually(server.is_idle)


def test_a_request_without_a_seed_goes_on_with_the_one_it_was_given(serve):
    fleet = Mortal()
    server, engine = serve("converted", fleet.behind())
    in_step(engine.loop)
    fleet.lives = [5]
    moved = joined(server.events(max_tokens=40, ignore_eos=True))
    fleet.lives = []
    seed = fleet.jobs[1].resume.seed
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
    fleet, tokens = Mortal(), [*script.encode(), EOS]
    server, loop = serve_script(tokens, {"drafts": 0}, behind=fleet.behind())
    in_step(loop)
    for life in range(len(tokens)):
        fleet.lives = [life]
        assert joined(server.events(**fields)) == (expected or script), life
    assert fleet.outcomes == ["moved"] * len(tokens)


def test_a_request_that_has_begun_is_finished_though_its_deadline_passed_in_the_move(serve_script):
    fleet = Mortal()
    server, loop = serve_script([*b"late but whole", EOS], {"drafts": 0}, behind=fleet.behind())
    in_step(loop)
    fleet.lives = [2, 2]
    fleet.spare.clear()
    threading.Timer(2.5, fleet.spare.set).start()
    events = server.events(deadline_ms=2000)
    assert (joined(events), events[-1]["denoising"]["deadline_met"]) == ("late but whole", False)


def test_a_prompt_that_kills_replicas_takes_a_bounded_number_and_never_the_last(serve_script):
    fleet = Mortal()
    server, _ = serve_script([*b"ok", EOS], behind=fleet.behind(retries=2))
    fleet.lives = [0] * 9
    fleet.spare.clear()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.chat)
        eventually(lambda: fleet.outcomes == ["moved", "moved"])
        assert (server.health(), len(fleet.jobs)) == (200, 2)
        fleet.spare.set()
        assert refusal(answer.result()) == (500, "request_quarantined", None)
    assert refusal(server.chat()) == (500, "request_quarantined", None)
    assert (len(fleet.jobs), fleet.outcomes) == (3, ["moved", "moved", "given_up"])
    fleet.lives = []
    assert choice_of(server.chat(messages=saying("Another")))["message"]["content"] == "ok"


@pytest.mark.parametrize(("retries", "tries"), [(0, 1), (2, 2)])
def test_with_no_retries_or_no_replica_to_spare_the_loss_is_told(serve_script, retries, tries):
    fleet = Mortal()
    server, _ = serve_script([*b"ok", EOS], behind=fleet.behind(retries, patience_seconds=0.1))
    fleet.lives = [0] * 9
    fleet.spare.clear()
    assert refusal(server.chat()) == (503, "replica_lost", None)
    assert len(fleet.jobs) == tries
    fleet.lives = []
    assert server.chat().status_code == 200


def test_those_that_ran_beside_a_fatal_prompt_are_not_blamed_with_it(serve_script):
    class Shared(Mortal):
        """One replica, which dies with all that it holds if one of them is fatal."""

        held = set()  # noqa: RUF012

        async def generate(self, job):
            self.held.add(entry := (job.id, ord("!") in job.prompt))
            while job.losses < 2 and len(self.held) < 4 and entry in self.held:
                await asyncio.sleep(0.01)  # They all get onto the first two replicas.
            await asyncio.sleep(0.05)
            if any(is_fatal for _, is_fatal in self.held):
                self.held.clear()
            if entry not in self.held:
                raise replica_lost()
            self.held.remove(entry)
            async for delta in self.worker.generate(job):
                yield delta

    server, _ = serve_script([*b"ok", EOS], behind=Shared().behind(retries=2))
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda text: server.chat(messages=saying(text)), "a!bc")
        assert [reply.status_code for reply in replies] == [200, 500, 200, 200]
