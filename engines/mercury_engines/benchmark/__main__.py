"""`python -m mercury_engines.benchmark`. It uses argparse, so that it runs where only the engine does."""

import argparse
import json
import sys
from typing import Any

import torch

from mercury_engines.backends.choose import KERNELS
from mercury_engines.backends.names import PRECISIONS
from mercury_engines.benchmark.run import Cases, run
from mercury_engines.benchmark.shapes import SHAPES
from mercury_engines.errors import MercuryError


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mercury_engines.benchmark",
        description="Times a back end on published model shapes with dummy weights, beside transformers.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    usual = ["sdar-8b" if torch.cuda.is_available() else "tiny"]
    add("--shape", nargs="+", choices=SHAPES, default=usual, help="the models' sizes")
    add("--backend", choices=PRECISIONS, default="torch", help="what runs the model")
    add(
        "--precision",
        choices=("auto", "fp32", "bf16", "int8"),
        default="auto",
        help="bf16 on a GPU",
    )
    add("--kernels", choices=("auto", *KERNELS), default="auto", help="for the torch back end")
    add("--batch", nargs="+", type=positive, default=[1, 32], help="sequences at once")
    add(
        "--width",
        nargs="+",
        type=positive,
        default=[4, 16, 32, 64],
        help="positions a sequence, a step",
    )
    add("--new-tokens", nargs="+", type=positive, default=[512, 2048], help="answer lengths")
    add("--steps", nargs="+", type=positive, default=[8], help="steps for each block of 32 tokens")
    add("--prompt-tokens", type=positive, default=256, help="prompt length")
    add("--temperature", type=float, default=0.0, help="for the generation table")
    add("--no-transformers", action="store_true", help="leave out the autoregressive baseline")
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def _print(report: dict[str, Any]) -> None:
    for name, value in report.items():
        if not isinstance(value, list):
            print(f"{name.replace('_', ' ')}: {value}")
    for rows in filter(None, (report["steps"], report["generation"])):
        print("\n" + "  ".join(f"{name:>8}" for name in rows[0]))
        for row in rows:
            print("  ".join(f"{value:>{max(8, len(name))}}" for name, value in row.items()))
    print()


def main() -> None:
    given = _parser().parse_args()
    cases = Cases(
        backend=given.backend,
        precision=given.precision,
        kernels=given.kernels,
        batches=given.batch,
        widths=given.width,
        new_tokens=given.new_tokens,
        steps=given.steps,
        prompt_tokens=given.prompt_tokens,
        temperature=given.temperature,
        with_peer=not given.no_transformers,
    )
    reports = []
    try:
        for shape in given.shape:
            reports.append(run(shape, cases, lambda line: print(line, file=sys.stderr, flush=True)))
            if not given.json:
                _print(reports[-1])
    except MercuryError as error:
        sys.exit(f"error: {error}")
    if given.json:
        print(json.dumps({"reports": reports}, indent=2))


if __name__ == "__main__":
    main()
