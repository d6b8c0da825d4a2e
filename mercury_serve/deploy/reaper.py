"""Ends whatever is left of a private Ray, even if its driver was killed outright.

Ray's workers would hold their memory for another minute, and HAProxy would keep the port for good.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MARK = "RAY_REAPER_FOLDER"
_TIMEOUT_SECONDS = 3.0


@contextmanager
def reaper(folder: str) -> Iterator[None]:
    """Kills the processes started in the block, and removes `folder`, however this process exits."""
    command = [sys.executable, "-m", __name__, folder]
    # The reaper acts when its standard input closes, which happens even if this process is killed.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        # Without SPT_NOENV, a Ray worker's process title overwrites its environment, and so the mark.
        os.environ.update({_MARK: folder, "SPT_NOENV": "1"})
        try:
            yield
        finally:
            del os.environ[_MARK]


def _marked(folder: str) -> list[psutil.Process]:
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get(_MARK) == folder]


def _clear_up(folder: str) -> None:
    """Kills the marked processes repeatedly, because one may start another just before it is killed."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (left := _marked(folder)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _clear_up(sys.argv[1])
