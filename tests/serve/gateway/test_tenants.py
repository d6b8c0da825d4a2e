"""Nothing of one tenant is visible to another, or to a caller with no key."""

import json

import openai
import pytest

from mercury_engines import MercuryError
from mercury_serve.config import validated
from mercury_serve.protocol.access import digest
from tests.support.checkpoints import EOS
from tests.support.servers import eventually, refusal, saying, write_rows

SECRET = saying("The launch is on the ninth. " * 8)


def key(name, **fields):
    return {"name": name, "sha256": digest(name.encode()), **fields}


def client(server, secret):
    return server.openai.with_options(api_key=secret)


def submit(caller, path):
    file = caller.files.create(file=path, purpose="batch")
    return caller.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )


def num_files_and_batches(caller):
    return len(caller.files.list(purpose="batch").data), len(caller.batches.list().data)


@pytest.fixture
def start(serve_script, tmp_path):
    """Starts servers that share one batch store, as those of one user do."""

    def serve(port, **options):
        return serve_script(
            [*b"ok", EOS], port=port, batch_store=str(tmp_path / "store"), **options
        )[0]

    return serve


@pytest.mark.parametrize("named", [False, True])
def test_servers_that_share_a_store_keep_their_tenants_apart(start, tmp_path, named):
    def caller(port, secret, **options):
        keys = {"keys": [key(secret) | {"name": "bot"}]} if named else {"api_key": secret}
        return client(start(port, **keys, **options), secret)

    alpha, beta = caller(8001, "alpha"), caller(8001, "beta")
    assert num_files_and_batches(beta) == (0, 0)
    batch = submit(alpha, write_rows(tmp_path / "in.jsonl", 2))
    for stranger in (beta, start(8003).openai):
        assert num_files_and_batches(stranger) == (0, 0)
        for call in (stranger.files.content, stranger.files.delete):
            with pytest.raises(openai.NotFoundError):
                call(batch.input_file_id)
        with pytest.raises(openai.NotFoundError):
            stranger.batches.cancel(batch.id)
    eventually(lambda: alpha.batches.retrieve(batch.id).status == "completed")

    assert num_files_and_batches(caller(8004, "alpha", deployment_id="a")) == (
        1,
        1,
    )  # It has moved.
    assert num_files_and_batches(caller(8004, "gamma")) == (0, 0)
    assert num_files_and_batches(caller(8004, "delta", deployment_id="b")) == (0, 0)
    assert num_files_and_batches(caller(8005, "rotated", deployment_id="a")) == (1, 1)
    assert num_files_and_batches(caller(8005, "alpha")) == (0, 0)


def test_deployments_without_keys_are_kept_apart_by_their_ids(start, tmp_path):
    submit(start(8000, deployment_id="a").openai, write_rows(tmp_path / "in.jsonl", 1))
    seen = [
        num_files_and_batches(start(8000, deployment_id=name).openai) for name in ("a", "b", None)
    ]
    assert seen == [(1, 1), (0, 0), (0, 0)]


def test_a_key_that_is_replaced_while_the_server_runs_keeps_its_tenants_files(start, tmp_path):
    def write_keys(secret):
        (tmp_path / "keys.yaml").write_text(json.dumps({"keys": [key(secret) | {"name": "bot"}]}))

    write_keys("old")
    server = start(8000, keys_file=tmp_path / "keys.yaml")
    submit(client(server, "old"), write_rows(tmp_path / "in.jsonl", 1))
    write_keys("new")
    eventually(lambda: server.http.get("/v1/models", headers={"x-api-key": "new"}).is_success)
    assert num_files_and_batches(client(server, "new")) == (1, 1)
    restarted = start(8001, keys_file=tmp_path / "keys.yaml")
    assert num_files_and_batches(client(restarted, "new")) == (1, 1)


