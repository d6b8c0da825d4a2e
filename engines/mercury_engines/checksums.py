"""Checksums for cached builds, since a crash can leave a file with the right size but wrong contents."""

import json
import logging
import os
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from mercury_engines.files import write_json

logger = logging.getLogger(__name__)


def write_checksums(manifest: Path, files: Iterable[Path]) -> None:
    """Records the checksums of `files`, which must be in the same folder as `manifest`."""
    write_json(manifest, {"crc32": {path.name: checksum(path) for path in files}})


def is_intact(manifest: Path) -> bool:
    try:
        sums = json.loads(manifest.read_bytes())["crc32"]
        return all(checksum(manifest.with_name(name)) == crc for name, crc in sums.items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def warn_of_rebuild(path: Path) -> None:
    if path.exists():
        logger.warning("%s is damaged or has no checksums, so it is made again", path)


def checksum(path: Path) -> int:
    status = os.stat(path)
    return _crc32(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(64)
def _crc32(path: Path, *version: int) -> int:
    """Cached, because start-up checks a file several times. `version` only serves as part of the cache key."""
    with path.open("rb") as file:
        return crc32_of(file.fileno())


def crc32_of(descriptor: int) -> int:
    crc = offset = 0
    while chunk := os.pread(descriptor, 2**20, offset):
        crc, offset = zlib.crc32(chunk, crc), offset + len(chunk)
    return crc
