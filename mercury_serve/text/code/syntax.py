"""Tells code that is broken from code that is only unfinished."""

import ast
import codeop
import importlib
import re
import warnings
from functools import cache
from typing import NamedTuple

import tree_sitter

from mercury_serve.protocol.formats import Language

_NAME = "<answer>"
_UNFINISHED_IS_FINE = ast.PyCF_ONLY_AST | codeop.PyCF_ALLOW_INCOMPLETE_INPUT  # type: ignore[attr-defined]
_BRACKETS = re.compile(
    r"""(?s)//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|([][(){}])"""
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_LONG_TOKENS = {"/*": "*/", "`": "`", '"""': '"""', 'R"(': ')"'}
_POSITION = re.compile(r"process version.* row:(\d+), col:(\d+)")

warnings.filterwarnings("ignore", module=_NAME)  # They would put an answer's text in the log.


class Verdict(NamedTuple):
    fault: int | None = None
    """Where the text stops being the start of any program, in characters."""
    is_whole: bool = False
    is_indentation: bool = False


def judge(language: Language, source: str) -> Verdict:
    """`source` ends where a line does."""
    return _judge_python(source) if language == "python" else _judge_by_grammar(language, source)


def parse(language: Language, source: str) -> tree_sitter.Node:
    return tree_sitter.Parser(_grammar(language)).parse(source.encode()).root_node


@cache
def _grammar(language: Language) -> tree_sitter.Language:
    module = importlib.import_module(f"tree_sitter_{language}")
    load = module.language_typescript if language == "typescript" else module.language
    return tree_sitter.Language(load())


def _judge_python(source: str) -> Verdict:
    """By Python's own parser: tree-sitter's grammar lets empty blocks and wrong indentation pass."""
    try:
        compile(source, _NAME, "exec", _UNFINISHED_IS_FINE, dont_inherit=True)
    except SyntaxError as error:
        if error.msg == "incomplete input":
            return Verdict()
        lines = source.split("\n")
        row = min(error.lineno or len(lines), len(lines)) - 1
        # These are reported where they open, but go wrong where the line ends.
        is_open = "never closed" in error.msg or "unterminated" in error.msg
        column = (
            len(lines[row]) if is_open else min(max(0, (error.offset or 1) - 1), len(lines[row]))
        )
        start = sum(len(line) + 1 for line in lines[:row])
        return Verdict(start + column, is_indentation=isinstance(error, IndentationError))
    except (ValueError, MemoryError, RecursionError):  # A null character, or nesting without end.
        return Verdict(max(0, len(source) - 1))
    return Verdict(is_whole=True)


def _judge_by_grammar(language: Language, source: str) -> Verdict:
    if not parse(language, source).has_error:
        return Verdict(is_whole=True)
    # Closing the open brackets settles most lines, ten times as fast as following the parser.
    if not parse(language, source + _closers(source) + "\n").has_error:
        return Verdict()
    fault = _first_fault(language, source)
    for opener, closer in _LONG_TOKENS.items():  # A comment or string may go on in the next line.
        if fault is not None and opener in source:
            closed = _first_fault(language, source + closer)
            fault = None if closed is None or closed >= len(source) else max(fault, closed)
    return Verdict(fault)


def _closers(source: str) -> str:
    waiting: list[str] = []
    for bracket in filter(None, _BRACKETS.findall(source)):
        if bracket in _CLOSERS:
            waiting.append(_CLOSERS[bracket])
        else:
            del waiting[-1:]
    return "".join(reversed(waiting))


def _first_fault(language: Language, source: str) -> int | None:
    """Read from the parser's log, since its tree shows how it recovered and not where it failed."""
    log: list[str] = []

    def note(kind: tree_sitter.LogType, message: str) -> None:
        if kind == tree_sitter.LogType.PARSE:
            log.append(message)

    data = source.encode()
    tree_sitter.Parser(_grammar(language), logger=note).parse(data)
    furthest, position = None, (0, 0)
    for message in log:
        if message.startswith("resume version"):  # Every reading of the text has failed.
            break
        if at := _POSITION.match(message):
            position = int(at[1]), int(at[2])
        elif message == "detect_error lookahead:end":
            return None
        elif message.startswith("detect_error"):
            furthest = max(position, furthest or position)
    if furthest is None:
        return None
    row, column = furthest
    offset = sum(len(line) + 1 for line in data.split(b"\n")[:row]) + column
    rest = data[offset:].decode(errors="ignore").lstrip()
    return len(source) - len(rest) if rest else None
