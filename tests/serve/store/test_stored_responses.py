"""Each turn of a conversation is stored once, within limits, and a bad store harms only what needs it."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy
from openai.types.responses import ResponseItemList

from mercury_serve.protocol.access import digest
from mercury_serve.store.database import Store
from tests.support.checkpoints import EOS
from tests.support.servers import eventually, refusal

KEYS = [{"name": name, "sha256": digest(name.encode())} for name in ("unused", "other")]
OTHER = {"x-api-key": "other"}


@pytest.fixture
def start(serve_script, tmp_path):
    def start(url=f"sqlite:///{tmp_path}/store", **options):
        server, _ = serve_script([*b"An answer", EOS], batch_store=url, keys=KEYS, **options)
        server.http.headers["x-api-key"] = "unused"
        return server

    return start


def turn(server, text, after=None, **fields):
    reply = server.post(
        "/v1/responses", input=text, previous_response_id=after, truncation="auto", **fields
    )
    assert reply.status_code == 200, reply.text
    return reply.json()


def everything_in(url):
    with Store(url).transaction(writes=False) as connection:
        rows = connection.execute(sqlalchemy.text("SELECT * FROM mercury_responses"))
        return " ".join(str(cell) for row in rows for cell in row)


def reference(response):
    return {"id": response["output"][0]["id"]}


def test_a_turn_is_stored_once_and_without_the_keys_that_nothing_reads(start, store):
    server, last = start(store), None
    for number in range(12):
        part = {"type": "input_text", "text": f"Question {number}.", "unread": "padding"}
        item = {"role": "user", "content": [part], "unread": "padding"}
        tools = [{"type": "function", "name": "look", "unread": "padding"}]
        last = turn(server, [item], last, tools=tools, tool_choice="none")["id"]
    stored = everything_in(store)
    assert [stored.count(text) for text in ("Question 0.", "An answer", "padding")] == [1, 12, 0]


def test_references_are_stored_as_references_and_a_conversation_has_a_limit(start, store):
    server = start(store, max_body_bytes=100_000)
    first = turn(server, "Hi", top_logprobs=20)
    assert server.http.get(f"/v1/responses/{first['id']}").json() == first
    ask = [{"role": "user", "content": "And?"}]
    second = turn(server, [reference(first)] * 300 + ask)
    assert everything_in(store).count("An answer") == 2
    for fields in (
        {"input": [reference(first)] * 1500 + ask},
        {"input": [reference(first)] * 300 + ask, "previous_response_id": second["id"]},
    ):
        refused = server.post("/v1/responses", truncation="auto", **fields)
        assert refusal(refused) == (400, "conversation_too_large", "input")
        assert "100000 bytes" in refused.text


def test_a_deleted_turn_is_gone_from_all_that_built_on_it(start, store):
    server = start(store)
    first = turn(server, "My secret")
    second = turn(server, "Second", first["id"])
    third = turn(server, [reference(second), {"role": "user", "content": "Third"}])
    for gone, later in ((first, second), (second, third)):
        server.openai.responses.delete(gone["id"])
        refused = server.post("/v1/responses", input="Go on", previous_response_id=later["id"])
        assert refusal(refused)[:2] == (404, "response_not_found")
        assert len(server.openai.responses.input_items.list(later["id"]).data) == 1
    assert "secret" not in everything_in(store)


def test_a_tenant_stores_no_more_than_its_limit_and_takes_none_of_anothers(start, store):
    server = start(store, response_store_bytes=5000)
    replies = [turn(server, "Hi") for _ in range(6)]
    kept = [reply for reply in replies if reply["store"]]
    assert 0 < len(kept) < 6
    assert all(
        server.http.get(f"/v1/responses/{r['id']}").is_success == r["store"] for r in replies
    )
    ask = {"model": "tiny", "input": "Hi"}
    assert server.http.post("/v1/responses", json=ask, headers=OTHER).json()["store"] is True
    server.openai.responses.delete(kept[0]["id"])
    assert turn(server, "Hi")["store"] is True


def test_a_turn_lasts_as_long_as_the_last_that_builds_on_it(start, store, monkeypatch):
    server, now, hours = start(store, response_store_bytes=7000), time.time, [0]
    monkeypatch.setattr(time, "time", lambda: now() + 3600 * hours[0])
    chained, referred, alone = (turn(server, text) for text in ("One", "Two", "Three"))
    hours[0] = 20
    later = turn(server, [reference(referred), {"role": "user", "content": "More"}], chained["id"])
    hours[0] = 40
    assert server.http.get(f"/v1/responses/{alone['id']}").status_code == 404
    last = turn(server, "Last", later["id"])
    items = server.openai.responses.input_items.list(last["id"], order="asc")
    said = [item.content[0].text for item in items]
    assert said == ["One", "An answer", "An answer", "More", "An answer", "Last"]
    hours[0] = 80
    assert all(turn(server, "Anew")["store"] for _ in range(4))  # What has expired makes room.


def test_input_items_and_input_tokens_are_as_openais_client_expects(start):
    server = start()
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    given = [
        {"role": "user", "content": "Where?"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Looking."},
        call,
        {"type": "function_call_output", "call_id": "c", "output": "Here"},
    ]
    made, responses = turn(server, given), server.openai.responses
    page = ResponseItemList.model_validate(
        server.http.get(f"/v1/responses/{made['id']}/input_items").json()
    )
    kinds = ["message", "reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in page.data] == kinds[::-1]
    assert [i.type for i in responses.input_items.list(made["id"], limit=2, order="asc")] == kinds
    count = responses.input_tokens.count(input=given)
    assert (count.object, count.input_tokens) == (
        "response.input_tokens",
        made["usage"]["input_tokens"],
    )
    for again in ([{"id": i.id} for i in page.data[::-1]], [i.to_dict() for i in page.data[::-1]]):
        assert responses.input_tokens.count(model="tiny", input=again) == count
    more = responses.input_tokens.count(input="And?", previous_response_id=made["id"])
    assert more.input_tokens == turn(server, "And?", made["id"])["usage"]["input_tokens"]
    hidden = server.http.get(f"/v1/responses/{made['id']}/input_items", headers=OTHER)
    assert hidden.status_code == 404


def test_a_locked_store_delays_nothing_that_does_not_write_to_it(start, tmp_path):
    server = start()
    first = turn(server, "Hi")
    server.http.get("/v1/files", headers=OTHER)
    upload = {"files": {"file": b"{}"}, "data": {"purpose": "batch"}}
    with ThreadPoolExecutor(24) as pool, closing(sqlite3.connect(tmp_path / "store")) as holder:
        holder.execute("BEGIN IMMEDIATE")
        uploads = [pool.submit(server.http.post, "/v1/files", **upload) for _ in range(10)]
        asked = [pool.submit(turn, server, "Hi", first["id"], deadline_ms=60_000) for _ in range(8)]
        late = turn(server, "Hi")
        replies = [late, *(each.result() for each in asked)]
        assert server.chat().status_code == server.health() == 200
        hurried = turn(server, "Hi", deadline_ms=300)
        assert hurried["denoising"]["deadline_met"] is False
        assert not any(each.done() for each in uploads)
        holder.rollback()
    assert {reply["store"] for reply in (*replies, hurried)} == {False}
    assert {each.result().status_code for each in uploads} == {200}
    turn(server, "After the writes that were given up")
    eventually(lambda: everything_in(f"sqlite:///{tmp_path}/store").count("An answer") == 2)


def test_a_damaged_store_costs_only_the_copy(start, tmp_path):
    turn(start(f"sqlite:///{tmp_path}/whole"), "Hi")
    with closing(sqlite3.connect(tmp_path / "whole")) as database:
        database.execute(f"VACUUM INTO '{tmp_path / 'store'}'")
    with closing(sqlite3.connect(tmp_path / "store")) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'mercury_responses'"
        (page,), (size,) = (database.execute(q).fetchone() for q in (query, "PRAGMA page_size"))
    with (tmp_path / "store").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))
    server = start()
    assert turn(server, "Hi")["store"] is False
    with server.openai.responses.stream(model="tiny", input="Hi") as stream:
        assert stream.get_final_response().output_text == "An answer"
