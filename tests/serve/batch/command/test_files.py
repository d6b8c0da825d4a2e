"""Input files as spreadsheets and pandas write them, including damaged ones."""

import contextlib
import csv
import datetime
import io
import json
from dataclasses import replace

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from mercury_engines import MercuryError
from mercury_serve.cli.main import app
from mercury_serve.offline.rows import Outcome
from mercury_serve.protocol.errors import internal_error
from tests.support.batch_jobs import Echo, answers, job_for
from tests.support.servers import json_lines, run_mercury

ORDERS = b"id,order,priority,temperature,model,n,max_tokens,prompt\n1,A-1042,high,-18,T2,4,3,Where is it?\n"
TURNS = [{"role": "system", "content": 'Say "oui"'}, {"role": "user", "content": "It's late"}]


def asked(tmp_path, data, name="in.csv", **layout):
    (tmp_path / name).write_bytes(data)
    job_for(tmp_path / name, tmp_path / f"out{len([*tmp_path.iterdir()])}.jsonl", **layout).run(
        model := Echo()
    )
    return model.asked


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def test_a_column_named_by_an_everyday_word_is_data_unless_it_is_flagged(tmp_path):
    assert asked(tmp_path, ORDERS)[0].keys() == {"messages", "max_tokens"}
    assert asked(tmp_path, ORDERS, field_columns=("N",))[0]["n"] == 4
    with pytest.raises(MercuryError, match="no such field"):
        asked(tmp_path, ORDERS, field_columns=("id",))


@pytest.mark.parametrize("column", ["messages", "prompt"])
def test_a_list_of_messages_as_pandas_writes_it_is_read_as_one(tmp_path, column):
    table = pd.DataFrame({column: [TURNS, "[urgent] help", "42"]}).to_csv().encode()
    turns = [row["messages"] for row in asked(tmp_path, table)]
    assert TURNS in turns
    assert {each[0]["content"] for each in turns if each != TURNS} == {"[urgent] help", "42"}
    as_numpy_prints = f'{column}\n"[{TURNS[1]} {TURNS[1]}]"\nfine\n'.replace('"It\'s late"', "'a'")
    assert "neither JSON nor Python" in answers(tmp_path, as_numpy_prints.encode())[0]["error"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", "id;prompt\n1;Hi\n2;Où ?\n"),
        ("in.jsonl", '\n{"prompt": "Hi"}\n{"prompt": "Où ?"}\n'),
    ],
)
def test_another_encoding_is_one_message_before_any_work(tmp_path, name, text):
    with pytest.raises(MercuryError, match=rf"{name}: line 3 is not UTF-8.*--encoding"):
        answers(tmp_path, text.encode("cp1252"), name)
    assert not (tmp_path / "out.jsonl").exists()
    for encoding in ("cp1252", "utf-16-le", "utf-8"):
        assert (
            answers(tmp_path, text.encode(encoding), name, encoding=encoding)[1]["response"]
            == "Où ?"
        )


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_the_line_that_is_not_utf_8_is_named_however_far_down_it_is(tmp_path, ending):
    lines = [b"prompt", *(b"Question %d" % number for number in range(3000)), b"\xe9", b"Last"]
    with pytest.raises(MercuryError, match="line 3002 is not UTF-8"):
        answers(tmp_path, ending.join(lines))


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_half_of_a_surrogate_pair_is_not_text(tmp_path, name):
    with pytest.raises(MercuryError, match="line 2 is not UTF-7 text"):
        answers(tmp_path, b"prompt\na+2AA-b\n", name, encoding="utf-7")


def test_a_number_written_as_text_is_read_in_json_lines_too(tmp_path):
    row = {"prompt": "a", "max_tokens": "3", "top_p": "0.5", "ignore_eos": "TRUE"}
    (body,) = asked(tmp_path, json.dumps(row).encode(), "in.jsonl")
    assert (body["max_tokens"], body["top_p"], body["ignore_eos"]) == (3, 0.5, True)


@pytest.mark.parametrize(
    "line", ["batch a b --prompt-column x --prompt-column=y", "serve --port 1 --port 2"]
)
def test_an_option_given_twice_is_a_usage_error(line):
    result = CliRunner().invoke(app, line)
    assert (result.exit_code, "given twice" in result.output) == (2, True)


