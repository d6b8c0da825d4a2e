"""Clears up after a private Ray whose driver was killed outright.

Ray's own processes die with the driver, but HAProxy does not, and would keep the port.
"""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

_FOLDER = "RAY_JANITOR_FOLDER"


def start_janitor(folder: str) -> "subprocess.Popen[bytes]":
    """It waits for its standard input to close, which happens however this process ends."""
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        env=os.environ | {_FOLDER: folder},
        start_new_session=True,
    )


def _clear_up(folder: str) -> None:
    """Ends only a HAProxy whose configuration lies in this run's own folder."""
    for process in psutil.process_iter(["cmdline"]):
        program, *arguments = process.info["cmdline"] or [""]
        if program.endswith("haproxy") and any(
            argument.startswith(f"{folder}/") for argument in arguments
        ):
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _clear_up(os.environ[_FOLDER])
