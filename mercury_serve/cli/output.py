"""What commands print. Results go to standard output; progress and errors go to standard error."""

import json
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import progress as bars
from rich.console import Console

from mercury_engines.progress import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_EVERY_SECONDS = 10.0


def printable(text: str) -> str:
    """Removes control characters, so that a model's or a server's text cannot command the terminal."""
    return _CONTROL.sub("", text)


def note(message: str) -> None:
    """Prints a message to standard error, on one line."""
    print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def show(result: Mapping[str, Any], as_json: bool, json_only: Sequence[str] = ()) -> None:
    """Prints a command's result to standard output, as JSON or as aligned names and values."""
    if as_json:
        print(json.dumps(result, indent=2))
        return
    shown = {name: value for name, value in result.items() if name not in json_only}
    width = max(map(len, shown))
    for name, value in shown.items():
        if name == "models":
            for each in value:
                print()
                show(each, as_json)
            print()
        else:
            print(f"{name.replace('_', ' '):<{width}}  {printable(_format(value))}")


def by_model(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns one model's result as it is, and those of several as a list for `show`."""
    if len(results) == 1:
        return dict(*results.values())
    return {"models": [{"name": name, **result} for name, result in results.items()]}


def show_table(heading: str, rows: Mapping[str, Mapping[str, Any]], columns: Sequence[str]) -> None:
    lines = [[heading, *(column.replace("_", " ") for column in columns)]]
    lines += [[name, *(_format(row[column]) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _format(value: Any) -> str:
    if isinstance(value, Mapping) and value.keys() == {"value", "low", "high"}:
        return "{value:.4g} ({low:.4g} to {high:.4g})".format(**value)
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_format(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(_format, value)) or "none"
    return "-" if value is None else str(value)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Yields a progress callback, which draws bars on a terminal and otherwise logs occasional lines."""
    if not sys.stderr.isatty():
        yield _LogLines()
        return
    columns = (*bars.Progress.get_default_columns(), bars.MofNCompleteColumn())
    display = bars.Progress(*columns, console=Console(stderr=True), speed_estimate_period=600)
    tasks: dict[str, bars.TaskID] = {}

    def advance(task: str, done: int, total: int) -> None:
        if task not in tasks:
            display.start()  # Started late, because downloads come first and draw their own bars.
            tasks[task] = display.add_task(task, total=total, completed=done)
        display.update(tasks[task], completed=done, total=total)

    try:
        yield advance
    finally:
        if tasks:
            display.stop()


class _LogLines:
    def __init__(self) -> None:
        self._last: tuple[str, int, float] = ("", 0, 0.0)
        self._first = (0, 0.0)
        """What was done, and when, at the current task's first report. A resumed task does not start at 0."""

    def __call__(self, task: str, done: int, total: int) -> None:
        last_task, last_done, last_time = self._last
        now = time.monotonic()
        if task != last_task or done < last_done:
            self._first = (done, now)
        if task != last_task or last_done != done == total or now - last_time >= _LOG_EVERY_SECONDS:
            (first_done, started), left = self._first, ""
            if first_done < done < total:
                seconds = (now - started) * (total - done) / (done - first_done)
                left = f", about {timedelta(seconds=round(seconds))} left"
            note(f"{task}: {done}/{total}{left}")
            self._last = (task, done, now)
