"""Makes every line that a serving process and its children print a JSON object.

Ray, C libraries and Python itself print text that no logging handler sees. So standard output and error pass
through a small process, which also outlives a crash and so loses none of the last lines.
"""

import atexit
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LEVEL = re.compile(r"^(?:error|warning):|\b(?-i:ERROR|WARNING)\b", re.IGNORECASE)
_EXIT_SECONDS = 2.0
_STDOUT, _STDERR = 1, 2


def json_line(created: float, level: str, logger: str, message: str, /, **more: Any) -> str:
    stamp = datetime.fromtimestamp(created, UTC).isoformat(timespec="milliseconds")
    line = {"time": stamp, "level": level, "logger": logger, "message": message, **more}
    return json.dumps({name: value for name, value in line.items() if value is not None})


@cache
def wrap_output() -> None:
    """Applies until this process exits."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    command = [sys.executable, "-m", __name__]
    wrapper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert wrapper.stdin is not None
    originals = {number: os.dup(number) for number in (_STDOUT, _STDERR)}
    for number in originals:
        os.dup2(wrapper.stdin.fileno(), number)
    wrapper.stdin.close()

    @atexit.register
    def finish() -> None:
        sys.stdout.flush()
        for number, original in originals.items():
            os.dup2(original, number)
        with suppress(subprocess.TimeoutExpired):  # A child may still hold the pipe.
            wrapper.wait(_EXIT_SECONDS)


def _wrapped(line: str) -> str:
    with suppress(ValueError):
        if line.startswith('{"time": ') and json.loads(line):
            return line
    found = _LEVEL.search(line)
    level = found[0].rstrip(":").lower() if found else "info"
    return json_line(time.time(), level, "output", line)


if __name__ == "__main__":
    for raw in sys.stdin.buffer:
        if text := _COLOUR.sub("", raw.decode(errors="replace")).strip():
            sys.stderr.write(_wrapped(text) + "\n")
