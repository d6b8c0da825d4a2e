"""Copies a model from an object store, such as S3 or GCS, into the model cache, once for each machine."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, replacing, require_writable, write_json
from mercury_engines.models.sources.hub import METADATA, NO_GGUF, NotDownloadedError

logger = logging.getLogger(__name__)

_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss")


def download(url: str, revision: str | None, *, weights: bool, offline: bool) -> Path:
    """Returns the local copy of one version of the objects, which by default is the newest.

    Each version has its own folder. Processes that start together wait for the first, and one that is
    interrupted keeps its finished files.
    """
    from huggingface_hub import constants

    url = url.rstrip("/")
    if url.partition("://")[0] not in _SCHEMES:
        raise MercuryError(f"a model's URL must start with s3://, gs:// or abfs://, unlike {url}")
    root = Path(constants.HF_HOME) / "object-stores" / _digest(url)
    patterns = [*METADATA, "*.safetensors"] if weights else METADATA
    version = None if revision == "main" else revision
    cached = _cached(root, patterns, version)
    if cached and (offline or version):
        return cached
    if offline:
        raise NotDownloadedError(f"{url} is not in the model cache")
    try:
        return _synchronised(url, root, patterns, version)
    except _Unreachable as error:
        if cached is None:
            raise
        logger.warning("Using the cached copy: %s", error)
        return cached


def version_of(url: str, revision: str | None) -> str:
    """Returns the version that `download` would use."""
    if revision and revision != "main":
        return revision
    return download(url, None, weights=False, offline=False).name


class _Unreachable(MercuryError):
    """The store refused a call, or did not answer."""


class _Listing(NamedTuple):
    """A model's objects, as the store has them now."""

    system: Any
    paths: dict[str, str]
    version: str
    """A digest of their names, sizes and times."""


def _listed(url: str) -> _Listing:
    from pyarrow import fs

    with _reaching(url):
        system, prefix = fs.FileSystem.from_uri(url)
        listed = system.get_file_info(fs.FileSelector(prefix))
    objects: dict[str, Any] = {info.base_name: info for info in listed if info.is_file}
    if not {"config.json", "mercury.json"} & objects.keys():
        is_gguf = any(name.endswith(".gguf") for name in (url, *objects))
        raise MercuryError(f"{url}: {NO_GGUF if is_gguf else 'this folder has no config.json'}")
    names = _matching(sorted(objects), [*METADATA, "*.safetensors"])
    version = _digest([(n, objects[n].size, objects[n].mtime_ns) for n in names])
    return _Listing(system, {name: objects[name].path for name in names}, version)


def _synchronised(url: str, root: Path, patterns: list[str], wanted: str | None) -> Path:
    from pyarrow import fs

    system, paths, version = _listed(url)
    if wanted not in (None, version):
        raise MercuryError(
            f"the files at {_shown(url)} are no longer revision {wanted}, and this machine has no "
            f"copy of it; to serve the present files, set the revision to {version}"
        )
    folder = root / version
    if _cached(root, patterns, None) == folder:
        return folder
    require_writable(folder, "set HF_HOME to a writable folder")
    with FileLock(root / "lock"):
        for name in _matching(list(paths), patterns):
            if not (folder / name).exists():
                with _reaching(url), replacing(folder / name) as scratch:
                    fs.copy_files(paths[name], str(scratch), source_filesystem=system)
                    if _listed(url).version != version:
                        raise MercuryError(f"the files at {_shown(url)} changed while being copied")
        earlier = {name: files for name, files in _versions(root).items() if name != version}
        record = {"folder": version, "files": list(paths), "earlier": earlier}
        write_json(root / "latest.json", record)
    return folder


def _versions(root: Path) -> dict[str, list[str]]:
    """Returns the files of each version that was copied. The latest comes last."""
    if not (root / "latest.json").exists():
        return {}
    latest = read_json(root / "latest.json")
    return {**latest.get("earlier", {}), latest["folder"]: latest["files"]}


def _cached(root: Path, patterns: list[str], version: str | None) -> Path | None:
    versions = _versions(root)
    version = version or next(reversed(versions), "")
    if version not in versions:
        return None
    needed = _matching(versions[version], patterns)
    return root / version if all((root / version / name).exists() for name in needed) else None


def _shown(url: str) -> str:
    """Leaves out the query, which may hold credentials."""
    return url.partition("?")[0]


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise _Unreachable(f"cannot fetch {_shown(url)}: {error}") from error


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
