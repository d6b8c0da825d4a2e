"""`mercury batch` as a process, killed at random points."""

import json
import random
import signal
import subprocess
import sys

import pytest

from tests.support.batch_runs import advance, journal_of, start_batch
from tests.support.servers import json_lines, loopback_only, run_mercury, write_rows

ENDLESS = {"max_tokens": 24, "ignore_eos": True}


def assert_each_row_answered_once(output, rows, before):
    lines = json_lines(output.read_text())
    assert [line["custom_id"] for line in lines] == [f"r{i}" for i in range(rows)]
    assert len({number for number, _, _ in before}) == len(before)
    assert all(
        lines[number - 1]["response"]["body"]["id"] == answer for number, answer, _ in before
    )


@pytest.mark.ray
@pytest.mark.slow
def test_on_ray_the_pool_grows_and_a_lost_worker_node_and_driver_lose_no_row(llama, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", 1500, **ENDLESS), tmp_path / "out.jsonl"
    with loopback_only():
        command = [sys.executable, "-m", "tests.support.batch_runs", llama, source, output]
        seen = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert_each_row_answered_once(output, 1500, seen["before"])
    counts = [seen["summary"][f"rows_{name}"] for name in ("reused", "generated", "failed")]
    assert counts == [len(seen["before"]), 1500 - len(seen["before"]), 0]


@pytest.mark.slow
def test_lite_runs_exclude_each_other_and_resume_after_any_signal(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("MERCURY_MAX_SEQUENCES", "4")
    source, output = write_rows(tmp_path / "in.jsonl", 400, **ENDLESS), tmp_path / "out.jsonl"
    arguments = (source, output, "--model", llama, "--lite")
    for number in random.sample([signal.SIGKILL, signal.SIGTERM], 2):
        run = start_batch(*arguments)
        advance(run, output, 20)
        if number == signal.SIGKILL:
            run.suspend()
            assert "another run is writing" in run_mercury("batch", *arguments).stderr
        run.send_signal(number)
        assert run.wait() != 0
        assert not output.exists()
    before = journal_of(output)
    summary = json.loads(start_batch(*arguments, "--price", 3600).communicate()[0])
    assert (summary["rows_reused"], summary["tokens"] > 0) == (len(before), True)
    assert summary["cost"] == pytest.approx(summary["worker_seconds"], abs=0.01)
    assert_each_row_answered_once(output, 400, before)
