"""Small helpers for files that users own or that must survive a kill."""

import codecs
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mercury_engines.errors import MercuryError


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in any Unicode encoding, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise MercuryError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise MercuryError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise MercuryError(f"{path} must hold a JSON object")
    return value


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise MercuryError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MercuryError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def write_json(path: Path, value: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block finishes."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def require_writable(folder: Path, advice: str) -> None:
    """Create `folder` and prove that files can be made in it."""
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
