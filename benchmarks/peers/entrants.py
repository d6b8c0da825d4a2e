"""The servers that take turns, and how each is started."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OURS = LITE, RAY, PLAIN = "Mercury --lite", "Mercury on Ray", "Mercury autoregressive"
TRANSFORMERS = "transformers"
CONTEXT = 2560  # The longest prompt of `mixed`, and a long answer.
_MOST_CLIENTS = 32


@dataclass(frozen=True)
class Entrant:
    name: str
    command: Sequence[str]
    """It is given `--port`."""
    is_peer: bool = False
    most_clients: int = _MOST_CLIENTS
    """Drafting is raced where it gains most: with one client."""
    fields: Mapping[str, Any] = field(default_factory=dict)


def mercury(threads: int) -> dict[str, Entrant]:
    serve = [sys.executable, "-m", "mercury_serve", "serve", "--precision", "int8"]
    serve += ["--threads", str(threads), "--max-replicas", "1"]
    return {
        LITE: Entrant(LITE, [*serve, "--lite"]),
        PLAIN: Entrant(PLAIN, [*serve, "--lite", "--method", "autoregressive"]),
        RAY: Entrant(RAY, serve),
    }


def transformers(folder: Path, threads: int) -> Entrant:
    command = [sys.executable, "-m", "benchmarks.peers.transformers_server", str(folder)]
    return Entrant(TRANSFORMERS, [*command, "--threads", str(threads)], most_clients=1)


def llama_cpp_python(python: Path, gguf: Path, threads: int) -> list[Entrant]:
    command = [str(python), "-m", "llama_cpp.server", "--model", str(gguf), "--host", "127.0.0.1"]
    command += ["--n_threads", str(threads), "--n_threads_batch", str(threads)]
    command += ["--n_ctx", str(CONTEXT), "--verbose", "false"]
    command += ["--interrupt_requests", "false", "--flash_attn", "true"]
    drafting = ["--draft_model", "prompt-lookup-decoding", "--draft_model_num_pred_tokens", "2"]
    # It computes all logits anyway, and without this flag fails on long prompts.
    drafting += ["--logits_all", "true"]
    greedy = {"repeat_penalty": 1.0}
    return [
        Entrant("llama-cpp-python", [*command, "--logits_all", "false"], True, fields=greedy),
        Entrant("llama-cpp-python, n-grams", [*command, *drafting], True, 1, greedy),
    ]


def llama_server(program: Path, gguf: Path, threads: int, drafting: Sequence[str]) -> list[Entrant]:
    command = [str(program), "--model", str(gguf), "--host", "127.0.0.1", "--threads", str(threads)]
    command += ["--parallel", str(_MOST_CLIENTS), "--ctx-size", str(_MOST_CLIENTS * CONTEXT)]
    return [
        Entrant("llama-server", command, True),
        Entrant("llama-server, n-grams", [*command, *drafting], True, 1),
    ]


def builds(python: Path, program: Path | None) -> dict[str, str]:
    """What each peer says of its version, and of the instructions that it was compiled for."""
    describe = "import llama_cpp as l; print(l.__version__, l.llama_print_system_info().decode())"
    commands = {"llama-cpp-python": [python, "-c", describe]}
    commands |= {"llama-server": [program, "--version"]} if program else {}
    return {
        name: " ".join(
            subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).split()
        )
        for name, command in commands.items()
    }
