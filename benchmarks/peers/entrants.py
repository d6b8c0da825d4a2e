"""The servers that take turns, and how each is started."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OURS = LITE, RAY, PLAIN = "Mercury --lite", "Mercury on Ray", "Mercury autoregressive"
LLAMA_CPP, OPENVINO = "llama", "OpenVINO"
"""Every peer's name starts with one of these."""
CONTEXT = 2560  # The longest prompt of `mixed`, and an answer.
MAX_CLIENTS = 32


@dataclass(frozen=True)
class Entrant:
    name: str
    command: Sequence[str]
    """It is given `--port`."""
    is_peer: bool = False
    most_clients: int = MAX_CLIENTS
    """A peer's drafting is raced where it gains most: with one client."""
    fields: Mapping[str, Any] = field(default_factory=dict)


def mercury(model: str, bits: int, threads: int) -> dict[str, Entrant]:
    serve = [sys.executable, "-m", "mercury_serve", "serve", model, "--precision", f"int{bits}"]
    serve += ["--threads", str(threads), "--max-replicas", "1"]
    return {
        LITE: Entrant(LITE, [*serve, "--lite"]),
        PLAIN: Entrant(PLAIN, [*serve, "--lite", "--method", "autoregressive"]),
        RAY: Entrant(RAY, serve),
    }


def openvino(python: Path, folder: Path, draft: Path | None, threads: int) -> list[Entrant]:
    script = Path(__file__).with_name("openvino_server.py")
    command = [str(python), "-P", str(script), str(folder), "--threads", str(threads)]
    drafting = Entrant(f"{OPENVINO}, draft model", [*command, "--draft", str(draft)], True, 1)
    plain = Entrant(OPENVINO, command, True)
    return [plain, drafting] if draft else [plain]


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


def llama_server(
    program: Path, gguf: Path, draft: Path | None, threads: int, clients: int
) -> list[Entrant]:
    """Without a draft model, its second form drafts from n-grams."""
    command = [str(program), "--model", str(gguf), "--host", "127.0.0.1", "--threads", str(threads)]
    slots = ["--parallel", str(clients), "--ctx-size", str(clients * CONTEXT)]
    drafting = [*command, "--parallel", "1", "--ctx-size", str(CONTEXT), "--spec-type"]
    drafting += ["draft-simple", "--model-draft", str(draft)] if draft else ["ngram-mod"]
    return [
        Entrant("llama-server", [*command, *slots], True),
        Entrant(f"llama-server, {'draft model' if draft else 'n-grams'}", drafting, True, 1),
    ]


def builds(llama_cpp: Path | None, server: Path | None, openvino: Path | None) -> dict[str, str]:
    """What each peer says of its version, and of the instructions that it was compiled for."""
    describe = "import llama_cpp as l; print(l.__version__, l.llama_print_system_info().decode())"
    commands = {
        "llama-cpp-python": (llama_cpp, "-c", describe),
        "llama-server": (server, "--version"),
        OPENVINO: (openvino, "-c", "import openvino_genai as g; print(g.__version__)"),
    }
    return {
        name: " ".join(
            subprocess.check_output([program, *rest], stderr=subprocess.STDOUT, text=True).split()
        )
        for name, (program, *rest) in commands.items()
        if program
    }
