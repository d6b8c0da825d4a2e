"""Finds `log_format` before `mercury serve` checks its arguments, so that their errors are JSON too."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import yaml


def asks_for_json(args: Sequence[str]) -> bool:
    """Reads the sources in their usual order, and leaves every fault in them for later."""
    given = _flag(args, "--log-format") or os.environ.get("MERCURY_LOG_FORMAT")
    return (given or _in_file(_flag(args, "--config"))) == "json" and "--help" not in args


def _flag(args: Sequence[str], name: str) -> str | None:
    words = [word for arg in args for word in arg.split("=", 1)]
    return next((value for flag, value in pairwise(words) if flag.replace("_", "-") == name), None)


def _in_file(path: str | None) -> object:
    with suppress(OSError, yaml.YAMLError):
        # A pipe can be read only once.
        values = yaml.safe_load(Path(path).read_bytes()) if path and Path(path).is_file() else None
        if isinstance(values, dict):
            return values.get("log_format", values.get("log-format"))
    return None
