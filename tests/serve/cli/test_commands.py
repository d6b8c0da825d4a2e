import json
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mercury_engines import Engine
from mercury_serve.cli.main import app
from tests.support.checkpoints import EOS
from tests.support.pretend_tensorrt import pretend_tensorrt
from tests.support.servers import run_mercury


def mercury(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize("command", ["serve", "chat", "convert", "build", "bench", "doctor"])
def test_every_command_has_help(command):
    text = mercury(command, "--help").stdout
    assert f"{command} [OPTIONS]" in text
    assert ("--json" in text) == (command not in ("serve", "chat"))


def test_build_fills_the_cache_that_doctor_and_serve_read(llama, tmp_path):
    def doctor():
        return json.loads(mercury("doctor", llama, "--cache-dir", tmp_path, "--json").stdout)

    assert (doctor()["built"], doctor()["backend"], doctor()["problems"]) == (False, "native", [])
    result = mercury("build", llama, "--cache-dir", tmp_path, "--json")
    assert "Packing int8 weights" in result.stderr
    assert (Path(json.loads(result.stdout)["folder"]) / "weights.bin").exists()
    assert doctor()["built"]
    Engine.load(llama, cache_dir=tmp_path, progress=lambda *_: pytest.fail("built again"))


def test_doctor_and_build_take_every_model_of_a_file(llama, llama_copy, tmp_path):
    def doctor():
        return json.loads(mercury("doctor", "--config", config, "--json").stdout)

    entries = [
        {"model": str(llama), "served_model_name": "a"},
        {"model": str(llama_copy), "served_model_name": "b"},
    ]
    settings = {"cache_dir": str(tmp_path / "cache"), "models": entries}
    (config := tmp_path / "c.yaml").write_text(json.dumps(settings))
    built = json.loads(mercury("build", "--config", config, "--json").stdout)
    assert [(each["name"], each["backend"]) for each in built["models"]] == [
        ("a", "native"),
        ("b", "native"),
    ]
    assert ([each["built"] for each in doctor()["models"]], doctor()["problems"]) == (
        [True, True],
        [],
    )

    (llama_copy / "model.safetensors").write_bytes(b"")
    config.write_text(json.dumps(settings | {"keys_file": str(tmp_path / "absent")}))
    keys, model = doctor()["problems"]
    assert "absent" in keys
    assert model.startswith("b: ")
    assert "cut off" in model
    assert mercury("doctor", "--config", config).exit_code == 1


def test_doctor_reports_a_broken_model(llama_copy):
    (llama_copy / "model.safetensors").write_bytes(b"")
    result = mercury("doctor", llama_copy)
    assert result.exit_code == 1
    assert "cut off" in result.stdout


@pytest.mark.parametrize("data", [None, "notes.txt"])
def test_convert_makes_a_model_that_chat_can_use(llama, tmp_path, data):
    (tmp_path / "notes.txt").write_text("Some words of our own. " * 60)
    source = ["--data", tmp_path / data] if data else []
    small = ["--limit", 6, "--max-tokens", 6, "--epochs", 0.25]
    result = mercury(
        "convert",
        "--input",
        llama,
        "--steps",
        2,
        "--output",
        tmp_path / "out",
        *source,
        *small,
        "--json",
    )
    record = json.loads(result.stdout)
    assert (record["prompts"], record["held_out_prompts"], record["recipe"]["steps"]) == (5, 1, 2)
    assert "Training the denoiser" in result.stderr
    assert (
        "[5 tokens in"
        in mercury("chat", "Hi", "--model", tmp_path / "out", "--max-tokens", 5).stderr
    )


def test_chat_reads_a_pipe_and_keeps_escape_codes_from_the_terminal(serve_script):
    server, _ = serve_script([*b"[bold]\x1b[2JParis", EOS])
    assert mercury("chat", "--url", server.url, input="Capital?").stdout == "[bold][2JParis\n"


def test_chat_survives_a_terminal_that_cannot_show_the_answer(serve_script):
    server, _ = serve_script([*"café".encode(), EOS])
    assert (
        run_mercury("chat", "Hi", "--url", server.url, PYTHONIOENCODING="ascii").stdout == "caf?\n"
    )


def one_line_error(*arguments, **variables):
    result = run_mercury(*arguments, **variables)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("mode", ["--lite", "--no-lite"])
def test_serve_explains_a_bad_start_in_one_line(llama, llama_copy, tmp_path, mode):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in one_line_error(
            "serve", llama, mode, "--port", port
        )
    serve = ["serve", llama_copy, mode, "--port", port]
    assert "cannot write to" in one_line_error(
        *serve, MERCURY_CACHE_DIR=str(llama / "config.json" / "cache")
    )
    (llama_copy / "model.safetensors").write_bytes(b"cut")
    assert "is cut off" in one_line_error(*serve)
    assert "does not exist" in one_line_error("serve", tmp_path / "absent", mode, "--port", port)


def test_doctor_explains_a_gpus_back_end_and_whether_its_plans_are_built(
    llama, gpu, monkeypatch, tmp_path
):
    def doctor(model):
        result = CliRunner().invoke(
            app, ["doctor", str(model), "--cache-dir", str(tmp_path), "--json"]
        )
        return json.loads(result.stdout)

    pretend_tensorrt(monkeypatch)
    assert doctor(llama)["fallbacks"] == ["tensorrt", "torch with plain kernels"]
    monkeypatch.setenv("MERCURY_BACKEND", "tensorrt")
    before = doctor(llama)
    assert (before["backend"], before["built"], before["gpus"]) == (
        "tensorrt",
        False,
        ["Pretend (sm89)"],
    )
    CliRunner().invoke(
        app, ["build", str(llama), "--cache-dir", str(tmp_path)], catch_exceptions=False
    )
    assert doctor(llama)["built"]
