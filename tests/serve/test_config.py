import re
from pathlib import Path

import pytest

from mercury_engines import MercuryError
from mercury_serve.config import Settings, check_keys, load_settings, with_secrets_of_this_node


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text("port: 1\nchunk-size: 1\nmax_queue: 1\napi_key: 1234\n")
    monkeypatch.setenv("MERCURY_PORT", "2")
    monkeypatch.setenv("MERCURY_CHUNK_SIZE", "2")
    settings = load_settings({"port": 3, "chunk_size": None}, tmp_path / "c.yaml")
    assert (settings.port, settings.chunk_size, settings.max_queue) == (3, 2, 1)
    assert settings.api_key.get_secret_value() == "1234"
    assert "1234" not in repr(settings.api_key)


def test_a_kubernetes_service_link_is_not_taken_for_a_port(monkeypatch):
    monkeypatch.setenv("MERCURY_PORT", "tcp://service:80")
    assert load_settings({}).port == 8000


READERS = [lambda: load_settings({}), lambda: with_secrets_of_this_node(Settings())]


@pytest.mark.parametrize("read", READERS, ids=["a command", "a Ray node"])
@pytest.mark.parametrize("variable", ["MERCURY_API_KEY", "VLLM_API_KEY"])
def test_a_key_is_read_from_a_variable_and_an_empty_one_never_means_no_key(
    monkeypatch, read, variable
):
    monkeypatch.setenv(variable, "hush")
    assert read().api_key.get_secret_value() == "hush"
    monkeypatch.setenv(variable, "")
    with pytest.raises(MercuryError, match=r"(?i)api_key"):
        read()


@pytest.mark.parametrize("value", ["", "old"])
def test_a_key_of_our_own_replaces_vllms_variable(monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    assert load_settings({"api_key": "new"}).api_key.get_secret_value() == "new"
    assert load_settings({"keys_file": "keys.yaml"}).api_key is None


def test_a_gateway_takes_the_deployments_id_from_its_node(monkeypatch):
    monkeypatch.setenv("MERCURY_DEPLOYMENT_ID", "blue")
    assert with_secrets_of_this_node(Settings()).deployment_id == "blue"


def test_entries_take_vllms_names_and_yield_to_flags(tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "models:\n- {model: a/b, served-model-name: [c, d], max-num-seqs: 2, precision: int4}\n- {model: e/f}"
    )
    picked = load_settings({"model": "d", "precision": "fp32"}, file).only_model()
    assert (picked.names, picked.max_sequences, picked.precision) == (("c", "d"), 2, "fp32")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prot: 80", "'prot' in .*: unknown setting; did you mean port"),
        ("_env_file: x", "'_env_file' in .*: unknown setting"),
        ("port: 70000", "setting port"),
        ("backend: vllm", "setting backend"),
        ("min_replicas: 3\nmax_replicas: 2", "min_replicas is above"),
        ("lite: true\nmax_replicas: 2", "lite runs one replica"),
        ("tensor_parallel_size: 2\nbackend: native", "needs back end torch"),
        ("port: 1\nport: 2", "'port' twice"),
        ("api_key:", "api_key is empty"),
        ("- port", "setting: value"),
        ("port: 1\napi_key: 'secret", "not valid YAML at line 2$"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, cause):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(MercuryError, match=cause):
        load_settings({}, tmp_path / "c.yaml")


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert set(re.findall(r"^\| `([a-z_]+)` \|", manual, re.MULTILINE)) == set(
        Settings.model_fields
    )


SEVERAL = "max_replicas: 4\nmodels:\n- {model: a/b}\n- {model: a/b, served-model-name: c, max_replicas: 2}\n"


def test_each_model_takes_the_shared_settings_under_its_own_and_can_be_named(tmp_path):
    (tmp_path / "c.yaml").write_text(SEVERAL)
    settings = load_settings({"port": 9}, tmp_path / "c.yaml")
    assert [(m.name, m.max_replicas, m.port) for m in settings.each_model()] == [
        ("a/b", 4, 9),
        ("c", 2, 9),
    ]
    assert load_settings({"model": "c"}, tmp_path / "c.yaml").only_model().model == "a/b"
    with pytest.raises(MercuryError, match="several models; name one"):
        settings.only_model()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{model: a/b}", "two of the models have one name"),
        ("{model: x/y, served_model_name: [z, c]}", "two of the models have one name, 'c'"),
        ("{precision: int8}", "entry 3 of models needs a `model`"),
        ("{model: d, port: 1}", "port is for the whole service"),
        ("{model: d, max_replica: 1}", "entry 3 of models: setting max_replica"),
        ("{model: d, deadline_ms: .inf}", "deadline_ms: Input should be a finite number"),
    ],
)
def test_a_bad_model_entry_is_explained(tmp_path, entry, cause):
    (tmp_path / "c.yaml").write_text(f"{SEVERAL}- {entry}")
    with pytest.raises(MercuryError, match=cause):
        load_settings({}, tmp_path / "c.yaml")


def test_models_may_come_from_a_variable(monkeypatch):
    for value, names in (('[{"model": "a/b"}]', ["a/b"]), ("", ["mercury-mini"])):
        monkeypatch.setenv("MERCURY_MODELS", value)
        assert [settings.name for settings in load_settings({}).each_model()] == names
    monkeypatch.setenv("MERCURY_MODELS", "a/b")
    with pytest.raises(MercuryError, match="must be a JSON list"):
        load_settings({})


HASH = "a" * 64


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("keys:", "keys is empty"),
        ("keys: []", "at least 1"),
        ("keys: [{name: a, key: secret}]", r"keys\.0"),
        ("keys: [{name: a, sha256: secret}]", "sha256"),
        (f"keys: [{{name: a, sha256: {HASH}}}, {{name: b, sha256: {HASH}}}]", "one sha256"),
        (f"keys: [{{name: a, sha256: {HASH}, models: [gone]}}]", "not served"),
        ("content_filter: {patterns: ['(']}", "pattern 1 is not valid"),
        ("content_filter: {patterns: ['a*']}", "empty text"),
        ("content_filter: {word: [a]}", "content_filter.word"),
        ("content_filter: {word_files: [gone.txt]}", "cannot read"),
        ("cors_origins: [app.example]", "cors_origins"),
    ],
)
def test_bad_keys_and_filters_are_refused_without_showing_a_secret(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(MercuryError, match=cause) as refused:
        check_keys(load_settings({}, tmp_path / "c.yaml").each_model())
    assert "secret" not in str(refused.value).replace(str(tmp_path), "")


def test_an_empty_variable_of_keys_does_not_leave_the_service_open(monkeypatch):
    monkeypatch.setenv("MERCURY_KEYS", "")
    with pytest.raises(MercuryError, match="keys"):
        load_settings({})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_and_word_files_reach_every_model(tmp_path, encoding):
    (tmp_path / "w.txt").write_bytes("é a\r\n# note\r\n\r\n b ".encode(encoding))
    (tmp_path / "c.yaml").write_text(
        f"content_filter: {{words: [c], word-files: [{tmp_path}/w.txt]}}\nmodels: [{{model: m}}]\n"
        f"keys: [{{name: a, sha256: {HASH}, requests-per-minute: 3, glossary: {{keep: [K]}}}}]"
    )
    (model,) = load_settings({}, tmp_path / "c.yaml").each_model()
    assert model.content_filter.words == ["c", "é a", "b"]
    assert (model.keys[0].requests_per_minute, model.keys[0].glossary.keep) == (3, ["K"])
