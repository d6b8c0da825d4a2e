"""A new API is one module, here `tests/support/toy_api.py`, and one row."""

import json

import pytest

from mercury_serve.gateway.apis.table import APIS
from mercury_serve.protocol.access import digest
from tests.support.checkpoints import EOS
from tests.support.servers import events_of, eventually, json_lines
from tests.support.toy_api import ShoutHandler

PATH, BODY = "/v1/shout", {"model": "tiny", "text": "Say"}
KEYS = [
    {"name": "free", "sha256": digest(b"unused")},
    {"name": "limited", "sha256": digest(b"limited"), "requests_per_minute": 1},
]


@pytest.fixture
def server(serve_script, monkeypatch, tmp_path):
    monkeypatch.setitem(APIS, PATH, ShoutHandler)
    server, _ = serve_script([*b"hello", EOS], keys=KEYS, batch_store=str(tmp_path / "store"))
    server.http.headers["x-api-key"] = "unused"
    return server


def test_it_is_answered_whole_and_streamed_and_is_counted_and_described(server):
    reply = server.http.post(PATH, json=BODY).json()
    assert (reply["shout"], reply["usage"]["shouted"]) == ("HELLO", 6)
    with server.http.stream("POST", PATH, json=BODY | {"stream": True}) as stream:
        assert "".join(event["more"] for event in events_of(stream)) == "HELLO"
    assert server.metric("mercury_requests_total", outcome="stop") == 2
    assert server.metric("mercury_key_tokens_total", key="free", kind="completion") == 12
    assert PATH in server.http.get("/v1/models/tiny").json()["supported_endpoints"]
    described = server.http.get("/openapi.json").json()["paths"][PATH]["post"]
    assert "ShoutRequest" in json.dumps(described["requestBody"])


def test_it_has_keys_and_rates_and_its_own_errors(server):
    def ask(key, **fields):
        reply = server.http.post(PATH, json=BODY | fields, headers={"x-api-key": key})
        return reply.status_code, reply.json().get("oops")

    assert ask("wrong") == (401, "invalid_api_key")
    assert ask("unused", volume=11) == (400, "unsupported_parameter")
    assert [ask("limited"), ask("limited")] == [(200, None), (429, "rate_limit_reached")]


def test_a_batch_row_may_name_it(server):
    row = json.dumps({"custom_id": "a", "url": PATH, "body": BODY})
    file = server.openai.files.create(file=row.encode(), purpose="batch")
    batches = server.openai.batches
    job = batches.create(input_file_id=file.id, endpoint=PATH, completion_window="24h")
    eventually(lambda: batches.retrieve(job.id).status == "completed")
    done = batches.retrieve(job.id)
    (result,) = json_lines(server.openai.files.content(done.output_file_id).text)
    assert (result["response"]["body"]["shout"], done.usage.output_tokens) == ("HELLO", 6)
