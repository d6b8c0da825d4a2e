"""Command lines and config files that were written for `vllm serve`."""

import shlex

import pytest
import torch
from typer.testing import CliRunner

from mercury_engines import MercuryError
from mercury_serve.cli.main import app
from mercury_serve.cli.serve import command as serve
from mercury_serve.config.vllm import translate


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
        ("--device cpu --seed 0", {"device": "cpu", "seed": 0}),
        ("--enforce-eager org/m", {"cuda_graphs": False, "model": "org/m"}),
        ("--no-enforce-eager --no-enable-expert-parallel -pp 1", {"cuda_graphs": True}),
        ("-O0", {"cuda_graphs": False}),
        ("-cc.cudagraph_mode=NONE", {"cuda_graphs": False}),
        ("--dtype bfloat16", {"precision": "bf16"}),
        ("--dtype half -q awq", {"precision": "auto"}),
        ("--dtype bfloat16 -q fp8", {"precision": "fp8"}),
        ("""--override-generation-config '{"max_new_tokens": 7}'""", {"max_output_tokens": 7}),
        ("--override-generation-config.max_new_tokens 7", {"max_output_tokens": 7}),
        ("--otlp-traces-endpoint http://otel:4318", {"otlp_endpoint": "http://otel:4318"}),
        ("s3://b/m --load-format runai_streamer", {"load_format": "auto"}),
        (
            """--default-chat-template-kwargs '{"a": 1}' --default-chat-template-kwargs.b-c.d=false""",
            {"default_chat_template_kwargs": {"a": 1, "b-c": {"d": False}}},
        ),
        (
            "--speculative-config.method ngram --speculative-config.prompt_lookup_max 4 org/m",
            {"model": "org/m", "draft_model": None},
        ),
        (
            "--spec-model org/d --spec-tokens 3 -sc.revision v2",
            {"draft_model": "org/d", "draft_revision": "v2"},
        ),
        (
            "-tp 1 org/m --served-model-name a org/b",
            {"model": "org/m", "served_model_name": "a", "served_model_aliases": ["org/b"]},
        ),
        (
            "--served-model-name a b c",
            {"model": "mercury-mini", "served_model_name": "a", "served_model_aliases": ["b", "c"]},
        ),
        ("--lora-modules a=/x org/m", {"model": "org/m", "adapters": {"a": "/x"}}),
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
        settings_of("org/m -pp 2 --cpu-offload-gb 4 --max-num-seq 1 -q bitsandbytes --api-key a b")
    advice = ["--tensor-parallel-size", "int8 or int4", "max_num_seqs?", "--precision", "one key"]
    lines = str(caught.value).splitlines()[1:]
    assert [words in line for words, line in zip(advice, lines, strict=True)] == [True] * 5


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--device tpu", "'cpu', 'cuda'"),
        ("--device cuda --backend native", "does not run on device cuda"),
        ("--no-enable-chunked-prefill", "raise --chunk-size"),
        ("--max-logprobs 100", "may ask for 20"),
        ("--scheduling-policy fcfs", "give all keys one priority"),
        ("--tokenizer-mode mistral", "tokenizer's files"),
        ("--chat-template-content-format openai", "--chat-template"),
        ("--enable-log-requests", "--log-format json"),
        ("--enable-ssl-refresh", "takes a restart"),
        ("--disable-fastapi-docs", "/openapi.json"),
        ("--structured-outputs-config.disable_any_whitespace true", "leave out disable_any"),
        ("--otlp-traces-endpoint http://otel:4317", "4318"),
        ("--otlp-traces-endpoint grpc://otel:9", "not gRPC"),
        ("-sc.model org/d -sc.quantization fp8", "leave out quantization"),
        ("--speculative-config.method eagle3", "--draft-model"),
        ("--generation-config ./folder", "--override-generation-config"),
        ("--load-format gguf", "safetensors"),
        ("--enable-sleep-mode", "--min-replicas 0"),
        ("--mm-processor-cache-gb 0", "only text"),
        ("--kv-cache-memory-bytes 4G", "--kv-cache-tokens"),
        ("--cudagraph-capture-sizes 1 2 4", "--enforce-eager"),
        ("-dpl 2", "--address"),
        ("--served-model-name a b --lora-modules b=/x", "adapter b has the model's own name"),
    ],
)
def test_a_flag_that_would_be_dropped_is_refused_with_advice(line, advice):
    result = CliRunner().invoke(app, ["serve", "./absent", *shlex.split(line)])
    assert advice in f"{result.output}{result.exception}"
    assert result.exit_code != 0


@pytest.mark.parametrize(
    "line",
    [
        "a/b --model c/d",
        "--precision int8 --dtype float32",
        "--max-num-seqs 1 --max-sequences 2",
        "-dp 1 -dp 2",
        "--api-key",
        "--max-num-seqs",
        "--seed",
        "-sc.model a/b --spec-model c/d",
        "--enforce-eager --cuda-graphs",
        "--lora-modules a=/x a=/y",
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


def test_several_names_and_dotted_keys_in_a_file(settings_of, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text(
        "model: org/m\nserved-model-name: [a, b]\nspeculative-config.model: org/d\n"
        "enable-sleep-mode: false\nenforce-eager: true\n"
    )
    settings, _ = settings_of(f"--config {file}")
    assert (settings.names, settings.draft_model, settings.cuda_graphs) == (
        ("a", "b"),
        "org/d",
        False,
    )
    settings, _ = settings_of(f"--config {file} --served-model-name c d")
    assert (settings.model, settings.names) == ("org/m", ("c", "d"))
    with pytest.raises(MercuryError, match="put the model first"):
        settings_of(f"--config {file} --served-model-name c org/e")


def test_the_keywords_of_vllms_llm_class():
    given = {"seed": 0, "dtype": torch.bfloat16, "enforce_eager": True, "cpu_offload_gb": 0}
    unset = {"quantization": None, "tokenizer": None, "skip_tokenizer_init": False}
    assert translate(given | unset, str).settings == {
        "seed": 0,
        "precision": "bf16",
        "cuda_graphs": False,
    }
