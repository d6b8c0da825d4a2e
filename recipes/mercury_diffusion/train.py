"""Trains mercury-diffusion through the stages of stages.yaml. The same command resumes."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import yaml
from prompts import TEST_SETS, Mixture, chats, kept_back

BASE, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def write_rows(path: Path, rows: Iterable[tuple[str, str]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for system, question in rows:
            turns = [{"role": "system", "content": system}] if system else []
            row = {"messages": [*turns, {"role": "user", "content": question}]}
            print(json.dumps(row), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder of train-prompts.jsonl and the test sets"
    )
    parser.add_argument("output", type=Path, help="the folder for each stage's prompts and model")
    parser.add_argument("--first", type=int, default=1, help="the stage to begin with")
    parser.add_argument("--start-from", help="the model of the stage before that one")
    args = parser.parse_args()
    stages = yaml.safe_load(Path(__file__).with_name("stages.yaml").read_bytes())
    mixtures, model = [Mixture(**stage["mixture"]) for stage in stages], args.start_from
    if (args.first > 1) != bool(model):
        parser.error("--first and --start-from go together")
    args.output.mkdir(parents=True, exist_ok=True)
    write_rows(args.output / "calibration.jsonl", kept_back(args.data))
    for number, stage in enumerate(stages[args.first - 1 :], args.first):
        prompts, output = args.output / f"stage-{number}.jsonl", args.output / f"stage-{number}"
        write_rows(prompts, chats(mixtures[:number], args.data))
        flags = [f"--input={BASE}", f"--data={prompts}", f"--seed={number}", f"--output={output}"]
        flags += [f"--exclude={args.data / name}.jsonl" for name in TEST_SETS]
        flags += [f"--start-from={model}"] if model else []
        flags += [f"--teacher={model if mixtures[number - 1].answers_itself else TEACHER}"]
        flags += stage["flags"].split()
        command = [sys.executable, "-m", "mercury_serve", "convert", "--method=block", *flags]
        subprocess.run(command, check=True)
        model = output


if __name__ == "__main__":
    main()
