"""Keys and limits that change while a service runs."""

import json

import pytest

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from mercury_serve.protocol.access import digest
from mercury_serve.reloading import live_values, needing_restart, with_live_values
from tests.support.checkpoints import EOS
from tests.support.servers import eventually, mercury_serve, refusal, saying


def keys(*names, **limits):
    return {"keys": [{"name": name, "sha256": digest(name.encode()), **limits} for name in names]}


def status(server, key, **fields):
    server.http.headers["authorization"] = f"Bearer {key}"
    return server.chat(max_tokens=1, **fields).status_code


def test_a_keys_file_is_followed_and_a_bad_one_changes_nothing(serve_script, tmp_path, monkeypatch):
    monkeypatch.setattr("mercury_serve.reloading._POLL_SECONDS", 0.02)
    file = tmp_path / "keys.yaml"
    file.write_text(json.dumps(keys("old")))
    server, _ = serve_script([*b"ok", EOS], keys_file=file)

    def is_rejected():
        return server.metric("mercury_settings_rejected", source="keys_file")

    assert (status(server, "old"), status(server, "new")) == (200, 401)
    for bad in ("", "keys: []", "keys: [", json.dumps(keys("a", "a")), "port: 1", None):
        file.write_text(json.dumps(keys("new")))
        eventually(lambda: status(server, "new") == 200 and not is_rejected())
        file.unlink() if bad is None else file.write_text(bad)
        eventually(is_rejected)
        assert [status(server, key) for key in ("new", "old", "a")] == [200, 401, 401]


def test_a_service_does_not_start_without_its_keys_file(serve_script, tmp_path):
    with pytest.raises(MercuryError, match=r"cannot read .*keys\.yaml"):
        serve_script([EOS], keys_file=tmp_path / "keys.yaml")


def test_the_command_follows_its_config_file_without_a_restart(converted, tmp_path, capfd):
    file = tmp_path / "c.yaml"
    file.write_text(json.dumps(keys("old")))
    with mercury_serve(converted, "--lite", "--config", file) as (server, _):
        assert status(server, "old") == 200
        file.write_text(json.dumps(keys("new") | {"max_body_bytes": 500}))
        eventually(lambda: status(server, "new") == 200)
        assert (status(server, "old"), status(server, "new", messages=saying("x" * 500))) == (
            401,
            413,
        )
        for values, cause in [
            ({}, "no key would be left"),
            (keys("other") | {"chunk_size": 8}, "changing chunk_size takes a restart"),
            (keys("other", models=["absent"]), "which is not served"),
        ]:
            file.write_text(json.dumps(values))
            eventually(lambda cause=cause: cause in capfd.readouterr().err)
            assert (status(server, "new"), status(server, "other")) == (200, 401)


def test_live_values_carry_each_models_own_and_no_secret():
    before = Settings(models=[{"model": "a"}, {"model": "b"}]).each_model()
    after = Settings(
        api_key="hush", models=[{"model": "a", "deadline_ms": 5}, {"model": "b"}]
    ).each_model()
    values = live_values(after)
    assert "hush" not in json.dumps(values)
    changed = with_live_values(before, values)
    assert [(each.deadline_ms, each.listed_keys()) for each in changed] == [
        (each.deadline_ms, each.listed_keys()) for each in after
    ]
    assert needing_restart(before, changed) == []


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"precision": "fp32"}, "precision is not a setting that can change"),
        ({"deadline_ms": -1}, "deadline_ms"),
        ({"models": [{}, {}]}, "2 entries"),
    ],
)
def test_what_cannot_change_while_serving_is_refused(values, cause):
    with pytest.raises(MercuryError, match=cause):
        with_live_values([Settings()], values)


def test_batch_routes_can_be_turned_off(serve_script):
    server, _ = serve_script([EOS], batch_api=False)
    response = server.http.get("/v1/batches")
    assert refusal(response) == (404, "unknown_route", None)
    assert "batch_api" in response.text
