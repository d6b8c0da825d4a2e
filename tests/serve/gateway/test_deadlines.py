"""Deadlines over HTTP. The model's steps are slowed, and margins are so wide that speed cannot matter."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mercury_serve.protocol.access import digest
from tests.support.servers import events_of, eventually

SCRIPT = b"a" * 400
HOUR = 3_600_000


def denoising(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["denoising"]


@pytest.mark.parametrize("value", [-1, 0, "5", True, [1]])
def test_a_deadline_must_be_a_positive_number(serve_script, value):
    error = serve_script(SCRIPT)[0].chat(deadline_ms=value).json()["error"]
    assert (error["code"], error["param"]) == ("invalid_value", "deadline_ms")


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "1e999", "soon", ""])
def test_a_deadline_must_be_finite_in_the_body_and_in_the_header(serve_script, value):
    server, _ = serve_script(SCRIPT)
    body = '{"model": "tiny", "prompt": "x", "max_tokens": 1'
    in_header = server.http.post(
        "/v1/completions", content=body + "}", headers={"x-deadline-ms": value}
    )
    assert (in_header.status_code, in_header.json()["error"]["param"]) == (400, "x-deadline-ms")
    spelt = {"nan": "NaN", "inf": "Infinity"}.get(value, value)
    assert (
        server.http.post("/v1/completions", content=f'{body}, "deadline_ms": {spelt}}}').status_code
        == 400
    )


def test_the_body_comes_before_the_header_and_that_before_the_default(serve_script):
    server, _ = serve_script(SCRIPT, deadline_ms=0.001)
    body = {"model": "tiny", "prompt": "x", "max_tokens": 2}

    def post(header=None, **fields):
        return server.http.post(
            "/v1/completions", json=body | fields, headers=header and {"x-deadline-ms": header}
        )

    refused = post()
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "deadline_unreachable")
    assert refused.headers["retry-after"] == "1"
    assert denoising(post(str(HOUR)))["deadline_met"] is True
    assert denoising(post("0.001", deadline_ms=HOUR))["steps_by_quality"] == {"high": 2}
    assert server.metric("mercury_deadlines_total", outcome="met") == 2
    assert server.is_idle()


@pytest.mark.parametrize(
    ("fields", "lowest"),
    [
        ({}, "high"),
        ({"min_quality": "low"}, "low"),
        ({"min_quality": "instant"}, "low"),
        ({"min_quality": "high"}, "high"),
        ({"quality": "instant"}, "low"),
        ({"denoising_steps": 32, "min_quality": "instant"}, "custom"),
    ],
)
def test_a_late_request_is_finished_no_lower_than_its_floor_and_says_so(
    serve_script, fields, lowest
):
    server, loop = serve_script(SCRIPT)
    loop.backend.running.clear()  # Its first step ends after its deadline.
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.chat, max_tokens=30, deadline_ms=1500, **fields)
        eventually(lambda: loop.scheduler.running)
        time.sleep(1.5)
        loop.backend.running.set()
    found = denoising(reply.result())
    assert found["deadline_met"] is False
    assert list(found["steps_by_quality"])[-1] == lowest
    assert reply.result().json()["choices"][0]["message"]["content"] == "a" * 30


def test_a_request_whose_time_runs_out_in_the_queue_is_refused_and_counted_as_demand(serve_script):
    server, loop = serve_script(SCRIPT, {"max_sequences": 1, "drafts": 0})
    loop.backend.seconds_per_pass = 0.05
    with server.stream(max_tokens=400) as first:
        late = server.chat(max_tokens=400, deadline_ms=500, stream=True)
        assert (late.status_code, late.json()["error"]["code"]) == (429, "deadline_unreachable")
        assert int(late.headers["retry-after"]) >= 1
        loop.backend.seconds_per_pass = 0
        assert events_of(first)[-1]["denoising"]["deadline_met"] is None
    assert server.metric("mercury_demand") > 0
    assert server.is_idle()


@pytest.mark.parametrize("fields", [{"deadline_ms": 1}, {"ttft_ms": 1}, {"deadline_ms": 1, "n": 3}])
def test_an_idle_server_runs_what_no_retry_could_get_on_time(serve_script, fields):
    server, loop = serve_script(SCRIPT)
    loop.backend.seconds_per_pass = 0.02
    for _ in range(3):
        found = denoising(server.chat(max_tokens=4, **fields))
        assert False in (found["deadline_met"], found["ttft_met"])


@pytest.mark.parametrize(
    ("floor", "fields", "rung"),
    [
        ("high", {"quality": "instant"}, "high"),
        ("high", {"reasoning_effort": "instant"}, "high"),
        ("high", {"min_quality": "instant", "deadline_ms": 1}, "high"),
        ("high", {"denoising_steps": 4}, "high"),
        ("high", {"preset": "chat"}, "high"),
        ("medium", {"quality": "low", "min_quality": "low"}, "medium"),
        ("medium", {"min_quality": "high", "deadline_ms": 1}, "high"),
        ("instant", {"denoising_steps": 4}, "custom"),
    ],
)
def test_no_request_goes_under_its_keys_floor(serve_script, floor, fields, rung):
    keys = [{"name": "bot", "sha256": digest(b"bot"), "min_quality": floor}]
    server, _ = serve_script(SCRIPT, keys=keys)
    server.http.headers["x-api-key"] = "bot"
    assert denoising(server.chat(max_tokens=30, **fields))["tokens_by_quality"] == {rung: 30}


def test_the_model_list_marks_an_uncalibrated_ladder(serve_script):
    (model,) = serve_script(SCRIPT)[0].http.get("/v1/models").json()["data"]
    assert model["ladder"] == {"calibrated": False, "rungs": ["high", "medium", "low"]}


@pytest.mark.parametrize("stream", [False, True])
def test_ttft_and_tpot_are_judged_and_counted_as_goodput(serve_script, stream):
    server, loop = serve_script(SCRIPT, {"drafts": 0}, ttft_ms=HOUR)
    loop.backend.seconds_per_pass = 0.05

    def verdicts(**fields):
        ask = {"max_tokens": 4, **fields}
        found = server.events(**ask)[-1]["denoising"] if stream else denoising(server.chat(**ask))
        return [found[f"{name}_met"] for name in ("deadline", "ttft", "tpot")]

    assert verdicts(tpot_ms=HOUR) == [None, True, True]
    assert verdicts(tpot_ms=0.001) == [None, True, False]
    assert server.chat(ttft_ms=0.001).json()["error"]["code"] == "deadline_unreachable"
    counts = [server.metric("mercury_objectives_total", outcome=each) for each in ("met", "missed")]
    assert counts == [1, 2]
    misses = [
        server.metric("mercury_objective_misses_total", objective=each) for each in ("ttft", "tpot")
    ]
    assert misses == [1, 1]
    assert (server.metric("mercury_inter_token_seconds_count") > 0) == stream
