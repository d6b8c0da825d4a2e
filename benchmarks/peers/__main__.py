"""Runs mercury-mini, llama.cpp and transformers in turns. Nothing else should run meanwhile."""

import argparse
import json
import shlex
from dataclasses import asdict
from pathlib import Path

from benchmarks.peers import entrants, report
from benchmarks.peers.contest import LONG, SHORT, Contest, Turn, Workload
from benchmarks.peers.limits import measure_limits
from benchmarks.peers.weights import write_gguf
from mercury_engines import MercuryError
from mercury_engines.machine import usable_cores
from mercury_engines.models.model import Model
from mercury_serve.config import Settings
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText

_DRAFTING = "--spec-type ngram-mod"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, help="prompt files of conversations")
    add("--python", type=Path, required=True, help="one that has llama-cpp-python[server]")
    add("--llama-server", type=Path)
    add("--drafting", default=_DRAFTING, help="llama-server's flags for n-gram drafting")
    add("--clients", type=int, nargs="+", choices=range(1, 33), metavar="N", default=[1, 8, 32])
    add("--tokens", type=int, nargs="+", choices=[SHORT, LONG], default=[SHORT, LONG])
    add(
        "--without",
        nargs="+",
        default=[],
        metavar="NAME",
        help="leave out entrants whose names hold this",
    )
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=usable_cores())
    add(
        "--contests",
        nargs="*",
        choices=[report.PEERS, report.WITH_RAY],
        default=[report.PEERS, report.WITH_RAY],
    )
    add("--output", type=Path, default=Path("bench"), help="a folder; its other workloads are kept")
    options = parser.parse_args()
    for file in options.files:
        if not all(row.messages for row in read_rows(file)):
            raise MercuryError(f"{file} must hold conversations, not plain text")
    if options.llama_server and not options.llama_server.is_file():
        raise MercuryError(f"there is no llama-server at {options.llama_server}")
    return options


def main() -> None:
    options = parse()
    folder, threads = options.output, options.threads
    folder.mkdir(parents=True, exist_ok=True)
    text = ModelText.load(Settings())
    model, gguf = Model(text.source), folder / "model-q8_0.gguf"
    if not gguf.exists():
        write_gguf(model, gguf)
    facts = entrants.builds(options.python, options.llama_server) | measure_limits(
        model, threads, folder
    )

    ours = entrants.mercury(threads)
    peers = entrants.llama_cpp_python(options.python, gguf, threads)
    if options.llama_server:
        peers += entrants.llama_server(
            options.llama_server, gguf, threads, shlex.split(options.drafting)
        )
    baseline = entrants.transformers(text.source.folder, threads)
    # Ray has a contest of its own, since its health checks would not outlast the peers' turns.
    fields = {
        report.PEERS: [ours[entrants.LITE], ours[entrants.PLAIN], *peers, baseline],
        report.WITH_RAY: [ours[entrants.LITE], ours[entrants.RAY]],
    }
    workloads = [
        Workload(file, clients, tokens)
        for file in options.files
        for tokens in options.tokens
        for clients in options.clients
    ]
    record = folder / "turns.json"
    turns = [Turn(**turn) for turn in json.loads(record.read_bytes())] if record.exists() else []
    again = {
        (c, w.file.stem, w.clients, w.answer_tokens) for c in options.contests for w in workloads
    }
    turns = [t for t in turns if (t.contest, t.data, t.clients, t.answer_tokens) not in again]
    for name in options.contests:
        racing = [e for e in fields[name] if not any(part in e.name for part in options.without)]
        for turn in Contest(name, racing, text, folder).run(workloads, options.rounds):
            turns.append(turn)
            record.write_text(json.dumps(list(map(asdict, turns)), indent=1))
            rate = (
                f"{turn.tokens_per_second:.1f} tokens a second"
                if turn.tokens_per_second
                else "stopped"
            )
            print(
                f"{turn.data}, {turn.clients} at once, {turn.answer_tokens} tokens: {turn.entrant}: {rate}",
                flush=True,
            )

    summary = "\n".join(
        [report.table(turns), "", *(f"- {key}: {value}" for key, value in facts.items())]
    )
    (folder / "table.md").write_text(summary + "\n")
    report.plot(turns, folder / "speed.png")
    print(f"\n{summary}\n\nThe table, the plot and the servers' logs are in {folder}.")


if __name__ == "__main__":
    try:
        main()
    except MercuryError as error:
        raise SystemExit(f"Error: {error}") from None
