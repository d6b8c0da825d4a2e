"""The user's own columns reach the output with their types and their text."""

import csv
import datetime
import json
from dataclasses import replace
from decimal import Decimal

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from mercury_engines import MercuryError
from mercury_serve.offline.columns import AnswerColumns
from mercury_serve.offline.rows import Outcome
from mercury_serve.offline.task import RowTask
from tests.serve.batch.command.test_files import workbook
from tests.serve.batch.command.test_tables import folder_of
from tests.support.batch_jobs import Echo, answers, job_for

DAY, MOMENT = datetime.date(2030, 1, 2), datetime.datetime(2030, 1, 2, 6, 30)


def written(tmp_path, parts, suffix):
    job_for(folder_of(tmp_path, parts), output := tmp_path / f"out{suffix}").run(Echo())
    return output


def column(tmp_path, parts):
    found = parquet.read_table(written(tmp_path, parts, ".parquet"))["x"]
    return str(found.type), found.to_pylist()


def sheet_of(values):
    return workbook(Rows=[["prompt", "x"], *(["p", value] for value in values)])


def lines_of(values):
    return "\n".join(json.dumps({"prompt": "p", "x": value}) for value in values).encode()


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1.5, 20, None], "double", [1.5, 20.0, None]),
        ([2**63, 1], "uint64", [2**63, 1]),
        ([10**30, -1], "decimal128(38, 0)", [10**30, -1]),
        ([10**40], "string", [str(10**40)]),
        ([2**53 + 1, 0.5], "string", ["9007199254740993", "0.5"]),
        ([True, 1], "string", ["true", "1"]),
        (["007", "1"], "string", ["007", "1"]),
    ],
)
def test_json_lines_get_the_type_that_holds_every_value(tmp_path, values, kind, expected):
    assert column(tmp_path, {"a.jsonl": lines_of(values)}) == (kind, expected)


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1.5, 20], "double", [1.5, 20.0]),
        ([DAY, None], "date32[day]", [DAY, None]),
        ([DAY, MOMENT], "timestamp[us]", [datetime.datetime(2030, 1, 2), MOMENT]),
        ([datetime.time(6, 30)], "time64[us]", [datetime.time(6, 30)]),
        ([datetime.timedelta(hours=30)], "duration[us]", [datetime.timedelta(hours=30)]),
        ([DAY, "soon"], "string", ["2030-01-02", "soon"]),
    ],
)
def test_a_workbook_keeps_its_types(tmp_path, values, kind, expected):
    assert column(tmp_path, {"a.xlsx": sheet_of(values)}) == (kind, expected)


@pytest.mark.parametrize(
    ("cells", "value", "kind", "expected"),
    [
        (["7", ""], 8, "int64", [7, None, 8]),
        (["1.5"], 8, "double", [1.5, 8.0]),
        (["2030-01-02"], DAY, "date32[day]", [DAY, DAY]),
        (["007"], 8, "string", ["007", "8"]),
        (["01/02/2030"], DAY, "string", ["01/02/2030", "2030-01-02"]),
        (["7"], None, "string", ["7", None]),
    ],
)
def test_a_csv_part_takes_the_other_parts_type_if_it_fits(tmp_path, cells, value, kind, expected):
    text = "prompt,x\n" + "".join(f"p,{cell}\n" for cell in cells)
    parts = {"a.csv": text.encode(), "b.xlsx": sheet_of([value])}
    assert column(tmp_path, parts) == (kind, expected)


def test_a_parquet_part_keeps_its_types_beside_other_formats(tmp_path):
    parts = {"a.parquet": pyarrow.table({"prompt": ["p"], "x": [[1]]}), "b.jsonl": lines_of([None])}
    assert column(tmp_path, parts) == ("list<element: int64>", [[1], None])


def test_parquet_parts_that_would_lose_digits_together_are_refused_before_any_work(tmp_path):
    parts = {f"{x}.parquet": pyarrow.table({"prompt": ["p"], "x": [x]}) for x in (2**53 + 1, 0.5)}
    with pytest.raises(MercuryError, match="columns differ"):
        job_for(folder_of(tmp_path, parts), tmp_path / "out.parquet").run(echo := Echo())
    assert echo.asked == []


