"""A batch job in this process, whose model answers each row with its request."""

from dataclasses import replace

from typer.testing import CliRunner

from mercury_serve.batch.command.coordinator import Coordinator, FinishedRow
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.identity import identity_of
from mercury_serve.batch.command.job import BatchJob
from mercury_serve.batch.command.output import Output
from mercury_serve.batch.command.planner import JobGoal
from mercury_serve.batch.command.tables.source import InputLayout
from mercury_serve.cli.main import app
from mercury_serve.offline.rows import Outcome
from mercury_serve.text.model_text import ModelText
from tests.support.servers import json_lines


class Echo:
    def __init__(self, limit=None):
        self.asked, self._limit = [], limit

    def __call__(self, assignment, check):
        coordinator = Coordinator(assignment)
        for number, request in coordinator.missing(0, assignment.rows):
            if len(self.asked) == self._limit:
                raise KeyboardInterrupt
            self.asked.append(request.body)
            text = request.body.get("prompt") or request.body["messages"][-1].get("content")
            choice = {"text": text, "finish_reason": "stop", "logprobs": None}
            body = {
                "id": f"cmpl-{number}",
                "choices": [choice],
                "denoising": {"steps_by_quality": {"high": 1}},
                "usage": {"prompt_tokens": 2, "completion_tokens": 1},
            }
            coordinator.report(
                "w", [FinishedRow(number, "high", Outcome(200, body).encode())], 0, {}
            )
        return coordinator.status()


def job_for(source, output, settings=None, **layout):
    """With `settings`, the job has the identity that the command would give it."""
    identity = identity_of(settings, ModelText.load(settings)) if settings else {"model": "m"}
    return BatchJob(
        input=StoragePath.of(str(source)),
        output=Output.of(str(output)),
        layout=InputLayout(**layout),
        max_row_length=2000,
        identity=identity,
        goal=JobGoal(),
        note=lambda message: None,
    )


def answers(tmp_path, data, name="in.csv", **layout):
    (tmp_path / name).write_bytes(data)
    replace(job_for(tmp_path / name, tmp_path / "out.jsonl", **layout), overwrite=True).run(Echo())
    return json_lines((tmp_path / "out.jsonl").read_text())


def mercury(*arguments, status=0):
    """Runs the real command in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
