"""The jobs over parts that release 0.2.0 of `mercury batch` left behind."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from mercury_engines import MercuryError
from tests.support.batch_jobs import Echo, job_for, mercury

STORED = Path(__file__).parent
FLAGS = [
    *("--model", STORED / "0.1.0" / "converted", "--precision", "fp32", "--lite"),
    *("--template", "{subject}: {body}", "--chat-template", "chat.jinja", "--temperature", 0),
    *("--set", "allowed_token_ids=[97,98,99,100,101,102]", "--set", "ignore_eos=true"),
    *("--part-format", "csv", "--served-model-name", "tiny"),
]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "0.2.0" / "batch", tmp_path / "batch"))


def rows_of(folder):
    with Path(folder, "part-00000.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_an_unfinished_job_over_parts_ends_whole():
    assert "3 of 6 rows to do" in mercury("batch", "in", "unfinished/", *FLAGS).stderr
    rows = rows_of("unfinished")
    assert [(row["day"], row["id"], len(row["response"])) for row in rows] == [
        ("1", "007", 6),
        ("1", "008", 6),
        ("1", "009", 400),
        ("2", "010", 6),
        ("2", "011", 400),
        ("2", "012", 400),
    ]
    # Each long row, which is new, repeats the prompt of a short one, which was stored.
    for short, long in ((0, 2), (1, 4), (3, 5)):
        assert rows[long]["response"].startswith(rows[short]["response"])
        assert rows[long]["prompt_tokens"] == rows[short]["prompt_tokens"]
    assert Path("unfinished/_SUCCESS").exists()


def test_a_finished_folder_is_complete_and_can_be_overwritten():
    command = ("batch", "in", "finished/", *FLAGS)
    assert "already complete" in mercury(*command, "--limit", 2).stderr
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    mercury(*command, "--limit", 2, "--overwrite")
    assert [row["prompt_tokens"] for row in rows_of("finished")] == ["16", "20"]


def test_a_part_that_the_user_added_to_a_finished_folder_is_kept():
    Path("finished/part-00001.csv").write_text("mine")
    with pytest.raises(MercuryError, match=r"part-00001\.csv is not a file as"):
        mercury("batch", "in", "finished/", *FLAGS, "--overwrite")
    assert Path("finished/part-00001.csv").read_text() == "mine"
    assert len(rows_of("finished")) == 2


def test_what_the_old_identity_recorded_still_stops_a_resume():
    Path("other.jinja").write_text("{{ messages }}")
    flags = ["other.jinja" if flag == "chat.jinja" else flag for flag in FLAGS]
    with pytest.raises(MercuryError, match="another chat_template;"):
        mercury("batch", "in", "unfinished/", *flags)


def stopped_by_0_2_0(job, limit):
    """Stops a job after its rows or `limit` of them, and gives it the manifest of format version 2."""

    def work(*given):
        Echo(limit)(*given)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.run(work)
    path = Path(f"{job.output}.mercury/job.json")
    manifest = json.loads(path.read_text()) | {"format_version": 2}
    del manifest["files"], manifest["field_columns"]
    manifest["identity"].pop("quoting", None)
    path.write_text(json.dumps(manifest))


def test_only_a_job_with_all_its_rows_can_have_begun_its_parts():
    Path("in.csv").write_text("prompt\na\nb\n")
    for name, limit in (("late", None), ("early", 1)):
        stopped_by_0_2_0(job_for("in.csv", f"{name}/"), limit)
        Path(name).mkdir()
        Path(name, "part-00000.parquet").write_text("found")
    assert job_for("in.csv", "late/").run(Echo())[0]["rows_reused"] == 2
    with pytest.raises(MercuryError, match="is not a file as"):
        job_for("in.csv", "early/").run(Echo())


def test_a_job_whose_rows_were_merged_is_answered_again():
    texts = ['"Yes" it is', '"No, said one', 'Make it 9"', "Last"]
    Path("in.tsv").write_text("id\tprompt\n" + "".join(f"{len(t)}{t[1]}\t{t}\n" for t in texts))
    stopped_by_0_2_0(job_for("in.tsv", "out.jsonl", quoting="csv"), 1)
    job_for("in.tsv", "out.jsonl").run(Echo())
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)["response"] for line in lines] == texts


@pytest.mark.parametrize(
    "written", [{"format_version": 1}, {"format_version": 2, "is_from_version_1": True}]
)
def test_a_job_from_format_1_keeps_its_field_columns_through_every_resume(written):
    Path("in.csv").write_bytes(b"prompt,temperature,n\na,0.5,7\nb,0.5,7\nc,0.5,7\n\xe9,0.5,7\n")
    job = job_for("in.csv", "out.jsonl", keep_columns=("N",), encoding="cp1252")
    stopped_by_0_2_0(job, 1)
    path = Path("out.jsonl.mercury/job.json")
    manifest = json.loads(path.read_text()) | written
    del manifest["identity"]["encoding"]
    path.write_text(json.dumps(manifest))
    first, second = Echo(1), Echo()
    with pytest.raises(KeyboardInterrupt):
        job.run(first)
    assert job.run(second)[0]["rows_reused"] == 2
    asked = first.asked + second.asked
    assert [(body["temperature"], "n" in body) for body in asked] == [(0.5, False)] * 3
