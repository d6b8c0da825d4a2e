"""The cache of models as the CPU back ends read them. A build appears whole or not at all, and only once."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from mercury_engines.backends.native import export as native
from mercury_engines.backends.native.program import PROGRAM_VERSION
from mercury_engines.checksums import is_intact, note_rebuild, write_checksums
from mercury_engines.errors import MercuryError
from mercury_engines.files import require_writable
from mercury_engines.models.model import Model
from mercury_engines.options import USUAL, BackendChoice, Variant
from mercury_engines.progress import Progress, silent

GRAPH_VERSION = 2
"""Raise this when the exported graphs change: older builds are then passed over."""
_KINDS = {"onnxruntime": ("onnx", GRAPH_VERSION), "native": ("native", PROGRAM_VERSION)}
_MANIFEST = "build.json"
_ADVICE = "set MERCURY_CACHE_DIR to a writable folder"


def default_cache_dir() -> Path:
    if chosen := os.environ.get("MERCURY_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mercury-serve"


def cache_root(cache_dir: Path | None) -> Path:
    return (cache_dir or default_cache_dir()).expanduser()


def build_folder(
    model: Model, choice: BackendChoice, cache_dir: Path | None, variant: Variant = USUAL
) -> Path:
    kind, version = _KINDS[choice.backend]
    extras = "".join(f"-{name}" for name, is_set in variant._asdict().items() if is_set)
    return (
        cache_root(cache_dir) / kind / f"{model.fingerprint}-{choice.precision}{extras}-v{version}"
    )


def require_writable_cache(folder: Path) -> None:
    require_writable(folder, _ADVICE)


def is_built(folder: Path) -> bool:
    return is_intact(folder / _MANIFEST)


def build(
    model: Model,
    choice: BackendChoice,
    cache_dir: Path | None,
    progress: Progress = silent,
    variant: Variant = USUAL,
) -> Path:
    """The folder of the model's graphs or programs. A filled cache may be read-only."""
    folder = build_folder(model, choice, cache_dir, variant)
    if is_built(folder):
        return folder
    require_writable_cache(folder.parent)
    scratch = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if is_built(folder):
            return folder
        note_rebuild(folder)
        for stale in (scratch, folder):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            scratch.mkdir()
            _export(model, choice, scratch, progress, variant)
            write_checksums(scratch / _MANIFEST, list(scratch.iterdir()))
            scratch.rename(folder)
        except OSError as error:
            raise MercuryError(
                f"cannot write to {folder.parent}: {error.strerror}; {_ADVICE}"
            ) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _export(
    model: Model, choice: BackendChoice, folder: Path, progress: Progress, variant: Variant
) -> None:
    if choice.backend == "native":
        native.export(model, folder, progress)
    else:
        # Not at the top: serving from a filled cache does not need `onnx` loaded.
        from mercury_engines.backends.onnx.export import export

        export(model, choice.precision, folder, progress, variant=variant)
