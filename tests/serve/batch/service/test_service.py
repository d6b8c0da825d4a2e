"""`/v1/files` and `/v1/batches`, on SQLite and on PostgreSQL."""

import os
import sqlite3
from pathlib import Path

import openai
import pytest
from openai.types import Batch, FileObject

from mercury_engines import MercuryError
from mercury_serve.batch.service import lease
from mercury_serve.batch.service.jobs import Jobs
from mercury_serve.offline.rows import Outcome
from mercury_serve.protocol.access import digest
from mercury_serve.store.database import Store
from mercury_serve.store.files import UploadStore
from tests.support.checkpoints import EOS
from tests.support.scripted import scripted_loop
from tests.support.servers import eventually, json_lines, refusal, scripted_server, write_rows

CHAT = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}


def submit(client, path, **fields):
    file = client.files.create(file=path, purpose="batch")
    return client.batches.create(input_file_id=file.id, **CHAT | fields)


def until(client, batch, condition):
    return eventually(lambda: condition(now := client.batches.retrieve(batch.id)) and now)


def ended(client, batch):
    return until(
        client, batch, lambda now: now.status in ("completed", "failed", "expired", "cancelled")
    )


def lines(client, file_id):
    return json_lines(client.files.content(file_id).text) if file_id else []


def test_a_batch_runs_from_upload_to_download_across_a_restart(llama, store, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", 40)
    source.write_text(source.read_text().replace('"tiny"', '"gpt"', 1) + "{\n")
    options = {"batch_store": store, "max_sequences": 2}
    slow, fresh = (scripted_loop([*text, EOS], drafts=0) for text in (b"old", b"new"))
    slow.backend.seconds_per_pass = 0.05
    with scripted_server(llama, slow, **options) as server:
        batch = submit(server.openai, source, metadata={"team": "é"})
        done = until(
            server.openai, batch, lambda now: now.request_counts.completed
        ).request_counts.completed
    with scripted_server(llama, fresh, **options) as server:
        client = server.openai
        final = ended(client, batch)
        Batch.model_validate_json(server.http.get(f"/v1/batches/{batch.id}").text, strict=True)
        FileObject.model_validate_json(
            server.http.get(f"/v1/files/{final.output_file_id}").text, strict=True
        )
        answers, errors = lines(client, final.output_file_id), lines(client, final.error_file_id)
        assert client.files.content(batch.input_file_id).content == source.read_bytes()
        with pytest.raises(openai.ConflictError):
            client.batches.cancel(batch.id)
    assert (final.status, final.metadata, final.usage.output_tokens) == (
        "completed",
        {"team": "é"},
        39 * 4,
    )
    assert final.request_counts.model_dump() == {"total": 41, "completed": 39, "failed": 2}
    assert [line["custom_id"] for line in answers] == [f"r{i}" for i in range(1, 40)]
    texts = [line["response"]["body"]["choices"][0]["message"]["content"] for line in answers]
    assert done <= texts.count("old") < 39
    assert [(e["custom_id"], e["error"]["line"], e["error"]["code"]) for e in errors] == [
        ("r0", 1, "model_not_found"),
        (None, 41, "invalid_json"),
    ]


def test_two_gateways_share_the_store_and_do_each_row_once(serve_script, store, tmp_path):
    (one, first), (other, second) = (serve_script([EOS], batch_store=store) for _ in range(2))
    batches = [
        submit(server.openai, write_rows(tmp_path / "in.jsonl", 30)) for server in (one, other)
    ]
    for batch, server in zip(batches, (other, one), strict=True):
        assert len(lines(server.openai, ended(server.openai, batch).output_file_id)) == 30
    assert sum(first.backend.head_rows + second.backend.head_rows) == 60


def test_a_gateway_that_has_lost_its_lease_can_write_nothing(store, tmp_path, monkeypatch):
    database = Store(store)
    file = UploadStore(database).add(
        "", "in", "batch", [write_rows(tmp_path / "in.jsonl", 2).read_bytes()], None
    )
    job = Jobs(database).create("", None, ["tiny"], CHAT | {"input_file_id": file["id"]}, 600, None)
    assert lease.take_jobs(database, [""], ["other"]) == []
    (slow,) = lease.take_jobs(database, [""], ["tiny"])
    assert lease.take_jobs(database, [""], ["tiny"]) == []
    monkeypatch.setattr(lease, "LEASE_SECONDS", -1)
    slow.stage(1000)
    (successor,) = lease.take_jobs(database, [""], ["tiny"])
    outcome = {1: Outcome(400, {})}
    with pytest.raises(lease.LeaseLost):
        slow.record(outcome)
    successor.record(outcome), successor.record(outcome)
    assert Jobs(database).get("", job["id"])["request_counts"]["failed"] == 1


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_job_that_ends_early_keeps_what_it_has_done(serve_script, store, tmp_path, ending):
    server, loop = serve_script([EOS], batch_store=store, max_sequences=1)
    loop.backend.seconds_per_pass = 0.1
    client, window = server.openai, "4s" if ending == "expired" else "24h"
    batch = submit(client, write_rows(tmp_path / "in.jsonl", 600), completion_window=window)
    if ending == "cancelled":
        until(client, batch, lambda now: now.request_counts.completed)
        assert client.batches.cancel(batch.id).status == "cancelling"
    final = ended(client, batch)
    answers, errors = lines(client, final.output_file_id), lines(client, final.error_file_id)
    assert (final.status, len(answers), len(errors)) == (
        ending,
        final.request_counts.completed,
        final.request_counts.failed,
    )
    assert len(errors) == (600 - len(answers)) * (ending == "expired")
    assert {line["error"]["code"] for line in errors} <= {"batch_expired"}
    eventually(server.is_idle)


def test_repeated_ids_fail_a_job_before_any_work(serve_script, store, tmp_path):
    server, loop = serve_script([EOS], batch_store=store)
    source = write_rows(tmp_path / "in.jsonl", 3)
    source.write_text(source.read_text().replace("r2", "r0"), encoding="utf-16")
    final = ended(server.openai, submit(server.openai, source))
    assert (final.status, [(e.code, e.line) for e in final.errors.data]) == (
        "failed",
        [("duplicate_custom_id", 3)],
    )
    assert loop.backend.passes == []


def test_a_key_sees_only_its_own_and_lists_them_in_pages(serve_script, store, tmp_path):
    keys = [{"name": name, "sha256": digest(name.encode())} for name in ("ours", "theirs")]
    server, _ = serve_script([*b"ok", EOS], batch_store=store, keys=keys)
    ours, theirs = (server.openai.with_options(api_key=name) for name in ("ours", "theirs"))
    made = [ended(ours, submit(ours, write_rows(tmp_path / "in.jsonl", 1))) for _ in range(3)]
    assert [batch.id for batch in ours.batches.list(limit=2)] == [
        batch.id for batch in reversed(made)
    ]
    assert [f.id for f in ours.files.list(limit=1, order="asc", purpose="batch")] == [
        b.input_file_id for b in made
    ]
    assert list(theirs.batches.list()) == list(theirs.files.list()) == []
    batch, file = made[0].id, made[0].output_file_id
    for call, name in [
        (theirs.batches.retrieve, batch),
        (theirs.batches.cancel, batch),
        (theirs.files.retrieve, file),
        (theirs.files.content, file),
        (theirs.files.delete, file),
    ]:
        with pytest.raises(openai.NotFoundError):
            call(name)
    with pytest.raises(openai.NotFoundError):
        theirs.batches.create(input_file_id=made[0].input_file_id, **CHAT)
    assert (
        server.http.get("/v1/files").status_code == server.http.post("/v1/files").status_code == 401
    )
    assert server.metric("mercury_key_tokens_total", key="ours", kind="completion") == 9
    assert ours.files.delete(file).deleted
    assert file not in [each.id for each in ours.files.list()]


def test_uploads_are_limited_expire_and_have_names_that_are_only_labels(serve_script, tmp_path):
    server, _ = serve_script(
        [EOS], batch_store=str(tmp_path / "a" / "b" / "jobs.db"), max_file_bytes=3 * 2**20
    )
    assert (server.openai.files.list().data, list(tmp_path.iterdir())) == ([], [])

    def upload(content, name="x", **fields):
        return server.http.post(
            "/v1/files", files={"file": (name, content)}, data={"purpose": "batch"} | fields
        )

    large = os.urandom(3 * 2**20)
    file = upload(large, "../../escape.jsonl").json()
    assert server.openai.files.content(file["id"]).content == large
    assert (file["filename"], list(tmp_path.rglob("escape*"))) == ("../../escape.jsonl", [])
    for extra in (1, 2**20):
        assert refusal(upload(large + b"x" * extra))[:2] == (413, "file_too_large")
    assert refusal(upload(b"", purpose="fine-tune"))[::2] == (400, "purpose")
    assert refusal(server.http.post("/v1/files", json={}))[0] == 400
    for wrong in ({"endpoint": "/v1/embeddings"}, {"completion_window": "soon"}):
        response = server.http.post(
            "/v1/batches", json={"input_file_id": file["id"]} | CHAT | wrong
        )
        assert refusal(response)[::2] == (400, *wrong)
    brief = upload(
        b"x", **{"expires_after[anchor]": "created_at", "expires_after[seconds]": "1"}
    ).json()
    eventually(lambda: server.http.get(f"/v1/files/{brief['id']}").status_code == 404)


def test_a_store_of_format_1_opens_and_a_later_one_is_refused(serve_script, tmp_path):
    with sqlite3.connect(path := tmp_path / "jobs.db") as database:
        database.executescript((Path(__file__).with_name("stored") / "service-1.sql").read_text())
    server, _ = serve_script([*b"new", EOS], batch_store=str(path))
    (batch,) = server.openai.batches.list()
    answers = lines(server.openai, ended(server.openai, batch).output_file_id)
    assert [line["response"]["body"]["choices"][0]["message"]["content"] for line in answers] == [
        "old",
        "new",
    ]
    with database:
        database.execute("UPDATE mercury_version SET format_version = 4")
    with pytest.raises(MercuryError, match="upgrade"):
        Store(f"sqlite:///{path}").check()


def test_a_job_under_which_gateways_keep_dying_loses_only_the_row_to_blame(
    serve_script, store, tmp_path, monkeypatch
):
    database, rows = Store(store), write_rows(tmp_path / "in.jsonl", 3).read_bytes()
    file = UploadStore(database).add("", "in", "batch", [rows], None)
    Jobs(database).create("", None, ["tiny"], CHAT | {"input_file_id": file["id"]}, 600, None)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "LEASE_SECONDS", -1)
        for _ in range(3):  # Each gateway leases the job and then dies.
            (dead,) = lease.take_jobs(database, [""], ["tiny"])
            dead.stage(10**6)
    client = serve_script([*b"ok", EOS], batch_store=store)[0].openai
    batch = ended(client, *client.batches.list())
    assert (batch.request_counts.completed, batch.request_counts.failed) == (2, 1)
    assert lines(client, batch.error_file_id)[0]["error"]["code"] == "request_quarantined"


def test_a_file_that_is_not_utf8_fails_its_job_and_names_the_line(serve_script, tmp_path):
    server, _ = serve_script([EOS], batch_store=str(tmp_path / "store"))
    source = write_rows(tmp_path / "in.jsonl", 3)
    source.write_bytes(source.read_bytes().replace(b"Question 1", "Café".encode("cp1252")))
    (error,) = ended(server.openai, submit(server.openai, source)).errors.data
    assert error.code == "invalid_file"
    assert "line 2 is not UTF-8" in error.message
