"""What `mercury batch` shows while it works."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from mercury_serve.batch.command.coordinator import Assignment, Status
from mercury_serve.batch.command.worker import StatusCallback
from mercury_serve.cli.output import note

_LOG_EVERY_SECONDS = 10.0


@contextmanager
def batch_progress(assignment: Assignment, check: Callable[[], None]) -> Iterator[StatusCallback]:
    """Yields a callback that shows a job's status, as a bar on a terminal or as occasional log lines."""
    on_terminal = sys.stderr.isatty()
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TextColumn("{task.description}"))
    display = bars.Progress(*columns, console=Console(stderr=True), disable=not on_terminal)
    task = display.add_task("starting", total=assignment.rows)
    logged, was_late, rung = time.monotonic(), False, assignment.goal.quality

    def watch(status: Status) -> None:
        nonlocal logged, was_late, rung
        check()
        if status.failure:
            raise status.failure
        estimate, rows_remain = status.estimate, status.done < assignment.rows
        if estimate.rung != rung and rows_remain:
            note(f"New rows now run at quality {(rung := estimate.rung)}")
        if estimate.is_late and rows_remain and not was_late:
            was_late = True
            note(f"Warning: --finish-by cannot be met, even at quality {rung}. {_pace(status)}")
        display.update(task, completed=status.done, description=_pace(status))
        if not on_terminal and time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            note(f"Rows: {status.done}/{assignment.rows}. {_pace(status)}")

    if assignment.goal.finish_by <= time.time():
        note("Warning: the time of --finish-by has passed already")
    with display if on_terminal else nullcontext():
        yield watch


def _pace(status: Status) -> str:
    rate, left = status.estimate.rows_per_second, status.estimate.seconds_left
    workers = "1 worker" if status.workers == 1 else f"{status.workers} workers"
    if rate is None or left is None:
        return workers
    return f"{rate:.1f} rows a second, {timedelta(seconds=round(min(left, 1e9)))} left, {workers}"
