"""Reading prompt files."""

from dataclasses import replace

import pytest

from mercury_engines import MercuryError
from mercury_serve.text.datasets import PromptRow, read_rows

LINES = [
    '{"id": 1, "messages": [{"role": "user", "content": "é\u2028"}, {"role": "assistant", "content": "x"}]}',
    "",
    '{"prompt": "Why?"}',
    '{"text": "Once upon"}',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_kind_of_row_is_read_however_the_file_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(newline.join(LINES).encode(encoding))
    assert read_rows(path) == [
        replace(PromptRow.asking("é\u2028"), reply="x"),
        PromptRow.asking("Why?"),
        PromptRow(text="Once upon"),
    ]


def test_plain_text_is_read_by_paragraph(tmp_path):
    (tmp_path / "notes.TXT").write_bytes(b"one\r\ntwo\r\n \r\n\r\nthree\r\n")
    assert read_rows(tmp_path / "notes.TXT") == [
        PromptRow(text="one\ntwo"),
        PromptRow(text="three"),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"query": "x"}', '"messages", "prompt" or "text"'),
        (b"[1]", "JSON object"),
        (b'{"messages": [{"role": "robot", "content": "x"}]}', "role"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d"}', "not valid JSON"),
    ],
)
def test_a_bad_line_is_named_by_number(tmp_path, line, cause):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "fine"}\n' + line)
    with pytest.raises(MercuryError, match=f"line 2: .*{cause}"):
        read_rows(tmp_path / "rows.jsonl")


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n")
    with pytest.raises(MercuryError, match="no prompts"):
        read_rows(tmp_path / "rows.jsonl")


def test_gsm8ks_own_rows_give_a_question_and_its_answer(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"question": "Two and two?", "answer": "2+2 #### 4"}')
    (row,) = read_rows(tmp_path / "d.jsonl")
    assert (row.messages[0].content, row.answer) == ("Two and two?", "2+2 #### 4")
