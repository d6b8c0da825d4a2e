"""The examples, and formats at the fastest rung, against a real server with mercury-mini."""

import ast
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

from benchmarks.formats import SCHEMAS
from mercury_engines.models.sources.source import locate
from tests.support.servers import choice_of, mercury_serve, saying

pytestmark = pytest.mark.default_model

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def server():
    locate("mercury-mini")
    with mercury_serve(None, "--lite", "--threads", "1", MERCURY_SELF_CHECK="false") as (
        endpoint,
        _,
    ):
        yield endpoint


def run(server, name, *arguments):
    command = [sys.executable, EXAMPLES / name, "--url", server.url, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_support_bot_calls_its_tool_and_keeps_to_its_glossary(server):
    called, *said, stats = run(server, "support_bot.py", "--deadline-ms", 600_000).splitlines()
    assert called == "[order_status(1042)]"
    assert said
    assert not {"package", "shipped"} & set(re.findall(r"\w+", " ".join(said)))
    assert stats.endswith("deadline met: True]")


def test_the_editor_fills_the_gap_with_code_that_parses(server):
    completed = run(server, "editor_completion.py", "--deadline-ms", 600_000)
    function = ast.parse(completed).body[1]
    assert "radius" in ast.unparse(function.body[1])


def test_schemas_hold_at_instant_and_a_high_temperature(server):
    def check(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        ask = {"guided_json": schema, "quality": "instant", "temperature": 0.9, "max_tokens": 200}
        answer = choice_of(
            server.chat(model="mercury-mini", messages=saying("I lost my card."), seed=seed, **ask)
        )
        if answer["finish_reason"] != "length":  # A free string may ramble on to the limit.
            jsonschema.validate(json.loads(answer["message"]["content"]), schema)
        return answer["finish_reason"]

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(check, range(10))).count("stop") >= 6


def test_the_batch_job_answers_every_ticket(server):
    status, *lines = run(server, "batch_job.py").splitlines()
    assert status.startswith("completed")
    assert [line.split()[0] for line in lines] == ["T-1", "T-2", "T-3"]
    assert {line.split()[1] for line in lines} <= {"card", "refund", "password"}
