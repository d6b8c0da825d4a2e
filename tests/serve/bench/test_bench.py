import asyncio
import json

import pytest
from typer.testing import CliRunner

from mercury_serve.bench.client import ServerError, connect
from mercury_serve.bench.load import (
    BenchRequest,
    Burst,
    RequestTiming,
    arrival_times,
    at_concurrency,
    on_schedule,
    timed_request,
)
from mercury_serve.bench.report import is_looping, summarise
from mercury_serve.cli.main import app
from mercury_serve.protocol.objectives import Objectives
from mercury_serve.text.datasets import PromptRow
from tests.support.checkpoints import EOS


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments), "--json"])


@pytest.mark.parametrize("shape", [("--concurrency", 3), ("--rate", 200)])
def test_the_report_counts_what_the_server_made(serve_script, shape):
    server, _ = serve_script([*b"It is Paris.", EOS], api_key="k")
    report = json.loads(
        bench(f"{server.url}/v1/", "--requests", 6, "--api-key", "k", *shape).stdout
    )
    assert (report["model"], report["succeeded"], report["completion_tokens"]) == ("tiny", 6, 78)
    assert report["tokens_per_step"]["all"] == 4.333
    assert 0 < report["first_token_ms"]["p50"] <= report["whole_answer_ms"]["p50"]


def test_refusals_are_counted_and_fail_the_command(serve_script):
    server, _ = serve_script([EOS])
    result = bench(server.url, "--requests", 2, "--model", "other")
    assert (result.exit_code, json.loads(result.stdout)["failed"]) == (1, {"404": 2})
    assert "does not exist" in result.stderr


@pytest.mark.parametrize(
    ("run", "peak"),
    [
        (lambda send: at_concurrency(send, range(9), 3), 3),
        (lambda send: on_schedule(send, range(9), [0.001] * 9), 9),
    ],
)
def test_concurrency_waits_for_answers_and_a_rate_does_not(run, peak):
    active, peaks, full = set(), [], asyncio.Event()

    async def send(row, due):
        active.add(row)
        peaks.append(len(active))
        if len(active) == peak:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        active.remove(row)
        return row

    assert sorted(asyncio.run(run(send))) == list(range(9))
    assert max(peaks) == peak


def test_arrivals_have_the_rate_asked_for():
    assert arrival_times(4000, rate=8, seed=1)[-1] == pytest.approx(500, rel=0.05)


def test_a_burst_multiplies_the_rate_for_its_seconds():
    times = arrival_times(9000, 100, 1, Burst(4, 10, 15))
    counts = [sum(start <= t < start + 5 for t in times) for start in (5, 10, 20, 25)]
    assert counts == pytest.approx([500, 2000, 2000, 500], rel=0.1)


def test_a_trace_is_replayed_with_its_lengths_and_deadlines_are_counted(serve_script, tmp_path):
    server, _ = serve_script(b"a")
    (tmp_path / "t.csv").write_text(
        "time,prompt_tokens,output_tokens\n0,10,5\n50,9000,7\n99,20,9000\n"
    )
    replay = [server.url, "--trace", tmp_path / "t.csv", "--speed", 1000, "--warmup", 0]
    report = json.loads(bench(*replay, "--deadline-ms", 3.6e6, "--quality", "low").stdout)
    assert report["completion_tokens"] == 5 + 7 + 492  # The context holds 512.
    assert server.metric("mercury_tokens_total", kind="prompt") == 10 + 505 + 20
    assert (report["deadlines"]["on_time"], list(report["steps_by_quality"])) == (1, ["low"])
    missed = json.loads(bench(*replay, "--deadline-ms", 0.001).stdout)["deadlines"]
    assert (missed["on_time"], missed["refused"]) == (0, 3)


def test_looping_answers_and_failures_are_kept_apart():
    loop = "I am sorry for that. " * 5
    prose = "Open the app, then open the card and choose to freeze it."
    assert (is_looping(loop), is_looping(prose), is_looping("")) == (True, False, False)
    timings = [
        RequestTiming(0.1, 1, loop, 40, 10),
        RequestTiming(0.3, 3, prose, 20, 10),
        RequestTiming(9, 9, "cut", 5, error=ServerError("stream", "")),
    ]
    report = summarise(timings, seconds=4)
    assert report["tokens_per_step"] == {
        "all": 3,
        "not_looping": 2,
        "looping": 4,
        "looping_answers": 1,
    }
    assert (report["tokens_per_second"], report["failed"]) == (15, {"stream": 1})
    assert report["first_token_ms"] == {"p50": 200, "p90": 280, "p99": 298}


def test_goodput_counts_only_the_requests_that_met_every_objective():
    timings = [
        RequestTiming(0.1, 1.1, "a", 11, gaps=[0.5, 0.5]),
        RequestTiming(0.9, 1.0, "slow to start", 11),
        RequestTiming(0.1, 3.1, "slow to write", 11),
        RequestTiming(error=ServerError("429", "")),
    ]
    report = summarise(timings, 2, Objectives(ttft=0.5, tpot=0.2))
    assert report["objectives"] == {
        "goodput": 0.5,
        "share_met": 0.25,
        "missed_ttft": 1,
        "missed_tpot": 1,
    }
    assert (report["inter_token_ms"]["p50"], report["time_per_token_ms"]["p50"]) == (500, 100)


def test_no_speed_is_claimed_for_a_server_that_reports_no_usage():
    assert summarise([RequestTiming(0.1, 1, "text")], seconds=1)["tokens_per_second"] is None


@pytest.mark.parametrize(("answers", "failed"), [(True, []), (False, ["connection"] * 3)])
def test_only_a_closed_keep_alive_connection_is_retried(answers, failed):
    event = b'data: {"choices": [{"text": "a", "finish_reason": "stop"}]}\n\n'

    async def once(reader, writer):
        await reader.readuntil(b"}}")
        if answers:
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(event), event))
            await reader.read(1)
        writer.close()

    async def run():
        async with await asyncio.start_server(once, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with connect(url, None, 30) as client:
                return [
                    await timed_request(client, BenchRequest(PromptRow(text="?"), {}), 0)
                    for _ in range(3)
                ]

    assert [timing.error.kind for timing in asyncio.run(run()) if timing.error] == failed
