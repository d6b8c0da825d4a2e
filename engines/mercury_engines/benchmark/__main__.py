"""`python -m mercury_engines.benchmark`. It uses argparse, because the engine does not depend on Typer."""

import argparse
import json
import sys
from functools import partial

import torch

from mercury_engines.backends.registry import BACKENDS
from mercury_engines.benchmark.run import Cases, Row, run
from mercury_engines.benchmark.shapes import SHAPES
from mercury_engines.errors import MercuryError
from mercury_engines.options import KERNELS
from mercury_engines.sampling import Sampling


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
    add_list = partial(add, nargs="+", type=positive)
    precisions = ("auto", *BACKENDS["torch"].precisions)
    default_shapes = ["sdar-8b" if torch.cuda.is_available() else "tiny"]
    add("--shape", nargs="+", choices=SHAPES, default=default_shapes, help="the models' sizes")
    add("--backend", choices=BACKENDS, default="torch", help="what runs the model")
    add("--precision", choices=precisions, default="auto", help="bf16 on a GPU")
    add("--kernels", choices=("auto", *KERNELS), default="auto", help="for the torch back end")
    add_list("--batch", default=[1, 32], help="sequences at once")
    add_list("--width", default=[4, 16, 32, 64], help="positions a sequence, a step")
    add_list("--new-tokens", nargs="*", default=[512, 2048], help="answer lengths, if any")
    add_list("--steps", default=[8], help="steps for each block of 32 tokens")
    add("--prompt-tokens", type=positive, default=256, help="prompt length")
    add("--temperature", type=float, default=0.0, help="0 is greedy")
    add("--top-p", type=float, default=1.0, help="with a temperature")
    add("--frequency-penalty", type=float, default=0.0, help="for every sequence")
    add("--logprobs", type=int, help="how many of the likeliest tokens to report")
    add("--no-transformers", action="store_true", help="leave out the autoregressive baseline")
    add("--json", action="store_true", help="print the result as JSON, and its rows to stderr")
    return parser


def main() -> None:
    args = _parser().parse_args(namespace=Cases())

    def show(row: Row) -> None:
        line = "  ".join(f"{name} {value}" for name, value in row.items())
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

    try:
        sampling = Sampling(
            temperature=args.temperature,
            top_p=args.top_p,
            frequency_penalty=args.frequency_penalty,
            logprobs=args.logprobs,
            ignore_eos=True,
        )
        reports = [run(shape, args, sampling, show) for shape in args.shape]
    except MercuryError as error:
        sys.exit(f"error: {error}")
    if args.json:
        print(json.dumps({"reports": reports}, indent=2))


if __name__ == "__main__":
    main()
