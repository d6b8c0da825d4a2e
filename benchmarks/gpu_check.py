"""`make gpu-check`: the GPU's tests and benchmarks, in one report. It needs only the engine.

Each part is a process with a time limit, and its rows are saved as they come, so a crash or a hang
loses no other part.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]


class Part(NamedTuple):
    title: str
    arguments: str
    """Python's."""
    seconds: int
    gigabytes: int = 0
    """Of GPU memory."""
    packages: tuple[str, ...] = ()


def _tests(title: str, files: str, seconds: int) -> Part:
    workers = f"-n {min(12, os.cpu_count() or 1)}" if util.find_spec("xdist") else ""
    arguments = f"-m pytest --confcutdir tests/gpu {files} -q -rsf --tb=short {workers}"
    return Part(title, arguments, seconds, packages=("pytest",))


def _timing(title: str, options: str, gigabytes: int = 24, seconds: int = 70) -> Part:
    usual = "--kernels triton --no-transformers --batch 1 64 --width 4 --new-tokens"
    return Part(title, f"-m mercury_engines.benchmark {usual} {options}", seconds, gigabytes)


PARTS = [
    _tests("Kernels against references", "tests/gpu/test_kernels.py", 180),
    _tests("The engine", "tests/gpu --ignore tests/gpu/test_kernels.py", 300),
    _timing("SDAR-8B in bf16", "512 --width 4 32", seconds=100),
    _timing("SDAR-8B in int8", "512 --precision int8"),
    _timing("SDAR-8B in fp8", "512 --precision fp8"),
    _timing("SDAR-8B in int4", "512 --precision int4"),
    _timing("After 4,096 tokens", "--prompt-tokens 4096 --batch 1 32", 48),
    _timing(
        "With top-p, a penalty and logprobs",
        "--batch 16 --temperature 0.7 --top-p 0.9 --frequency-penalty 0.5 --logprobs 5",
    ),
    _timing("SDAR-30B-A3B in bf16", "--shape sdar-30b-a3b --batch 1 32", 76, 100),
    _timing("SDAR-1.7B on TensorRT", "--shape sdar-1.7b --kernels auto --backend tensorrt", 8, 170)
    ._replace(packages=("onnx", "tensorrt")),
]  # fmt: skip


def obstacle(part: Part) -> str | None:
    if not torch.cuda.is_available():
        return "there is no CUDA device"
    if missing := [name for name in part.packages if not util.find_spec(name)]:
        return f"it needs {' and '.join(missing)}"
    has = torch.cuda.get_device_properties(0).total_memory / 1e9
    if has < part.gigabytes:
        return f"it needs {part.gigabytes} GB of GPU memory, and there are {has:.0f}"
    return None


def run(part: Part, report: Path) -> str:
    """Appends the part's output to the report, and returns how it ended."""
    if reason := obstacle(part):
        return f"not run, because {reason}"
    paths = os.pathsep.join(map(str, (ROOT / "engines", ROOT)))
    started = time.monotonic()
    with report.open("a") as output:
        try:
            code = subprocess.run(
                [sys.executable, "-u", *shlex.split(part.arguments)],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": paths},
                stdout=output,
                stderr=output,
                timeout=part.seconds,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"failed: it was stopped after {part.seconds} s"
    return f"{'failed' if code else 'passed'} in {time.monotonic() - started:.0f} s"


def check(parts: list[Part], report: Path) -> bool:
    """Whether something ran, and nothing failed."""

    def note(text: str) -> None:
        print(text, flush=True)
        with report.open("a") as output:
            print(text, file=output)

    report.write_text("")
    if torch.cuda.is_available():
        card, triton = torch.cuda.get_device_name(), metadata.version("triton")
        note(f"{card}, torch {torch.__version__}, Triton {triton}. All weights are dummies.")
    endings = []
    for part in parts:
        note(f"\n== {part.title}: python {part.arguments}")
        endings.append(run(part, report))
        note(f"== {part.title}: {endings[-1]}")
    outcomes = {ending[:6] for ending in endings}
    return "passed" in outcomes and "failed" not in outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    sys.exit(0 if check(PARTS, parser.parse_args().report) else 1)
