"""Races our models against OpenVINO GenAI and llama.cpp, in turns. Nothing else should run meanwhile."""

import argparse
import json
from dataclasses import asdict
from itertools import product
from pathlib import Path

from benchmarks.peers import entrants, report
from benchmarks.peers.contest import Contest, Turn, Workload
from benchmarks.peers.entrants import LITE, MAX_CLIENTS, PLAIN, RAY, Entrant
from benchmarks.peers.limits import measure_limits
from benchmarks.peers.weights import gguf_of, openvino_of
from mercury_engines import MercuryError
from mercury_engines.machine import usable_cores
from mercury_engines.models.sources.source import DEFAULT_MODEL, SMALL_MODEL
from mercury_serve.config import Settings
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add, models, contests = (
        parser.add_argument,
        [DEFAULT_MODEL, SMALL_MODEL],
        [report.PEERS, report.WITH_RAY],
    )
    add("files", nargs="+", type=Path, help="prompt files of conversations")
    add("--llama-cpp-python", type=Path, help="a Python that has llama-cpp-python[server]")
    add("--llama-server", type=Path)
    add("--openvino", type=Path, help="a Python that has openvino-genai and optimum-intel")
    add("--models", nargs="+", choices=models, default=models)
    add("--bits", type=int, nargs="+", choices=[8, 4], default=[8, 4])
    add(
        "--clients",
        type=int,
        nargs="+",
        choices=range(1, MAX_CLIENTS + 1),
        metavar="N",
        default=[1, 8],
    )
    add("--tokens", type=int, default=64, help="the most in an answer")
    add("--requests", type=int, default=6, help="the fewest in a turn")
    add(
        "--without",
        nargs="+",
        default=[],
        metavar="NAME",
        help="leave out entrants whose names hold this",
    )
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=usable_cores())
    add("--contests", nargs="+", choices=contests, default=[report.PEERS])
    add("--output", type=Path, default=Path("bench"), help="a folder; its other workloads are kept")
    options = parser.parse_args()
    for file in options.files:
        if not all(row.messages for row in read_rows(file)):
            raise MercuryError(f"{file} must hold conversations, not plain text")
    for program in (options.llama_cpp_python, options.llama_server, options.openvino):
        if program and not program.is_file():
            raise MercuryError(f"there is no program at {program}")
    return options


def field_of(options: argparse.Namespace, contest: str, model: str, bits: int) -> list[Entrant]:
    """Returns a contest's entrants, and makes the peers' weights. Their draft model is the base of ours."""
    folder, threads, has_draft = options.output, options.threads, model == SMALL_MODEL
    ours = entrants.mercury(model, bits, threads)
    if contest == report.WITH_RAY:  # Ray's health checks would not outlast the peers' turns.
        return [ours[LITE], ours[RAY]]
    field = [ours[LITE], ours[PLAIN]]
    if python := options.openvino:
        draft = openvino_of(python, DEFAULT_MODEL, 8, folder) if has_draft else None
        field += entrants.openvino(python, openvino_of(python, model, bits, folder), draft, threads)
    if program := options.llama_server:
        draft = gguf_of(DEFAULT_MODEL, 8, folder) if has_draft else None
        field += entrants.llama_server(
            program, gguf_of(model, bits, folder), draft, threads, max(options.clients)
        )
    if python := options.llama_cpp_python:
        field += entrants.llama_cpp_python(python, gguf_of(model, bits, folder), threads)
    return [each for each in field if not any(part in each.name for part in options.without)]


def main() -> None:
    options = parse()
    folder = options.output
    folder.mkdir(parents=True, exist_ok=True)
    facts = entrants.builds(options.llama_cpp_python, options.llama_server, options.openvino)
    limits = measure_limits(options.threads, folder)
    workloads = [
        Workload(file, clients, options.tokens, max(clients, options.requests))
        for file, clients in product(options.files, options.clients)
    ]
    record = folder / "turns.json"
    turns = [Turn(**turn) for turn in json.loads(record.read_bytes())] if record.exists() else []
    for model, bits, name in product(options.models, options.bits, options.contests):
        weights, text = f"{model}, {bits}", ModelText.load(Settings(model=model))
        again = {(name, weights, workload.file.stem, workload.clients) for workload in workloads}
        turns = [t for t in turns if (t.contest, t.weights, t.data, t.clients) not in again]
        contest = Contest(name, weights, field_of(options, name, model, bits), text, folder)
        for turn in contest.run(workloads, options.rounds):
            turns.append(turn)
            record.write_text(json.dumps(list(map(asdict, turns)), indent=1))
            rate = turn.tokens_per_second
            outcome = f"{rate:.1f} tokens a second" if rate else "stopped"
            print(
                f"{weights} bits, {turn.data}, {turn.clients} at once: {turn.entrant}: {outcome}",
                flush=True,
            )

    listed = (
        f"- {key}: {value}"
        for key, value in (facts | (limits.described() if limits else {})).items()
    )
    summary = "\n".join([report.table(turns), "", *listed])
    (folder / "table.md").write_text(summary + "\n")
    report.plot(turns, folder / "speed.png")
    print(f"\n{summary}\n\nThe table, the plot and the servers' logs are in {folder}.")


if __name__ == "__main__":
    try:
        main()
    except MercuryError as error:
        raise SystemExit(f"Error: {error}") from None
