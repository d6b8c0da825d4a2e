"""Gives servers the same prompts in turns, and records each turn."""

import asyncio
import statistics
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.entrants import OURS, Entrant
from benchmarks.servers import Server, held_bytes, paused, running
from mercury_serve.bench.client import connect
from mercury_serve.bench.load import BenchRequest, RequestTiming, at_concurrency, timed_request
from mercury_serve.text.datasets import PromptRow, read_rows
from mercury_serve.text.model_text import ModelText

_PATIENCE_SECONDS = 30.0
_OUT_OF_THE_RACE = 0.75  # Of the fastest peer's rate. A slower one takes no further turn.
_STRIDE = 37  # Through a file that is sorted by kind, so that each turn gets some of every kind.


class Workload(NamedTuple):
    file: Path
    clients: int
    answer_tokens: int
    requests: int


@dataclass(frozen=True, kw_only=True)
class Turn:
    contest: str
    weights: str
    """The model and its bits."""
    data: str
    clients: int
    round: int
    entrant: str
    is_peer: bool
    seconds: float
    tokens_per_second: float | None = None
    """None if it was stopped, having taken longer than another peer."""
    first_token_ms: float | None = None
    text_checksum: int | None = None
    megabytes: float | None = None


class Contest:
    def __init__(
        self, name: str, weights: str, entrants: Sequence[Entrant], text: ModelText, logs: Path
    ) -> None:
        self._weights = weights
        self._name, self._entrants, self._text, self._logs = name, entrants, text, logs
        self._used: dict[Path, int] = {}

    def run(self, workloads: Sequence[Workload], rounds: int) -> Iterator[Turn]:
        with ExitStack() as stack:
            servers = {}
            for entrant in self._entrants:
                if any(workload.clients <= entrant.most_clients for workload in workloads):
                    log = stack.enter_context((self._logs / f"{entrant.name}.log").open("w"))
                    servers[entrant.name] = stack.enter_context(running(entrant.command, log))
            for workload in workloads:
                yield from self._rounds(workload, rounds, servers)

    def _rounds(
        self, workload: Workload, rounds: int, servers: dict[str, Server]
    ) -> Iterator[Turn]:
        racing = [e for e in self._entrants if workload.clients <= e.most_clients]
        for number in range(rounds):
            rows, turns = self._fresh_rows(workload), []
            for entrant in racing:
                server, peers = servers[entrant.name], [t.seconds for t in turns if t.is_peer]
                limit = max(_PATIENCE_SECONDS, min(peers)) if entrant.is_peer and peers else None
                with paused(other for name, other in servers.items() if name != entrant.name):
                    if number == 0:
                        self._warm_up(entrant, server, workload, rows[0])
                    turns.append(self._turn(entrant, server, workload, number, rows, limit))
                yield turns[-1]
            best = max((t.tokens_per_second or 0 for t in turns if t.is_peer), default=0)
            rates = {t.entrant: t.tokens_per_second or 0 for t in turns if t.entrant not in OURS}
            behind = {name for name, rate in rates.items() if rate < _OUT_OF_THE_RACE * best}
            racing = [entrant for entrant in racing if entrant.name not in behind]

    def _fresh_rows(self, workload: Workload) -> list[PromptRow]:
        """No server has them in its cache, unless the file has been gone through."""
        rows, start = in_mixed_order(read_rows(workload.file)), self._used.get(workload.file, 0)
        self._used[workload.file] = start + workload.requests
        return [rows[at % len(rows)] for at in range(start, start + workload.requests)]

    def _warm_up(
        self, entrant: Entrant, server: Server, workload: Workload, row: PromptRow
    ) -> None:
        """Puts the system prompt, if there is one, in the cache of each slot that will be used."""
        rows = [row.rephrased(f"Hello {n}") for n in range(workload.clients)]
        asyncio.run(ask(entrant, server, rows, workload.clients, 2))

    def _turn(
        self,
        entrant: Entrant,
        server: Server,
        workload: Workload,
        number: int,
        rows: Sequence[PromptRow],
        limit: float | None,
    ) -> Turn:
        file, clients, length, _ = workload
        turn = partial(
            Turn,
            contest=self._name,
            weights=self._weights,
            data=file.stem,
            clients=clients,
            round=number,
            entrant=entrant.name,
            is_peer=entrant.is_peer,
        )
        started = time.perf_counter()
        try:
            samples = asyncio.run(
                asyncio.wait_for(ask(entrant, server, rows, clients, length), limit)
            )
        except TimeoutError:
            seconds = time.perf_counter() - started
            while server.process.cpu_percent(1.0) > 10:  # It must not go on in another's turn.
                pass
            return turn(seconds=seconds)
        seconds = time.perf_counter() - started
        # Counted from the text, the same way for all: not every server reports its usage.
        tokens = sum(len(self._text.tokenizer.encode_text(sample.text)) for sample in samples)
        return turn(
            seconds=seconds,
            tokens_per_second=tokens / seconds,
            first_token_ms=1000 * statistics.median(s.first_token or s.whole for s in samples),
            text_checksum=zlib.crc32(repr(sorted(sample.text for sample in samples)).encode()),
            megabytes=held_bytes(server.process) / 1e6,
        )


async def ask(
    entrant: Entrant, server: Server, rows: Sequence[PromptRow], clients: int, length: int
) -> list[RequestTiming]:
    async with connect(server.url, None, timeout=86400) as client:
        fields = {"model": await client.first_model(), "max_tokens": length, "temperature": 0}
        calls = [BenchRequest(row, fields | dict(entrant.fields)) for row in rows]
        samples = await at_concurrency(partial(timed_request, client), calls, clients)
    if errors := [sample.error for sample in samples if sample.error]:
        raise RuntimeError(f"{entrant.name} failed {len(errors)} requests: {errors[0]}")
    return samples


def in_mixed_order(rows: Sequence[PromptRow]) -> list[PromptRow]:
    return [rows[at] for at in sorted(range(len(rows)), key=lambda at: at % _STRIDE)]
