"""The inputs, outputs and resumption of `mercury batch`. A fake model echoes each row's prompt."""

import csv
import datetime
import errno
import gzip
import io
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import parquet

from mercury_engines import MercuryError
from mercury_serve.batch.command import files
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.tables.source import InputLayout
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.requests import ChatRequest
from tests.support.batch_jobs import Echo, answers, job_for
from tests.support.servers import json_lines, run_mercury, write_rows

STORED = Path(__file__).with_name("stored")


CLEAN = 'id,prompt,city\n1,"Où, ""ici""?",Nice\n2,Two; lines,\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n2", "\n\n,,\n2").encode(),
        f"Messages\n{CLEAN}".encode(),
        f"Prompts for May,,\n\n{CLEAN}".encode(),
        'id;prompt;city\n1;"Où, ""ici""?";Nice\n2;"Two; lines";\n'.encode(),
        'id\tprompt\tcity\n1\tOù, "ici"?\tNice\n2\tTwo; lines\n'.encode(),
        CLEAN.replace("prompt", " PROMPT ").encode(),
    ],
    ids=["mark", "utf-16", "cr", "empty rows", "one word", "title", "semicolons", "tabs", "case"],
)
def test_a_csv_file_as_people_save_it_gives_the_clean_files_result(tmp_path, data):
    rows = answers(tmp_path, data)
    assert [(row["id"], row["response"], row["city"]) for row in rows] == [
        ("1", 'Où, "ici"?', "Nice"),
        ("2", "Two; lines", ""),
    ]


def test_in_a_file_of_one_column_commas_are_text(tmp_path):
    assert [row["response"] for row in answers(tmp_path, b'prompt\na, b\n"c\nd"\n')] == [
        "a, b",
        "c\nd",
    ]


