"""Tries a grammar in a process of its own, with limits on its time, memory and stack.

The compiler is native code that recurses, so a caller's schema could otherwise end the server. This
file is also that process's script, so it imports nothing of ours.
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
_STACK_BYTES = 2**20  # Far less than the threads have that compile it again.
_PROCESSES = 4  # At most. Each starts when all the others are busy.
# The fuel also bounds the text that one mask may force: at the default, that can take seconds.
LIMITS = LLParserLimits(initial_lexer_fuel=150_000, verbose_errors=False)
TOO_COMPLEX = f"it is too complex: compiling may take {SECONDS} s, 1 GB of memory and 1 MB of stack"

_idle: "queue.LifoQueue[subprocess.Popen[bytes] | None]" = queue.LifoQueue()
for _ in range(_PROCESSES):
    _idle.put(None)


def fault_in(lark: str) -> str:
    """Why the grammar cannot be used, or nothing."""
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
    signal.signal(
        signal.SIGINT, signal.SIG_IGN
    )  # It ends with its input, once the server has drained.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[LLTokenizer("byte")]).start()