def test_a_workbook_is_read_under_its_title_and_written_with_its_types(tmp_path):
    day, long = datetime.datetime(2030, 1, 31, 6), "é" * 40_000
    rows = [
        ["Tickets"],
        [],
        ["id", " Prompt ", "when", "max_tokens"],
        [1, "@all", day, 3],
        [],
        [2, 42],
    ]
    (tmp_path / "in.xlsx").write_bytes(workbook(Notes=[["Read me"]], May=rows))
    job_for(tmp_path / "in.xlsx", tmp_path / "out.xlsx").run(model := Echo())
    assert {body.get("max_tokens") for body in model.asked} == {3, None}
    found = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)
    assert [row[:5] for row in found] == [
        ("id", "Prompt", "when", "max_tokens", "response"),
        (1, "@all", day, 3, "@all"),
        (2, "42", None, None, "42"),
    ]

    texts = ["=1+1", "bell\x07 _x0041_\r\n", long]
    (tmp_path / "in.parquet").write_bytes(
        pd.DataFrame({"prompt": texts, "big": [2**60] * 3}).to_parquet()
    )
    job_for(tmp_path / "in.parquet", tmp_path / "texts.xlsx").run(Echo())
    first, continued = openpyxl.load_workbook(tmp_path / "texts.xlsx").worksheets
    assert [(cell.value, cell.data_type) for cell in first[2][:2]] == [
        ("=1+1", "s"),
        (str(2**60), "s"),
    ]
    assert first["C4"].value + "".join(text for at, text in continued.values if at == "C4") == long
    assert [
        row["prompt"]
        for row in answers(tmp_path, (tmp_path / "texts.xlsx").read_bytes(), "again.xlsx")[:2]
    ] == texts[:2]


def test_an_ambiguous_or_damaged_workbook_is_refused_with_the_cause(tmp_path):
    two = workbook(May=[["prompt"], ["a"]], June=[["prompt"], ["b"]])
    with pytest.raises(MercuryError, match=r"\(May, June\); choose one with --sheet"):
        answers(tmp_path, two, "in.xlsx")
    assert answers(tmp_path, two, "in.xlsx", sheet="June")[0]["response"] == "b"
    with pytest.raises(MercuryError, match=r"cannot be read as an \.xlsx"):
        answers(tmp_path, two[:-99], "in.xlsx")


def test_running_again_retries_only_the_rows_that_failed_through_no_fault_of_theirs(
    tmp_path, monkeypatch
):
    (tmp_path / "in.csv").write_text("id,prompt\n1,a\n2,\n3,unlucky\n")
    job, encode = job_for(tmp_path / "in.csv", tmp_path / "out.jsonl"), Outcome.encode
    with monkeypatch.context() as patch:
        patch.setattr(
            Outcome,
            "encode",
            lambda o: encode(Outcome.of(internal_error()) if "unlucky" in str(o) else o),
        )
        assert job.run(Echo())[0]["rows_failed"] == 2
    assert job.run(model := Echo())[0]["rows_failed"] == 1
    assert len(model.asked) == 1
    assert [row["response"] for row in json_lines((tmp_path / "out.jsonl").read_text())] == [
        "a",
        None,
        "unlucky",
    ]
    assert job.run(Echo(limit=0))[1] is None


def test_failed_rows_have_an_exit_status_and_no_price_gives_no_cost(llama, tmp_path):
    (tmp_path / "in.csv").write_bytes(ORDERS + b"2,,,,,,0,Why?\n")
    done = run_mercury(
        "batch", tmp_path / "in.csv", tmp_path / "out.csv", "--model", llama, "--lite", "--json"
    )
    summary = json.loads(done.stdout)
    assert (
        done.returncode,
        summary["rows_generated"],
        summary["rows_failed"],
        summary["cost"],
    ) == (3, 1, 1, None)
    assert "These columns are data: model, n, order, temperature" in done.stderr


FEWER_EXAMPLES = settings(
    max_examples=settings.default.max_examples // 2,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
TEXTS = st.text(st.characters(codec="utf-8"), min_size=1, max_size=30).filter(str.strip)


@FEWER_EXAMPLES
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_comes_through_a_table_and_a_workbook_as_it_is(
    tmp_path, texts, separator, encoding
):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("id", "prompt"), *enumerate(texts)])
    assert [
        row["response"] for row in answers(tmp_path, table.getvalue().encode(encoding))
    ] == texts
    replace(job_for(tmp_path / "in.csv", tmp_path / "out.xlsx"), overwrite=True).run(Echo())
    assert [
        row["response"]
        for row in answers(tmp_path, (tmp_path / "out.xlsx").read_bytes(), "in.xlsx")
    ] == texts


@FEWER_EXAMPLES
@given(
    name=st.sampled_from(["in.csv", "in.jsonl", "in.xlsx", "in.parquet"]),
    cuts=st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 9),
            st.binary(max_size=9)
            | st.sampled_from([b'"', b"\n", b"[" * 999, b"\\ud800", b"1e999"]),
        ),
        max_size=4,
    ),
)
def test_a_damaged_file_gives_rows_or_a_message_and_never_a_crash(tmp_path, name, cuts):
    table = pd.DataFrame({"id": [1, 2], "messages": [str(TURNS), "b"], "max_tokens": [3, 4]})
    data = {
        "in.csv": table.to_csv().encode(),
        "in.jsonl": table.to_json(orient="records", lines=True).encode(),
        "in.xlsx": workbook(Rows=[[*table.columns], *table.to_numpy().tolist()]),
        "in.parquet": table.to_parquet(),
    }[name]
    for share, size, inserted in cuts:
        at = int(share * len(data))
        data = data[:at] + inserted + data[at + size :]
    with contextlib.suppress(MercuryError):
        rows = answers(tmp_path, data, name)
        assert all(bool(row["error"]) == (row["finish_reason"] is None) for row in rows)
