"""With `log_format: json`, all that `mercury serve` prints is JSON lines."""

import signal
import subprocess
import sys

import pytest

from tests.support.servers import eventually, json_lines, loopback_only, mercury_serve, run_mercury


def records_in(text):
    records = json_lines(text)
    assert all({"time", "level", "logger", "message"} <= record.keys() for record in records)
    return records


@pytest.mark.parametrize("mode", ["--lite", pytest.param("--no-lite", marks=pytest.mark.ray)])
def test_from_start_up_to_shutdown(llama, tmp_path, capfd, mode):
    (config := tmp_path / "c.yaml").write_text("log-format: json\nenable-prefix-caching: true\n")
    flags = [mode, "--config", config, "--trust-remote-code", "--cache-dir", tmp_path]
    capfd.readouterr()
    printed = []

    def output():
        printed.extend(capfd.readouterr())
        return "".join(printed)

    with loopback_only(), mercury_serve(llama, *flags) as (server, process):
        assert server.chat(max_tokens=2).status_code == 200
        eventually(lambda: "Serving tiny at" in output())
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
    messages = "\n".join(record["message"] for record in records_in(output()))
    for expected in ("--trust-remote-code: not", "Packing int8 weights", "Serving tiny at"):
        assert expected in messages


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--log-format=json", "--port", "many"], "Invalid value for '--port'"),
        (["--log_format", "json", "-pp", "2"], "--tensor-parallel-size"),
        (["./absent", "--log-format", "json"], "does not exist"),
    ],
)
def test_an_error(flags, cause):
    result = run_mercury("serve", *flags)
    assert result.returncode != 0
    last = records_in(result.stdout + result.stderr)[-1]
    assert last["level"] == "error"
    assert cause in last["message"]


def test_a_crash_and_what_libraries_print():
    script = (
        "import os, warnings; from mercury_serve.logs import print_only_json; print_only_json(); "
        "os.write(1, b'\\x1b[33mfrom C \\xff\\n'); warnings.warn('old'); 1 / 0"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    printed, warning, crash = records_in(result.stdout + result.stderr)
    assert printed["message"] == "from C \ufffd"
    assert warning["level"] == "warning"
    assert "ZeroDivisionError" in crash["exception"]
