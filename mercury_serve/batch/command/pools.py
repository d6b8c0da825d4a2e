"""What runs a job's workers. Here is the pool of one, in this process."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mercury_serve.batch.command.desk import Assignment, Desk, Status
from mercury_serve.batch.command.hand import STRETCHES_AT_ONCE, Brief, Hand

Watch = Callable[[Status], None]
"""Told the status about twice a second. It raises to stop the run."""

WATCH_SECONDS = 0.5
_MOST_STRETCHES = 4096  # For each, Ray Data keeps a block in the driver's memory.


def stretches(
    rows: int, max_sequences: int, workers: int, most: int = _MOST_STRETCHES
) -> list[tuple[int, int]]:
    """Long enough to fill a batch, and short enough that every worker gets some."""
    size = max(
        -(-rows // most), min(2 * max_sequences, -(-rows // (4 * STRETCHES_AT_ONCE * workers)))
    )
    if workers == 1:
        size = max(size, max_sequences)
    return [(start, start + size) for start in range(0, rows, size)]


def in_this_process(assignment: Assignment, brief: Brief, watch: Watch) -> Status:
    desk, writer = Desk(assignment), ThreadPoolExecutor(1, "desk")

    async def ask_desk(method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(writer.submit(getattr(desk, method), *arguments))

    async def work() -> None:
        queue = iter(stretches(assignment.rows, brief.settings.max_sequences, 1, assignment.rows))

        async def lane() -> None:
            for start, end in queue:
                await hand.do(start, end)

        lanes = asyncio.gather(*(lane() for _ in range(STRETCHES_AT_ONCE)))
        try:
            while not lanes.done():
                await asyncio.wait([lanes], timeout=WATCH_SECONDS)
                watch(await ask_desk("status"))
            lanes.result()
        finally:
            lanes.cancel()
            await asyncio.gather(lanes, return_exceptions=True)

    hand = Hand(brief, ask_desk)
    try:
        asyncio.run(work())
        return desk.status()
    finally:
        hand.close()
        writer.shutdown()
        desk.close()
