"""Command lines and config files that were written for `vllm serve`."""

import shlex

import pytest
from typer.testing import CliRunner

from mercury_engines import MercuryError
from mercury_serve.cli import serve
from mercury_serve.cli.main import app


@pytest.fixture
def settings_of(monkeypatch):
    """Returns the settings with which a command line would serve, and what it printed."""
    started = []
    monkeypatch.setattr(serve, "_serve_on_ray", lambda models, follow: started.extend(models))
    monkeypatch.setattr(serve, "configure_logs", lambda settings: None)

    def run(line):
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started.pop(), result.output

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model org/m --dtype float32", {"model": "org/m", "precision": "fp32"}),
        ("-tp 2 org/m -dp=3", {"model": "org/m", "tensor_parallel_size": 2, "min_replicas": 3}),
        (
            "--max_num_seqs 8 --gpu-memory-utilization=0.5",
            {"max_sequences": 8, "gpu_memory_utilization": 0.5},
        ),
        (
            "--max-model-len 8k --max-num-batched-tokens 2K",
            {"max_model_len": 8000, "chunk_size": 2048},
        ),
        ("--max-model-len -1", {"max_model_len": None}),
        ("--enable-lora org/m --max-loras 2", {"model": "org/m", "max_adapters": 2}),
        (
            """--lora-modules a=/x '{"name": "b", "path": "/y"}' --port 9""",
            {"adapters": {"a": "/x", "b": "/y"}, "port": 9},
        ),
        (
            """--speculative-config '{"method": "dflash", "model": "org/d"}'""",
            {"draft_model": "org/d"},
        ),
        ("""--allowed-origins '["https://a.example"]'""", {"cors_origins": ["https://a.example"]}),
        (
            "--generation-config vllm -q fp8 --kv-cache-dtype fp8_e5m2",
            {"generation_config": "none", "precision": "fp8", "kv_cache_dtype": "int8"},
        ),
        (
            "--served-model-name short org/m --no-batch-api",
            {"served_model_name": "short", "model": "org/m", "batch_api": False},
        ),
    ],
)
def test_a_flag_sets_our_setting(settings_of, line, expected):
    assert settings_of(line)[0].model_dump(mode="json", include=set(expected)) == expected


def test_a_needless_flag_is_accepted_with_a_note(settings_of):
    settings, said = settings_of("--enable-prefix-caching org/m --tool-call-parser hermes")
    assert settings.model == "org/m"
    assert "--enable-prefix-caching: not needed" in said
    assert "--tool-call-parser: not needed" in said


def test_the_rest_are_refused_all_at_once_each_with_what_to_do(settings_of):
    with pytest.raises(MercuryError) as caught:
        settings_of(
            "org/m -pp 2 --cpu-offload-gb 4 --max-num-seq 1 -q bitsandbytes --served-model-name a b"
        )
    advice = ["--tensor-parallel-size", "int8 or int4", "max_num_seqs?", "--precision", "one name"]
    lines = str(caught.value).splitlines()[1:]
    assert [words in line for words, line in zip(advice, lines, strict=True)] == [True] * 5


@pytest.mark.parametrize(
    "line",
    [
        "a/b --model c/d",
        "--precision int8 --dtype float32",
        "--max-num-seqs 1 --max-sequences 2",
        "-dp 1 -dp 2",
        "--api-key",
        "--max-num-seqs",
    ],
)
def test_two_values_for_one_setting_or_none_are_refused(settings_of, line):
    with pytest.raises(MercuryError):
        settings_of(line)


def test_a_config_file_takes_the_same_names(settings_of, tmp_path, caplog):
    (file := tmp_path / "vllm.yaml").write_text(
        "model: org/m\nmax-num-seqs: 4\nmax-model-len: 1K\nenable-prefix-caching: true\n"
        "override-generation-config: {max_new_tokens: 7}\nlora-modules: [a=/x]\n"
    )
    settings, _ = settings_of(f"--config {file}")
    assert (settings.max_sequences, settings.max_model_len, list(settings.adapters)) == (
        4,
        1024,
        ["a"],
    )
    assert settings.sampling_defaults.max_tokens == 7
    assert "not needed" in caplog.text
