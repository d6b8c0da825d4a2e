"""`mercury batch` removes and replaces only files that it wrote."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from mercury_engines import MercuryError
from mercury_serve.batch.command import files, sinks
from mercury_serve.batch.command.files import StoragePath
from tests.support.batch_jobs import Echo, job_for, mercury

ROWS = "prompt\na\nb\nc\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "RENEW_SECONDS", 0.02)
    put("in.csv")


def put(*names, text=ROWS):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def overwriting(source, output, **layout):
    return replace(job_for(source, output, **layout), overwrite=True)


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("data/part-00001.csv", "data/"),
        ("data/*.csv", "data/"),
        ("d*/part-0000?.csv", "data/"),
        (".", "data/"),
        ("data/sub/../part-00001.csv", "./data/sub/../"),
        ("linked/part-00001.csv", "data/"),
        ("data/part-00001.csv", "linked/"),
        ("soft.csv", "data/"),
        ("soft.csv", "data/part-00001.csv"),
        ("hard.csv", "data/part-00001.csv"),
        ("file://{here}/data/part-00001.csv", "data/"),
        ("local://{here}/data/part-00001.csv", "linked/"),
        ("data", "data/part-00001.csv"),
        ("linked/*.csv", "data/part-00001.csv"),
        ("out.csv.mercury/scratch-analysis/rows.csv", "out.csv"),
    ],
)
def test_no_input_may_lie_where_the_job_writes(tmp_path, source, output):
    put("data/part-00000.csv", "data/part-00001.csv", "out.csv.mercury/scratch-analysis/rows.csv")
    Path("linked").symlink_to("data")
    Path("soft.csv").symlink_to("data/part-00001.csv")
    os.link("data/part-00001.csv", "hard.csv")
    before = contents()
    with pytest.raises(MercuryError, match="the output cannot be the input"):
        overwriting(source.format(here=tmp_path), output).run(Echo())
    assert contents() == before


@pytest.mark.parametrize("source", ["part-00000.csv", "*.csv", "/part-00000.csv"])
def test_nor_may_it_in_a_store(source):
    (part := StoragePath.of("memory://inside/data/part-00000.csv")).write(ROWS.encode())
    with pytest.raises(MercuryError, match="the output cannot be the input"):
        overwriting(f"memory://inside/data/{source}", "memory://inside/data/").run(Echo())
    assert part.read() == ROWS.encode()


@pytest.mark.parametrize("flag", ["--json-schema", "--config"])
def test_the_output_cannot_be_another_file_that_the_job_reads(llama, flag):
    put("mine.json", text="{}")
    with pytest.raises(MercuryError, match=r"mine\.json, which the job reads"):
        mercury("batch", "in.csv", "mine.json", "--model", llama, flag, "mine.json", "--overwrite")
    assert Path("mine.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["part-00000.parquet", "part-00007.parquet", "_SUCCESS"])
def test_a_foreign_file_that_would_pass_for_the_jobs_is_refused_before_any_work(name):
    put(f"out/{name}")
    with pytest.raises(MercuryError, match=f"{name} is not a file as mercury batch wrote it"):
        overwriting("in.csv", "out/").run(echo := Echo())
    assert (contents("out"), echo.asked) == ({f"out/{name}": ROWS.encode()}, [])


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_folder_loses_its_own_parts_and_no_other_file(monkeypatch, keeps_state):
    monkeypatch.setattr(sinks, "PARQUET_ROWS", 1)
    monkeypatch.setattr(sinks, "PART_CHUNKS", 1)
    job_for("in.csv", "out/").run(Echo())
    assert len(contents("out")) == 4
    put(*(foreign := {"out/part-00000.csv", "out/notes.txt", "out/sub/part-00001.parquet"}))
    if not keeps_state:
        shutil.rmtree("out.mercury")
    overwriting("in.csv", "out/", limit=1).run(Echo())
    assert contents("out").keys() == {"out/_SUCCESS", "out/part-00000.parquet", *foreign}


def test_a_part_that_was_edited_is_no_longer_the_jobs():
    job_for("in.csv", "out/").run(Echo())
    part = Path("out/part-00000.parquet")
    part.write_bytes(edited := part.read_bytes()[::-1])
    with pytest.raises(MercuryError, match="not a file as mercury batch wrote it"):
        overwriting("in.csv", "out/", limit=1).run(Echo())
    assert part.read_bytes() == edited


@pytest.mark.parametrize(("output", "name"), [("a.csv",) * 2, ("a/", "a/part-00000.parquet")])
def test_a_file_that_appears_during_the_job_is_kept_and_so_are_the_rows(output, name):
    def work(*given):
        put(name)
        return Echo()(*given)

    for attempt in (work, Echo()):
        with pytest.raises(MercuryError, match="not a file as mercury batch wrote it"):
            job_for("in.csv", output).run(attempt)
    Path(name).rename("mine")
    assert Path("mine").read_text() == ROWS
    assert job_for("in.csv", output).run(Echo())[0]["rows_reused"] == 3


def test_the_state_folder_loses_only_the_commands_own_files():
    job = overwriting("in.csv", "out.csv")
    with pytest.raises(KeyboardInterrupt):
        job.run(Echo(limit=1))
    (journal,) = Path("out.csv.mercury").glob("*/")
    names = ["scratch-analysis/a.txt", "draft.partial", f"{'x' * 32}/a", f"{journal.name}/a.jsonl"]
    put(*(foreign := {f"out.csv.mercury/{name}" for name in names}))
    put("out.csv.mercury/scratch-killed00/input-0", "out.csv.mercury/job.json.0123abcd.partial")
    overwriting("in.csv", "out.csv", raw=True).run(Echo())
    own = {"out.csv.mercury/job.json", "out.csv.mercury/lock"}
    assert contents("out.csv.mercury").keys() - own == foreign


@pytest.mark.parametrize("name", ["job.json", "lock"])
def test_a_foreign_file_under_one_of_the_states_names_is_kept(name):
    put(f"out.csv.mercury/{name}")
    with pytest.raises(MercuryError, match=f"{name} was not written by mercury batch"):
        overwriting("in.csv", "out.csv").run(Echo())
    assert Path(f"out.csv.mercury/{name}").read_text() == ROWS


@pytest.mark.parametrize(("output", "name"), [("a.csv",) * 2, ("a/", "a/part-00000.parquet")])
@pytest.mark.parametrize("lost_at", ["the last row", "the upload"])
def test_a_run_that_lost_its_lease_leaves_the_winners_output(
    tmp_path, monkeypatch, output, name, lost_at
):
    store, write = StoragePath.of(f"memory://{tmp_path.name}"), sinks._write
    job = overwriting("in.csv", f"memory://{tmp_path.name}/{output}")

    def taking_over(function):
        def run(*given):
            (store / f"{output.rstrip('/')}.mercury/lock").write(b"winner")
            (store / name).write(b"theirs")
            return function(*given)

        return run

    monkeypatch.setattr(files, "RENEW_SECONDS", 0.6)  # No renewal comes in time to notice.
    if lost_at == "the upload":
        monkeypatch.setattr(sinks, "_write", taking_over(write))
    with pytest.raises(MercuryError, match="another run is writing"):
        job.run(taking_over(Echo()) if lost_at == "the last row" else Echo())
    assert (store / name).read() == b"theirs"


@pytest.mark.parametrize("output", ["a.parquet", "a/"])
def test_an_upload_that_fails_leaves_the_earlier_output(tmp_path, monkeypatch, output):
    def stored():
        found = StoragePath.of(f"memory://{tmp_path.name}").files_below()
        return {file.path: file.read() for file in found if ".mercury" not in file.path}

    def write(file, data):
        if bytes(data).endswith(b"PAR1"):
            raise OSError(errno.ECONNRESET, "Connection reset")
        return real(file, data)

    job_for("in.csv", url := f"memory://{tmp_path.name}/{output}").run(Echo())
    before, real = stored(), MemoryFile.write
    with monkeypatch.context() as patch:
        patch.setattr(MemoryFile, "write", write)
        with pytest.raises(MercuryError, match="Connection reset"):
            overwriting("in.csv", url, limit=1).run(Echo())
    assert stored() == before
    assert overwriting("in.csv", url, limit=1).run(Echo())[0]["rows_reused"] == 1
    assert stored() != before


def test_a_store_that_cannot_move_gets_a_copy(monkeypatch):
    def move(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(MemoryFileSystem, "mv", move)
    job_for("in.csv", "memory://unmoving/out.jsonl").run(Echo())
    found = {file.name: file.read() for file in StoragePath.of("memory://unmoving").files_below()}
    assert (found.keys(), found["out.jsonl"].count(b"\n")) == ({"out.jsonl", "job.json"}, 3)
