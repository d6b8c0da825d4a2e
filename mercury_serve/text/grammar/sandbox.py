"""Test-compiles grammars and checks answers in subprocesses, with limits on their time, memory and stack.

The compiler is native code that recurses, and a pattern can backtrack for ever, so a caller's schema could
otherwise crash or stall the server. This file is also the subprocesses' script, so it imports nothing from
this project.
"""

import json
import queue
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from typing import Any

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
    reply = _ask("compile", lark)
    return TOO_COMPLEX if reply is None else reply


def schema_violation(schema: dict[str, Any], text: str) -> str:
    """Says how the JSON in `text` breaks the schema. Returns an empty string if it is valid."""
    reply = _ask("validate", json.dumps(schema), text)
    return f"could not be checked against its schema in {SECONDS} s" if reply is None else reply


def _ask(*task: str) -> str | None:
    """Returns None if the task went beyond a limit."""
    process, reply = _idle.get(), b""
    try:
        if process is None or process.poll() is not None:
            process = _start()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(task).encode() + b"\n")
            process.stdin.flush()
            reply = process.stdout.readline()
    finally:
        if process and not reply:
            process.kill()
            process.communicate()
        _idle.put(process if reply else None)
    return str(json.loads(reply)) if reply else None


def _start() -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    )
    assert process.stdout is not None
    if not process.stdout.readline():
        raise RuntimeError(f"the grammar compiler's process ended at once, with {process.wait()}")
    return process


def _compile(tokenizer: LLTokenizer, lark: str) -> str:
    if not (fault := LLMatcher.validate_grammar(lark, limits=LIMITS)):
        LLMatcher(tokenizer, lark, log_level=0, limits=LIMITS).compute_bitmask()
    return fault


def _validate(schema_text: str, text: str) -> str:
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    # As floats, 19.99 would be no multiple of 0.01.
    schema, value = (json.loads(each, parse_float=Decimal) for each in (schema_text, text))
    try:
        # Without a registry of its own, jsonschema would fetch any URL that a `$ref` names.
        fault = best_match(validator_for(schema)(schema, registry=Registry()).iter_errors(value))
    except Exception as error:  # The schema is the caller's, and may be wrong in any way.
        return f"could not be checked against its schema: {error!s:.200}"
    return f"breaks its schema at {fault.json_path:.200}: {fault.message:.300}" if fault else ""


def _serve(tokenizer: LLTokenizer) -> None:
    print(flush=True)
    for line in sys.stdin.buffer:
        signal.alarm(SECONDS)
        task, *arguments = json.loads(line)
        fault = _compile(tokenizer, *arguments) if task == "compile" else _validate(*arguments)
        signal.alarm(0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    # The subprocess ignores Ctrl-C, and exits when its input closes after the server has drained.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[LLTokenizer("byte")]).start()
