"""Test-compiles a grammar in a subprocess, with limits on its time, memory and stack.

The compiler is native code that recurses, so a caller's schema could otherwise crash the server. This file is
also the subprocess's script, so it imports nothing from this project.
"""

import json
import queue
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

SECONDS = 5
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # Far less than the server's threads have, which compile the grammar again.
_MAX_PROCESSES = 4  # Each starts only when all the others are busy.
# The fuel also bounds the text that one mask may force, which can take seconds at the default.
LIMITS = LLParserLimits(initial_lexer_fuel=150_000, verbose_errors=False)
TOO_COMPLEX = f"it is too complex: compiling may take {SECONDS} s, 1 GB of memory and 1 MB of stack"

_idle: "queue.LifoQueue[subprocess.Popen[bytes] | None]" = queue.LifoQueue()
for _ in range(_MAX_PROCESSES):
    _idle.put(None)


def compile_error(lark: str) -> str:
    """Returns the reason why the grammar cannot be used, or an empty string if it compiles."""
    process, reply = _idle.get(), b""
    try:
        if process is None or process.poll() is not None:
            process = _start()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(lark).encode() + b"\n")
            process.stdin.flush()
            reply = process.stdout.readline()
    finally:
        if process and not reply:
            process.kill()
            process.communicate()
        _idle.put(process if reply else None)
    return str(json.loads(reply)) if reply else TOO_COMPLEX


def _start() -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    )
    assert process.stdout is not None
    if not process.stdout.readline():
        raise RuntimeError(f"the grammar compiler's process ended at once, with {process.wait()}")
    return process


def _serve(tokenizer: LLTokenizer) -> None:
    print(flush=True)
    for line in sys.stdin.buffer:
        signal.alarm(SECONDS)
        lark = json.loads(line)
        if not (fault := LLMatcher.validate_grammar(lark, limits=LIMITS)):
            LLMatcher(tokenizer, lark, log_level=0, limits=LIMITS).compute_bitmask()
        signal.alarm(0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    # The subprocess ignores Ctrl-C, and exits when its input closes after the server has drained.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[LLTokenizer("byte")]).start()