def test_parquets_numbers_stay_exact_in_the_other_formats(tmp_path):
    long, old = Decimal("0.12345678901234567890"), datetime.date(1815, 12, 10)
    own = {"a": Decimal("1.50"), "b": long, "c": 0.1 + 0.2, "d": 1e20, "e": float("inf"), "f": old}
    parts = {"a.parquet": pyarrow.Table.from_pylist([own | {"prompt": "p"}])}
    cells = list(openpyxl.load_workbook(written(tmp_path, parts, ".xlsx")).active.values)[1]
    assert cells[:6] == (1.5, str(long), 0.1 + 0.2, 1e20, "inf", "1815-12-10")
    line = json.loads(written(tmp_path, parts, ".jsonl").read_text())
    assert [line[name] for name in "abcd"] == [1.5, str(long), 0.1 + 0.2, 1e20]
    assert written(tmp_path, parts, ".csv").read_text().splitlines()[1].startswith(f"1.50,{long},")


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_only_cells_from_a_csv_reach_a_csv_unescaped(tmp_path, suffix):
    parts = {
        "team=@a/0.csv": b"prompt;+phone\n- one item;+44 20 7946 0000\n",
        "team=@a/1.jsonl": b'{"prompt": "=1+1", "+phone": "@ann"}',
    }
    with written(tmp_path, parts, suffix).open(newline="") as file:
        rows = [row[:4] for row in csv.reader(file, delimiter="," if suffix == ".csv" else "\t")]
    assert rows == [
        ["team", "prompt", "+phone", "response"],
        ["'@a", "- one item", "+44 20 7946 0000", "'- one item"],
        ["'@a", "'=1+1", "'@ann", "'=1+1"],
    ]


def test_a_column_names_the_lowest_rung_that_wrote_the_row(tmp_path):
    assert answers(tmp_path, b"prompt\na\n")[0]["quality"] == "high"
    body = {
        "choices": [{"text": '{"quality": 5}', "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 9},
        "denoising": {"tokens_by_quality": {"high": 5, "low": 3, "medium": 1}},
    }
    task = RowTask(schema={"properties": {"quality": {"type": "integer"}}})
    row = AnswerColumns(task, []).of(Outcome(200, body))
    assert (row["quality"], row["mercury_quality"]) == (5, "low")


def read_with_notes(tmp_path, texts, separator="\t", **layout):
    rows = "".join(f"{number}{separator}{text}\n" for number, text in enumerate(texts, 1))
    (source := tmp_path / "in.tsv").write_text(f"id{separator}prompt\n{rows}")
    notes, job = [], job_for(source, tmp_path / "out.parquet", **layout)
    replace(job, overwrite=True, note=notes.append).run(Echo())
    found = parquet.read_table(tmp_path / "out.parquet")["response"].to_pylist()
    return found, any("--quoting" in note for note in notes)


OPEN_AND_CLOSED = ['"Never again, she said', "Name a bird", 'A 12"']


@pytest.mark.parametrize("separator", "\t|")
def test_quotes_that_no_spreadsheet_could_have_written_are_text(tmp_path, separator):
    texts = ['"Superb" is the word', *OPEN_AND_CLOSED, '"Yes"']
    assert read_with_notes(tmp_path, texts, separator) == (texts, False)
    assert read_with_notes(tmp_path, texts[1:3], separator) == (texts[1:3], False)


def test_a_tsv_that_excel_quoted_is_unquoted(tmp_path):
    texts = ['"""Superb"" is the word"', '"Two\nlines"', '"a\tb"', '"Yes, please"']
    expected = ['"Superb" is the word', "Two\nlines", "a\tb", "Yes, please"]
    assert read_with_notes(tmp_path, texts) == (expected, False)


def test_quotes_that_can_be_read_both_ways_name_the_flag(tmp_path):
    for texts, separator in (
        (OPEN_AND_CLOSED, "\t"),
        (['"Superb" is the word', '"Two\nlines"'], "\t"),
        (['"Superb" is the word', *OPEN_AND_CLOSED], ","),
    ):
        with pytest.raises(MercuryError, match=r"line [23].*--quoting none"):
            read_with_notes(tmp_path, texts, separator)
    assert read_with_notes(tmp_path, OPEN_AND_CLOSED, quoting="none") == (OPEN_AND_CLOSED, False)
    assert len(read_with_notes(tmp_path, OPEN_AND_CLOSED, quoting="csv")[0]) == 1
    assert read_with_notes(tmp_path, ['"Yes, please"']) == (["Yes, please"], True)
    assert read_with_notes(tmp_path, ['"Yes"', 'A 12"']) == (['"Yes"', 'A 12"'], True)
    assert read_with_notes(tmp_path, ['"Hi\nThanks, Ann"'], ",") == (["Hi\nThanks, Ann"], True)


def test_rows_that_lack_their_last_cells_are_not_merged_either(tmp_path):
    rows = "".join(f"{number}\t{text}\n" for number, text in enumerate(OPEN_AND_CLOSED))
    with pytest.raises(MercuryError, match="line 2 opens a quote"):
        answers(tmp_path, f"id\tprompt\tnote\n{rows}".encode(), "in.tsv")
    excel = b'id\tprompt\tnote\r\n1\t"Two\nlines"\tfine\r\n'
    assert [row["response"] for row in answers(tmp_path, excel, "in.tsv")] == ["Two\nlines"]
