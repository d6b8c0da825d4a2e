"""The jobs over parts that release 0.2.0 of `mercury batch` left behind."""

import csv
import shutil
from pathlib import Path

import pytest

from tests.support.batch_jobs import mercury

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
    mercury(*command, "--limit", 1, "--overwrite")
    assert [row["id"] for row in rows_of("finished")] == ["007"]