def test_keys_of_one_tenant_share_its_files_and_its_allowance(start, tmp_path):
    keys = [key("a", tenant="t", requests_per_minute=2), key("b", tenant="t"), key("c")]
    server = start(8000, keys=keys)
    submit(client(server, "a"), write_rows(tmp_path / "in.jsonl", 1))
    assert [num_files_and_batches(client(server, name)) for name in "bc"] == [(1, 1), (0, 0)]
    statuses = []
    for name in "abbc":
        server.http.headers["authorization"] = f"Bearer {name}"
        statuses.append(server.chat().status_code)
    assert statuses == [200, 200, 429, 200]
    with pytest.raises(MercuryError, match="tenant t differ in requests_per_minute"):
        validated({"keys": [keys[0], key("b", tenant="t", requests_per_minute=3)]})


def test_a_prefix_is_cached_for_its_tenant_and_its_salt_alone(start):
    server = start(8000, keys=[key("a", tenant="t"), key("b", tenant="t"), key("c")])

    def is_cached(name, **extra):
        reply = client(server, name).chat.completions.create(
            model="tiny", messages=SECRET, extra_body=extra
        )
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [is_cached(name) for name in "acbc"] == [False, False, True, True]
    salted = [("a", "x"), ("a", "y"), ("c", "x"), ("b", "x")]
    assert [is_cached(name, cache_salt=salt) for name, salt in salted] == [
        False,
        False,
        False,
        True,
    ]


def test_routing_remembers_no_prefix_across_tenants():
    from mercury_serve.control.routing import RoutingKey

    one, same, other = (RoutingKey.of([7] * 200, 9, None, salt).prefixes for salt in "aab")
    assert one == same
    assert not {*one} & {*other}


@pytest.mark.parametrize(
    ("rates", "allowed"),
    [
        ({"requests_per_minute": 3}, 3),
        ({"requests_per_minute": 99, "batch_requests_per_minute": 2}, 2),
        ({"tokens_per_minute": 100}, 3),
    ],
)
def test_rows_wait_for_their_tenants_rates_and_cost_it_no_live_request(
    start, tmp_path, monkeypatch, rates, allowed
):
    from mercury_serve.gateway.core.rate_limiter import LocalRateLimiter

    now = [0.0]
    monkeypatch.setattr(LocalRateLimiter.__init__, "__defaults__", (lambda: now[0],))
    caller = client(start(8000, keys=[key("a", **rates)]), "a")
    batch = submit(caller, write_rows(tmp_path / "in.jsonl", 2 * allowed, max_tokens=3))

    def counts():
        return caller.batches.retrieve(batch.id).request_counts

    eventually(lambda: counts().completed >= allowed)
    caller.chat.completions.create(model="tiny", messages=saying("Live"), max_tokens=3)
    assert (counts().completed, counts().failed) == (allowed, 0)
    now[0] = 60
    eventually(lambda: counts().completed == 2 * allowed)


def test_an_answer_with_no_limit_is_charged_as_it_grows(serve_script):
    server, loop = serve_script(b"x", {"drafts": 0}, keys=[key("a", tokens_per_minute=100)])
    server.http.headers["authorization"] = "Bearer a"
    loop.backend.seconds_per_pass = 0.005
    with server.stream() as response:
        lines, written = response.iter_lines(), 0
        while written < 150:
            if (line := next(lines)).startswith("data: {"):
                written += len(json.loads(line[6:])["choices"][0]["delta"].get("content", ""))
        assert refusal(server.chat(max_tokens=1))[:2] == (429, "rate_limit_reached")


def test_metrics_show_a_tenant_only_to_itself_and_to_the_operator(start):
    server = start(8000, keys=[key("acme"), key("globex")], metrics_key="operator")
    for name in ("acme", "globex"):
        client(server, name).chat.completions.create(model="tiny", messages=SECRET)

    def seen(secret):
        text = server.http.get(
            "/metrics", headers={"authorization": f"Bearer {secret}"} if secret else {}
        ).text
        assert 'mercury_requests_total{model="tiny",outcome="stop"} 2' in text
        return [name for name in ("acme", "globex") if name in text]

    assert list(map(seen, [None, "wrong", "acme", "operator"])) == [
        [],
        [],
        ["acme"],
        ["acme", "globex"],
    ]
    server.http.headers["authorization"] = "Bearer operator"
    assert server.chat().status_code == 401
