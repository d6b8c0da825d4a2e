"""What users stored with a release opens whole."""

import csv
import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy

from mercury_engines import Engine, Sampling
from mercury_serve.config import Settings
from mercury_serve.replica.profile import profile_of
from tests.support.checkpoints import EOS
from tests.support.scripted import scripted_loop
from tests.support.servers import eventually, json_lines, run_mercury, scripted_server

FIRST = Path(__file__).with_name("0.1.0")
SECOND = FIRST.with_name("0.2.0")


@pytest.mark.parametrize(
    ("folder", "options"),
    [("converted", {"precision": "fp32"}), ("quantised", {"backend": "torch"}), ("quantised", {})],
)
def test_a_model_gives_the_answer_that_it_gave(folder, options):
    sampling = Sampling(max_new_tokens=12, temperature=0, ignore_eos=True)
    question = [257, *b"user\nQuestion 1", 258, 10, 257, *b"assistant\n"]
    other, familiar = Engine.load(FIRST / folder, **options).generate(
        [[72, 105, 33], question], sampling
    )
    assert other.token_ids == [33, 33, *[149] * 10]
    assert (familiar.token_ids, familiar.steps) == ([263] * 12, 4)  # Its denoiser knows this one.


def test_a_calibration_is_taken_up():
    engine = Engine.load(FIRST / "converted", precision="fp32")
    assert profile_of(engine, Settings(calibration=FIRST / "calibration.json")).ladder.calibrated


def test_an_unfinished_batch_ends_as_it_began(tmp_path):
    folder = shutil.copytree(FIRST / "batch", tmp_path / "batch")
    files, model = (folder / "in.csv", folder / "out.csv"), FIRST / "converted"
    done = run_mercury("batch", *files, "--model", model, "--precision", "fp32", "--lite")
    assert done.returncode == 0, done.stderr
    assert "3 of 6 rows to do" in done.stderr
    with files[1].open(newline="") as file:
        answers = [row["response"] for row in csv.DictReader(file)]
    # The last three repeat the prompts of the first, and their column `temperature` makes them greedy.
    assert all(long.startswith(short) for short, long in zip(answers[:3], answers[3:], strict=True))


def as_if_written_today(release, folder):
    path = shutil.copy(release / "batches.sqlite", folder)
    with closing(sqlite3.connect(path)) as database, database:
        (written,) = database.execute("SELECT min(created) FROM mercury_files").fetchone()
        tables = "SELECT m.name FROM sqlite_master m, pragma_table_info(m.name) c WHERE c.name = 'expires'"
        for (table,) in database.execute(tables).fetchall():
            database.execute(f"UPDATE {table} SET expires = expires + ?", [time.time() - written])
    return path


def client_of(servers, path):
    loop = scripted_loop([*b"new", EOS], max_model_len=4096, num_pages=2048)
    server = scripted_server(FIRST / "converted", loop, batch_store=str(path), api_key="unused")
    return servers.enter_context(server).openai


def copied_to(url, path):
    """Returns the URL of a store of any kind that has the tables and rows of an SQLite file."""
    if url.startswith("sqlite"):
        return path
    source = sqlalchemy.create_engine(f"sqlite:///{path}")
    target = sqlalchemy.create_engine(url.replace("postgresql", "postgresql+psycopg", 1))
    tables = sqlalchemy.MetaData()
    sqlalchemy.event.listen(
        tables, "column_reflect", lambda _, __, c: c.update(type=c["type"].as_generic())
    )
    tables.reflect(source)
    with source.connect() as reading, target.begin() as writing:
        tables.create_all(writing)
        for table in tables.sorted_tables:
            writing.execute(table.insert(), reading.execute(table.select()).mappings().all())
    target.dispose()
    return url


def test_stored_responses_are_read_and_continued_as_they_were(servers, store, tmp_path):
    path = as_if_written_today(SECOND, tmp_path)
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT content FROM mercury_responses ORDER BY expires").fetchall()
    first, second, aside = written = [json.loads(content)[1] for (content,) in rows]
    responses = client_of(servers, copied_to(store, path)).responses
    assert [
        responses.with_raw_response.retrieve(r["id"]).http_response.json() for r in written
    ] == written

    def texts(response):
        items = responses.input_items.list(response["id"], order="asc")
        return [item.content[0].text for item in items]

    assert texts(second) == ["First turn", "TTTT", "Second turn"]
    assert texts(aside) == ["TTTT", "Aside"]
    third = responses.create(model="tiny", input="Third turn", previous_response_id=second["id"])
    assert third.usage.input_tokens == 83  # As 0.2.0 counted it.
    responses.delete(first["id"])
    assert (texts(second), texts(aside)) == (["Second turn"], ["Aside"])


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_store_keeps_its_files_and_finishes_its_job(servers, tmp_path, release):
    client = client_of(servers, as_if_written_today(release, tmp_path))

    def answers(batch):
        return json_lines(client.files.content(batch.output_file_id).text)

    eventually(lambda: {batch.status for batch in client.batches.list()} == {"completed"})
    half, whole = client.batches.list()
    assert len(answers(whole)) == 1
    texts = [line["response"]["body"]["choices"][0]["message"]["content"] for line in answers(half)]
    assert [text.startswith("new") for text in texts] == [False, False, True, True]
    assert {"done.jsonl", "half.jsonl"} < {file.filename for file in client.files.list()}
