"""The cache of exported graphs. A build appears whole or not at all, and is made only once."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from mercury_engines.backends.setup import USUAL, Variant
from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, require_writable, write_json
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress, silent

GRAPH_VERSION = 2
"""Raise this when the exported graphs change: older builds are then passed over."""
_MANIFEST = "build.json"
_ADVICE = "set MERCURY_CACHE_DIR to a writable folder"


def default_cache_dir() -> Path:
    if chosen := os.environ.get("MERCURY_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mercury-serve"


def cache_root(cache_dir: Path | None) -> Path:
    return (cache_dir or default_cache_dir()).expanduser()


def build_folder(
    model: Model, precision: str, cache_dir: Path | None, variant: Variant = USUAL
) -> Path:
    extras = "".join(f"-{name}" for name, is_set in variant._asdict().items() if is_set)
    name = f"{model.fingerprint}-{precision}{extras}-v{GRAPH_VERSION}"
    return cache_root(cache_dir) / "onnx" / name


def require_writable_cache(folder: Path) -> None:
    require_writable(folder, _ADVICE)


def is_built(folder: Path) -> bool:
    try:
        sizes = read_json(folder / _MANIFEST)["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (MercuryError, KeyError, OSError):
        return False


def build(
    model: Model,
    precision: str,
    cache_dir: Path | None,
    progress: Progress = silent,
    variant: Variant = USUAL,
) -> Path:
    """The folder of the model's graphs. A filled cache may be read-only."""
    folder = build_folder(model, precision, cache_dir, variant)
    if is_built(folder):
        return folder
    from mercury_engines.backends.onnx.export import export  # Serving does not need `onnx` loaded.

    require_writable_cache(folder.parent)
    scratch = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if is_built(folder):
            return folder
        for stale in (scratch, folder):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            scratch.mkdir()
            export(model, precision, scratch, progress, variant=variant)
            sizes = {path.name: path.stat().st_size for path in scratch.iterdir()}
            write_json(scratch / _MANIFEST, {"format_version": GRAPH_VERSION, "sizes": sizes})
            scratch.rename(folder)
        except OSError as error:
            raise MercuryError(
                f"cannot write to {folder.parent}: {error.strerror}; {_ADVICE}"
            ) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder
