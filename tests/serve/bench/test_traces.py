import pytest

from mercury_engines import MercuryError
from mercury_serve.bench.traces import read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
EXPECTED = [(0, 1200, 44), (1.5, 7, 1)]
CLEAN = HEADER + "2023-11-16 23:59:59.0000000,1200,44\n2023-11-17 00:00:00.5000000,7,1\n"
SAVED = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "a German spreadsheet": "sep=;\nTimestamp;Context Tokens;Generated Tokens;\n"
    '16.11.2023 23:59:59;"1.200";44;\n'
    ";;;\n17.11.2023 00:00:00,5;7;1,0;\n",
    "American": HEADER + '11/16/2023 11:59:59 PM,"1,200",44\n11/17/2023 12:00:00.5 AM, 7, 1\n',
    "zones": HEADER + "2023-11-16T23:59:59Z,1200,44\n2023-11-17T01:00:00.5+01:00,7,1\n",
    "months by name": HEADER + "16 Nov 2023 23:59:59,1200,44\n17 Nov 2023 00:00:00.5,7,1\n",
    "titled and unsorted": "Our trace\n\nid,output_tokens,time,input_tokens\nb,0,4.5,7\n\na,44,3,1200\n",
    "Unix milliseconds": HEADER + "1700179199000,1.2E+03,44\n1700179200500,7,1\n",
    "two files joined": HEADER + "0,1200,44\n" + HEADER + "1.5,7,1",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    text = SAVED[name] if encoding == "utf-8" else SAVED[name].removeprefix("\ufeff")
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_trace(tmp_path / "t.csv") == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "needs a header with the columns"),
        ("0,1,2\n", "needs a header with the columns"),
        (HEADER, "holds no requests"),
        (HEADER + "0,1,2\n\n1,-5,2\n", "line 4: '-5' is not a number of tokens"),
        (HEADER + "0,1.5,2\n", "line 2: '1.5' is not a number of tokens"),
        (HEADER + "0,,2\n", "line 2: '' is not a number of tokens"),
        (HEADER + "0,1\n", "line 2: '' is not a number of tokens"),
        (HEADER + "0,1,200,2\n", "line 2: the row has 4 cells"),
        (HEADER + "0,1,2\nnan,1,2\n", "line 3: the time 'nan' is not a number"),
        (HEADER + "soon,1,2\n", "'soon' is not a date"),
        (HEADER + "2023-11-16,1,2\n", "not a date with a time of day"),
        (HEADER + "17:04.0,1,2\n", "not a date with a time of day"),
        (HEADER + "01/02/2024 23:00,1,2\n02/02/2024 01:00,1,2\n", "cannot tell days from months"),
        (HEADER + "0,1,2\n1700179199,1,2\n", "spans more than a month"),
        (HEADER + "45246.761,1,2\n45246.762,1,2\n", "spreadsheet's day numbers"),
    ],
)
def test_what_cannot_be_read_names_the_line_and_the_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(MercuryError, match=cause):
        read_trace(tmp_path / "t.csv")