def test_a_bad_row_is_an_error_row_and_the_rest_go_on(tmp_path):
    table = b'id,prompt\n1,"open\n2,fine\n3,a,b\n4,caf\n5,\n6,' + b"x" * 3000 + b"\n7,last\n"
    errors = [row["error"] and row["error"][:22] for row in answers(tmp_path, table)]
    assert errors == [
        "line 2: a quote is not",
        None,
        "line 4: the row has 3 ",
        None,
        "line 6: the row has no",
        "line 7: the row is lon",
        None,
    ]
    good = write_rows(tmp_path / "good.jsonl", 2).read_bytes().splitlines()
    lines = [
        good[0],
        b"{",
        b"",
        b"[]",
        good[1].replace(b"/v1/chat", b"/v9"),
        b'{"url": "/v1/completions", "body": {}}',
    ]
    rows = answers(tmp_path, b"\r\n".join(lines), "in.jsonl")
    assert [(row["custom_id"], row["error"] and row["error"]["line"]) for row in rows] == [
        ("r0", None),
        (None, 2),
        (None, 4),
        ("r1", 5),
        (None, 6),
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("in.csv", b"id,prompt\na,x\nb,y\na,z\n", "'a' on line 2 and line 4"),
        ("in.csv", b"id,question\n1,x\n", "--prompt-column"),
        ("in.csv", b"prompt,Prompt\nx,y\n", "two columns"),
        ("in.csv", "prompt\nx\n".encode("utf-16-le"), "byte-order mark"),
        ("in.jsonl", '{"prompt": "x"}\n'.encode("utf-16-be"), "byte-order mark"),
        ("in.csv", gzip.compress(b"prompt\nx\n", mtime=0), "line 1 is not UTF-8 text"),
        ("in.jsonl", b'[\n{"prompt": "x"},\n]', "one JSON array"),
        ("in.jsonl", b"prompt\nx\n", "line 1: the row is not valid JSON"),
        ("in.jsonl", b"", "no row"),
        ("in.parquet", b"prompt\nx\n", "Parquet"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_before_any_work(tmp_path, name, data, cause):
    with pytest.raises(MercuryError, match=cause):
        answers(tmp_path, data, name)
    assert not (tmp_path / "out.jsonl").exists()


def test_cells_of_fields_are_read_as_numbers_lists_and_switches(tmp_path):
    (tmp_path / "in.csv").write_text(
        'text,max_tokens,stop,ignore_eos,order,priority\nx,8.0,1,TRUE,A7,urgent\ny,,"[""a""]",,,\n'
    )
    echo = Echo()
    job_for(
        tmp_path / "in.csv",
        tmp_path / "out.csv",
        prompt_column="Text",
        field_columns=("stop",),
        raw=True,
    ).run(echo)
    assert sorted(echo.asked, key=len) == [
        {"prompt": "y", "stop": ["a"]},
        {"prompt": "x", "max_tokens": 8, "stop": "1", "ignore_eos": True},
    ]


def test_numbers_as_spreadsheets_and_pandas_write_them(tmp_path):
    (tmp_path / "in.csv").write_text("prompt;Top P;max_tokens;min_p\nx;0,5;1.000;1.000\n")
    job_for(tmp_path / "in.csv", tmp_path / "out.csv").run(echo := Echo())
    assert (echo.asked[0]["top_p"], echo.asked[0]["min_p"]) == (0.5, 1)
    with pytest.raises(ApiError, match="max_tokens"):
        ChatRequest.parse({"model": "m"} | echo.asked[0])
    (row,) = answers(tmp_path, b'{"prompt": "x", "score": NaN, "seed": NaN}', "in.jsonl")
    assert (row["response"], row["score"]) == ("x", None)


def test_no_text_becomes_a_formula_and_no_column_is_replaced(tmp_path):
    rows = [{"prompt": "=1+1", "@note": " -cmd", "response": "mine", "count": -5}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job_for(tmp_path / "in.jsonl", tmp_path / "out.csv").run(Echo())
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [
        row[name] for name in ("prompt", "'@note", "response", "count", "mercury_response")
    ] == ["'=1+1", "' -cmd", "mine", "-5", "'=1+1"]


def test_parquet_keeps_its_columns_and_their_types(tmp_path):
    count = 1200
    table = pyarrow.table(
        {
            "prompt": [f"p{i}" if i else None for i in range(count)],
            "day": [datetime.date(2030, 1, 31)] * count,
            "small": pyarrow.array([1] * count, pyarrow.int8()),
            "tags": [["a"]] * count,
        }
    )
    parquet.write_table(table, tmp_path / "in.parquet")
    for name in ("out.parquet", "out.jsonl"):
        job_for(tmp_path / "in.parquet", tmp_path / name).run(Echo())
    written = parquet.read_table(tmp_path / "out.parquet")
    assert written.select(table.column_names).equals(parquet.read_table(tmp_path / "in.parquet"))
    assert written["response"].equals(written["prompt"])
    assert json_lines((tmp_path / "out.jsonl").read_text())[1]["day"] == "2030-01-31"
    job_for(tmp_path / "out.jsonl", tmp_path / "back.parquet").run(Echo())
    assert (
        parquet.read_table(tmp_path / "back.parquet").to_pylist()[1].items()
        >= {"small": 1, "tags": '["a"]'}.items()
    )


def test_rows_with_a_shared_prefix_run_together(tmp_path):
    prompts = [f"{'abc'[i % 3] * 300}{i}" for i in range(30)]
    (tmp_path / "in.csv").write_text("\n".join(["prompt", *prompts]))
    echo = Echo()
    job_for(tmp_path / "in.csv", tmp_path / "out.csv", raw=True).run(echo)
    order = "".join(body["prompt"][0] for body in echo.asked)
    assert all(letter * 10 in order for letter in "abc")


@pytest.fixture(params=["disk", "store"])
def output(request, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RENEW_SECONDS", 0.1)
    return (
        tmp_path / "out.jsonl" if request.param == "disk" else f"memory://{tmp_path.name}/out.jsonl"
    )


def test_a_job_resumes_where_it_stopped_and_then_does_nothing(tmp_path, output):
    job = job_for(write_rows(tmp_path / "in.jsonl", 10), output)
    with pytest.raises(KeyboardInterrupt):
        job.run(Echo(limit=4))
    assert job.output.size is None
    for reused, generated in ((4, 6), (10, 0)):
        counts, _ = job.run(echo := Echo())
        assert (counts["rows_reused"], counts["rows_generated"], len(echo.asked)) == (
            reused,
            generated,
            generated,
        )
        assert counts["prompt_tokens"] == 2 * generated
    assert [row["custom_id"] for row in json_lines(job.output.path.read().decode())] == [
        f"r{i}" for i in range(10)
    ]


def test_a_second_run_on_one_output_is_refused(tmp_path, output, monkeypatch):
    shared = MemoryFileSystem._open

    def private(system, path, mode="rb", **options):
        """The store in memory gives all readers one position in a file, as no real store does."""
        return (
            io.BytesIO(system.cat_file(path))
            if mode == "rb"
            else shared(system, path, mode, **options)
        )

    monkeypatch.setattr(MemoryFileSystem, "_open", private)
    monkeypatch.setattr(files, "RENEW_SECONDS", 0.5)
    job, refused = job_for(write_rows(tmp_path / "in.jsonl", 1), output), []

    def second():
        with pytest.raises(MercuryError, match="another run") as error:
            job.run(Echo())
        refused.append(error)

    def work(assignment, check):
        (thread := threading.Thread(target=second)).start()
        thread.join()
        return Echo()(assignment, check)

    assert job.run(work)[0]["rows_generated"] == len(refused) == 1


def test_the_lease_of_a_killed_run_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RENEW_SECONDS", 0.01)
    StoragePath.of("memory://lease/out.csv.mercury/lock").write(b"gone 7")
    assert (
        job_for(write_rows(tmp_path / "in.jsonl", 1), "memory://lease/out.csv").run(Echo())[0][
            "rows"
        ]
        == 1
    )


@pytest.mark.parametrize("limit", [2, None])
def test_a_changed_model_layout_or_input_is_never_resumed(tmp_path, limit):
    job = job_for(write_rows(tmp_path / "in.jsonl", 5), tmp_path / "out.jsonl")
    with pytest.raises(KeyboardInterrupt):
        job.run(Echo(limit)), job_for(tmp_path / "in.jsonl", tmp_path / "other.jsonl").run(Echo(0))
    for changed, cause in (
        (replace(job, identity={"model": "n"}), "model"),
        (replace(job, layout=InputLayout(raw=True)), "raw"),
    ):
        with pytest.raises(MercuryError, match=f"another {cause};"):
            changed.run(Echo())
    write_rows(tmp_path / "in.jsonl", 5, seed=1)
    with pytest.raises(MercuryError, match="another input"):
        job.run(Echo())
    with pytest.raises(KeyboardInterrupt):
        replace(job, overwrite=True).run(Echo(limit=1))
    assert replace(job, overwrite=True).run(Echo())[0]["rows_generated"] == 4


def test_a_file_that_is_not_ours_is_not_replaced(tmp_path):
    source = write_rows(tmp_path / "in.jsonl", 1)
    (tmp_path / "out.jsonl").write_text("mine")
    for target, cause in (
        (tmp_path / "out.jsonl", "exists"),
        (source, "cannot be the input"),
        (tmp_path / "out.txt", "ends in"),
    ):
        with pytest.raises(MercuryError, match=cause):
            job_for(source, target).run(Echo())
    assert (tmp_path / "out.jsonl").read_text() == "mine"


@pytest.mark.parametrize("writes", [3, 6])
def test_a_full_disk_stops_the_job_which_then_resumes(tmp_path, monkeypatch, writes):
    job, left = job_for(write_rows(tmp_path / "in.jsonl", 5), tmp_path / "out.jsonl"), [writes]

    def fsync(descriptor):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync)
        with pytest.raises(MercuryError, match="the disk is full"):
            job.run(Echo())
    assert not (tmp_path / "out.jsonl").exists()
    assert job.run(Echo())[0]["rows_reused"] == writes - 1


def test_state_of_format_1_is_resumed_and_a_later_format_is_refused(tmp_path):
    folder = shutil.copytree(STORED / "command-1", tmp_path / "job")
    job = job_for(folder / "in.csv", folder / "out.csv")
    counts, _ = job.run(Echo())
    assert (counts["rows_reused"], counts["rows_generated"]) == (2, 1)
    (folder / "out.csv.mercury" / "job.json").write_text('{"format_version": 4}')
    with pytest.raises(MercuryError, match="upgrade"):
        job.run(Echo())


def test_every_request_field_works_in_a_row_of_the_real_command(converted, tmp_path):
    tools = [{"type": "function", "function": {"name": "now"}}]
    rows = [
        {"prompt": "a", "guided_choice": ["yes"], "glossary": None, "stream": True},
        {"prompt": "b", "n": 2, "quality": "instant", "deadline_ms": 600_000},
        {
            "prompt": "c",
            "tools": tools,
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "max_tokens": 99,
        },
        {"prompt": "d", "suffix": "e", "temperature": 0},  # A sample could be the stop token.
        {"prompt": "f", "model": "gpt"},
        {"prompt": "g", "top_p": 7},
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [
        "--model",
        converted,
        "--lite",
        "--precision",
        "fp32",
        "--max-tokens",
        5,
        "--finish-by",
        "1h",
        "--json",
        *(f"--field-column={name}" for name in ("n", "quality", "tools", "suffix", "model")),
        "--field-column=temperature",
    ]
    summary = json.loads(
        run_mercury("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", *flags).stdout
    )
    assert (summary["rows_generated"], summary["rows_failed"], summary["in_time"]) == (4, 2, True)
    chosen, two, called, filled, unknown, wrong = json_lines((tmp_path / "out.jsonl").read_text())
    assert (
        chosen["response"],
        len(two["choices"]),
        called["finish_reason"],
        filled["completion_tokens"],
    ) == ("yes", 2, "tool_calls", 5)
    assert (unknown["error"][:30], wrong["error"][:13]) == (
        "line 5: the row asks for 'gpt'",
        "line 6: top_p",
    )
