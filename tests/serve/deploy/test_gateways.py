"""Two gateways on Ray Serve, which share their rate limits, their metrics and their batch jobs."""

import json
import re
from collections import Counter

import httpx
import pytest

from mercury_serve.protocol.access import digest
from tests.support.servers import (
    HELLO,
    choice_of,
    descendants_titled,
    eventually,
    json_lines,
    loopback_only,
    mercury_serve,
    write_rows,
)

pytestmark = pytest.mark.ray

KEYS = [
    {"name": "few", "sha256": digest(b"few"), "requests_per_minute": 1},
    {"name": "many", "sha256": digest(b"many"), "tokens_per_minute": 10**6},
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    file = tmp_path_factory.mktemp("gateways") / "c.yaml"
    file.write_text(json.dumps({"gateways": 2, "keys": KEYS}))
    return file


@pytest.fixture(scope="module")
def server(converted, config):
    with (
        loopback_only(),
        mercury_serve(converted, "--precision", "fp32", "--config", config) as (endpoint, _),
    ):
        yield endpoint


def ask(server, key, **fields):
    """Sends a chat request on a new connection, which HAProxy may give to either gateway."""
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 4} | fields
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(
        f"{server.url}/v1/chat/completions",
        json=body,
        headers=headers,
        timeout=120,
        trust_env=False,
    )


def test_a_rate_holds_across_gateways_and_one_scrape_shows_both(server):
    assert Counter(ask(server, "few").status_code for _ in range(12)) == {200: 1, 429: 11}
    lines = re.findall(r'(?m)^mercury_key_requests_total.*"few".*', server.metrics())
    assert len({re.search(r'gateway="(\w+)"', line)[1] for line in lines}) == 2
    assert server.metric("mercury_key_requests_total", key="few") == 12


def test_formats_logprobs_and_choices_pass_through_ray(server):
    response = ask(server, "many", guided_choice=["yes", "nay"], logprobs=True, n=8)
    scores = choice_of(response)["logprobs"]["content"]
    assert "".join(score["token"] for score in scores) in ("yes", "nay")
    assert server.metric("mercury_key_tokens_total", key="many", kind="completion") == 32
    assert server.http.get("/").text.startswith("<!doctype html>")


def test_a_batch_job_runs_on_the_replicas_beside_live_requests(server, tmp_path):
    client = server.openai.with_options(api_key="many")
    file = client.files.create(
        file=write_rows(tmp_path / "in.jsonl", 150, max_tokens=4), purpose="batch"
    )
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    assert ask(server, "many").status_code == 200
    output = eventually(lambda: client.batches.retrieve(batch.id).output_file_id, 200)
    assert [line["custom_id"] for line in json_lines(client.files.content(output).text)] == [
        f"r{i}" for i in range(150)
    ]
    assert server.metric("mercury_batch_rows_total", outcome="completed") == 150


def test_a_new_key_reaches_both_gateways_and_restarts_nothing(server, config):
    before = set(descendants_titled("ServeReplica"))
    config.write_text(json.dumps({"gateways": 2, "keys": [{"name": "n", "sha256": digest(b"n")}]}))
    eventually(lambda: all(ask(server, "n").status_code == 200 for _ in range(8)))
    assert {ask(server, "many").status_code for _ in range(8)} == {401}
    assert (set(descendants_titled("ServeReplica")), len(before)) == (before, 4)
