"""Kills a process that has frozen. Ray may fail to, and its replacement would then never get its GPU."""

import os
import select
import signal
import subprocess
import sys
import threading
import time

_BEAT_SECONDS = 1.0
_MISSED_BEATS = 30


def die_if_frozen(beat_seconds: float = _BEAT_SECONDS) -> None:
    """Starts a watchdog process, and a thread that tells it that this process still runs."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(beat_seconds)]
    watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def beat() -> None:
        while watchdog.stdin and watchdog.poll() is None:
            watchdog.stdin.write(b".")
            time.sleep(beat_seconds)

    threading.Thread(target=beat, name="watchdog", daemon=True).start()


def _watch(pid: int, beat_seconds: float) -> None:
    """Counts waits and not seconds, so that a pause of the whole machine kills nothing."""
    missed = 0
    while missed < _MISSED_BEATS:
        if not select.select([0], [], [], 1.1 * beat_seconds)[0]:
            missed += 1
        elif os.read(0, 4096):
            missed = 0
        else:
            return
    if os.getppid() == pid:
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))
