"""Checks syntax, telling code that is broken from code that is only unfinished."""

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
_MULTILINE_TOKENS = {"/*": "*/", "`": "`", '"""': '"""', 'R"(': ')"'}
_POSITION = re.compile(r"process version.* row:(\d+), col:(\d+)")

warnings.filterwarnings("ignore", module=_NAME)  # Syntax warnings would log an answer's text.


class Verdict(NamedTuple):
    """The result of a syntax check. Code that has no fault and is not whole is merely unfinished."""

    fault: int | None = None
    """The offset, in characters, at which the text stops being the start of any valid program."""
    is_whole: bool = False
    is_indentation: bool = False


def check_syntax(language: Language, source: str) -> Verdict:
    """Checks `source`, which must end at the end of a line."""
    if language == "python":
        return _check_python(source)
    return _check_with_tree_sitter(language, source)


def parse(language: Language, source: str) -> tree_sitter.Node:
    return tree_sitter.Parser(_grammar(language)).parse(source.encode()).root_node


@cache
def _grammar(language: Language) -> tree_sitter.Language:
    module = importlib.import_module(f"tree_sitter_{language}")
    load = module.language_typescript if language == "typescript" else module.language
    return tree_sitter.Language(load())


def _check_python(source: str) -> Verdict:
    """Uses Python's own parser, since tree-sitter's grammar accepts empty blocks and wrong indentation."""
    try:
        compile(source, _NAME, "exec", _UNFINISHED_IS_FINE, dont_inherit=True)
    except SyntaxError as error:
        if error.msg == "incomplete input":
            return Verdict()
        lines = source.split("\n")
        row = min(error.lineno or len(lines), len(lines)) - 1
        # These errors are reported at the opening bracket or quote, but occur where the line ends.
        is_open = "never closed" in error.msg or "unterminated" in error.msg
        width = len(lines[row])
        column = width if is_open else min(max(0, (error.offset or 1) - 1), width)
        start = sum(len(line) + 1 for line in lines[:row])
        return Verdict(start + column, is_indentation=isinstance(error, IndentationError))
    except (ValueError, MemoryError, RecursionError):  # A null character, or too deep a nesting.
        return Verdict(max(0, len(source) - 1))
    return Verdict(is_whole=True)


def _check_with_tree_sitter(language: Language, source: str) -> Verdict:
    if not parse(language, source).has_error:
        return Verdict(is_whole=True)
    # Closing the open brackets settles most lines, ten times as fast as following the parser.
    if not parse(language, source + _closers(source) + "\n").has_error:
        return Verdict()
    fault = _first_fault(language, source)
    # A comment or a string may continue on the next line.
    for opener, closer in _MULTILINE_TOKENS.items():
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
    """Reads the error's offset from the parser's log. The tree shows how it recovered, not where it failed."""
    log: list[str] = []

    def note(kind: tree_sitter.LogType, message: str) -> None:
        if kind == tree_sitter.LogType.PARSE:
            log.append(message)

    data = source.encode()
    tree_sitter.Parser(_grammar(language), logger=note).parse(data)
    furthest, position = None, (0, 0)
    for message in log:
        if message.startswith("resume version"):  # Every possible parse has failed.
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
