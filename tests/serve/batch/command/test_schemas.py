"""An answer that breaks its JSON schema never passes as a success in a batch."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest

from mercury_serve import LLM, GenerationStage
from mercury_serve.offline.task import RowTask
from tests.serve.batch.command.test_fields import QUICK, batch  # noqa: F401
from tests.stored.test_batch_jobs import stopped_by_0_2_0
from tests.support.batch_jobs import Echo, job_for
from tests.support.checkpoints import EOS
from tests.support.servers import HELLO, eventually, json_lines

TWO_CARDS = {"type": "array", "items": {"const": "card"}, "minItems": 2, "maxItems": 2}
IMPOSSIBLE = TWO_CARDS | {"uniqueItems": True}


def form(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}


@pytest.mark.parametrize("schema", [IMPOSSIBLE, {"name": "cards", "schema": IMPOSSIBLE}])
def test_the_command_fails_the_row(batch, schema):  # noqa: F811
    Path("schema.json").write_text(json.dumps(schema))
    rows = [
        {"prompt": "x"},
        {"prompt": "x", "max_tokens": 3},
        {"prompt": "x", "response_format": {"type": "text"}},
    ]
    (broken, cut, escaping), _ = batch(rows, "--json-schema", "schema.json", status=3)
    assert (broken["response"], broken["error"][:18]) == (None, "line 1: the answer")
    assert "unique" in broken["error"]
    assert "token limit" in cut["error"]
    assert "cannot be combined with the job's JSON schema" in escaping["error"]


def test_the_stage_fails_the_row_and_the_library_marks_the_answer(llama):
    stage = GenerationStage(llama, json_schema=IMPOSSIBLE, settings=QUICK)
    assert "unique" in stage(pyarrow.table({"prompt": ["x"]}))["error"][0].as_py()
    with LLM(llama, **QUICK) as llm:
        params = [{"response_format": form(schema)} for schema in (IMPOSSIBLE, TWO_CARDS)]
        broken, sound = (each.outputs[0] for each in llm.chat([HELLO] * 2, params))
    assert json.loads(broken.text) == json.loads(sound.text) == ["card", "card"]
    assert ("unique" in broken.schema_error, sound.schema_error) == (True, None)


def test_a_servers_job_puts_the_row_in_its_error_file(serve_script, tmp_path):
    server, _ = serve_script([*b'["card","card"]', EOS], batch_store=str(tmp_path / "store"))
    bodies = {
        "sound": {"response_format": form(TWO_CARDS)},
        "broken": {"response_format": form(IMPOSSIBLE)},
        "cut": {"response_format": form(TWO_CARDS, strict=True), "max_tokens": 3},
        "stopped": {"guided_json": TWO_CARDS, "stop": ","},
        "number": {"guided_json": {"type": "integer", "minimum": 1000}, "max_tokens": 2},
        "prose": {"max_tokens": 3},
    }
    url, client = "/v1/chat/completions", server.openai
    rows = (
        {"custom_id": name, "url": url, "body": {"model": "tiny", "messages": HELLO, **body}}
        for name, body in bodies.items()
    )
    file = client.files.create(file="\n".join(map(json.dumps, rows)).encode(), purpose="batch")
    job = client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    eventually(lambda: client.batches.retrieve(job.id).status == "completed")
    job = client.batches.retrieve(job.id)
    done, failed = (
        json_lines(client.files.content(each).text)
        for each in (job.output_file_id, job.error_file_id)
    )
    assert [row["custom_id"] for row in done] == ["sound", "prose"]
    assert {row["custom_id"]: row["error"]["code"] for row in failed} == {
        "broken": "schema_violation",
        "cut": "incomplete_json",
        "stopped": "schema_violation",
        "number": "incomplete_json",
    }
    kept = failed[0]["response"]["body"]["answer"]
    assert kept["choices"][0]["message"]["content"] == '["card","card"]'


def test_a_broken_answer_in_the_journal_of_0_2_0_is_not_reused(tmp_path):
    (tmp_path / "in.tsv").write_text("id\tprompt\na\t[1, 1]\nb\t[1, 2]\n")
    job = job_for(tmp_path / "in.tsv", tmp_path / "out.jsonl", raw=True)
    stopped_by_0_2_0(job := replace(job, task=RowTask(schema={"uniqueItems": True})), None)
    job.run(model := Echo())
    assert model.asked == [{"prompt": "[1, 1]"}]
