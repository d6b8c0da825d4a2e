import asyncio
import json

import pytest
from typer.testing import CliRunner

from mercury_serve.bench.client import ServerError
from mercury_serve.bench.load import Sample, arrival_times, at_concurrency, at_rate
from mercury_serve.bench.report import is_looping, summarise
from mercury_serve.cli.main import app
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
    ("run", "most"),
    [
        (lambda send: at_concurrency(send, range(9), 3), 3),
        (lambda send: at_rate(send, range(9), 1000, 0), 9),
    ],
)
def test_concurrency_waits_for_answers_and_a_rate_does_not(run, most):
    active, peaks, full = set(), [], asyncio.Event()

    async def send(row, due):
        active.add(row)
        peaks.append(len(active))
        if len(active) == most:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        active.remove(row)
        return row

    assert sorted(asyncio.run(run(send))) == list(range(9))
    assert max(peaks) == most


def test_arrivals_have_the_rate_asked_for():
    assert arrival_times(4000, rate=8, seed=1)[-1] == pytest.approx(500, rel=0.05)


def test_looping_answers_and_failures_are_kept_apart():
    loop, prose = (
        "I am sorry for that. " * 5,
        "Open the app, then open the card and choose to freeze it.",
    )
    assert (is_looping(loop), is_looping(prose), is_looping("")) == (True, False, False)
    samples = [
        Sample(0.1, 1, loop, 40, 10),
        Sample(0.3, 3, prose, 20, 10),
        Sample(9, 9, "cut", 5, error=ServerError("stream", "")),
    ]
    report = summarise(samples, seconds=4)
    assert report["tokens_per_step"] == {
        "all": 3,
        "not_looping": 2,
        "looping": 4,
        "looping_answers": 1,
    }
    assert (report["tokens_per_second"], report["failed"]) == (15, {"stream": 1})
    assert report["first_token_ms"] == {"p50": 200, "p90": 280, "p99": 298}


def test_no_speed_is_claimed_for_a_server_that_reports_no_usage():
    assert summarise([Sample(0.1, 1, "text")], seconds=1)["tokens_per_second"] is None
