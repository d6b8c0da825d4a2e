"""Reads files that users wrote, and writes files atomically so that a kill cannot leave half of one."""

import codecs
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mercury_engines.errors import MercuryError


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object in any Unicode encoding, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise MercuryError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise MercuryError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise MercuryError(f"{path} must hold a JSON object")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def encoding_of(head: bytes) -> str:
    """Returns the encoding of a text file that starts with these bytes, judging by its byte-order mark."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, encoding_of(file.peek(2))) as text:
            return text.read()
    except OSError as error:
        raise MercuryError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise MercuryError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def write_json(path: Path, value: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` only if the `with` block succeeds."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def scratch_folder(folder: Path, advice: str) -> Iterator[Path]:
    """Yields `folder`, new and empty, and removes it afterwards. The caller must hold a lock on it."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir()
        yield folder
    except OSError as error:
        message = f"cannot write to {folder.parent}: {error.strerror}; {advice}"
        raise MercuryError(message) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_folder(path: Path, advice: str) -> Iterator[Path]:
    """Yields a scratch folder, which is renamed to `path` only if the `with` block succeeds."""
    with scratch_folder(path.with_name(f".{path.name}.partial"), advice) as scratch:
        yield scratch
        scratch.replace(path)


def require_writable(folder: Path, advice: str) -> None:
    """Creates `folder`, and checks that files can be created in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MercuryError(f"cannot write to {folder}: {error.strerror}; {advice}") from error


def require_version(manifest: dict[str, Any], supported: int, path: Path) -> None:
    found = manifest.get("format_version")
    if found != supported:
        raise MercuryError(
            f"{path} has format version {found!r}, and this release reads version {supported}; "
            "upgrade mercury-serve"
        )
