"""Copies a model from an object store, such as S3 or GCS, into the model cache, once for each machine."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, replacing, require_writable, write_json
from mercury_engines.models.hub import METADATA, NO_GGUF, NotDownloadedError

logger = logging.getLogger(__name__)

_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss")


def download(url: str, *, weights: bool, offline: bool) -> Path:
    """Returns the local copy. If the objects have changed, a new copy is made beside the old one.

    Processes that start together wait for the first, and one that is interrupted keeps its finished files.
    """
    from huggingface_hub import constants

    url = url.rstrip("/")
    if url.partition("://")[0] not in _SCHEMES:
        raise MercuryError(f"a model's URL must start with s3://, gs:// or abfs://, unlike {url}")
    root = Path(constants.HF_HOME) / "object-stores" / _digest(url)
    patterns = METADATA + ["*.safetensors"] * weights
    if not offline:
        try:
            return _synchronised(url, root, patterns)
        except _Unreachable as error:
            if _last_copy(root, patterns) is None:
                raise
            logger.warning("Using the cached copy: %s", error)
    if (folder := _last_copy(root, patterns)) is None:
        raise NotDownloadedError(f"{url} is not in the model cache")
    return folder


class _Unreachable(MercuryError):
    """The store refused a call, or did not answer."""


def _synchronised(url: str, root: Path, patterns: list[str]) -> Path:
    from pyarrow import fs

    with _reaching(url):
        system, prefix = fs.FileSystem.from_uri(url)
        listed = system.get_file_info(fs.FileSelector(prefix))
    objects: dict[str, Any] = {info.base_name: info for info in listed if info.is_file}
    if not {"config.json", "mercury.json"} & objects.keys():
        is_gguf = any(name.endswith(".gguf") for name in (url, *objects))
        raise MercuryError(f"{url}: {NO_GGUF if is_gguf else 'this folder has no config.json'}")
    names = _matching(sorted(objects), [*METADATA, "*.safetensors"])
    folder = root / _digest([(n, objects[n].size, objects[n].mtime_ns) for n in names])
    if _last_copy(root, patterns) == folder:
        return folder
    require_writable(folder, "set HF_HOME to a writable folder")
    with FileLock(root / "lock"):
        for name in _matching(names, patterns):
            if not (folder / name).exists():
                with _reaching(url), replacing(folder / name) as scratch:
                    fs.copy_files(objects[name].path, str(scratch), source_filesystem=system)
        write_json(root / "latest.json", {"folder": folder.name, "files": names})
    return folder


def _last_copy(root: Path, patterns: list[str]) -> Path | None:
    if not (root / "latest.json").exists():
        return None
    latest = read_json(root / "latest.json")
    folder: Path = root / latest["folder"]
    is_whole = all((folder / name).exists() for name in _matching(latest["files"], patterns))
    return folder if is_whole else None


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise _Unreachable(f"cannot fetch {url.partition('?')[0]}: {error}") from error


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
