"""The disk cache of models exported for the CPU back ends. Each build is made once, and appears atomically."""

import os
import shutil
from abc import abstractmethod
from pathlib import Path

from filelock import FileLock

from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import BackendLoader
from mercury_engines.checksums import is_intact, warn_of_rebuild, write_checksums
from mercury_engines.files import replacing_folder, require_writable
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions, Variant
from mercury_engines.progress import Progress

_MANIFEST = "build.json"
_ADVICE = "set MERCURY_CACHE_DIR to a writable folder"


def cache_root(cache_dir: Path | None) -> Path:
    if chosen := cache_dir or os.environ.get("MERCURY_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mercury-serve"


def require_writable_cache(folder: Path) -> None:
    require_writable(folder, _ADVICE)


class PrebuiltLoader(BackendLoader):
    """The loader of a back end that runs from exported files. Once filled, its cache may be read-only."""

    cache_name: str
    version: int

    @abstractmethod
    def export(
        self, model: Model, precision: str, folder: Path, progress: Progress, variant: Variant
    ) -> None:
        """Writes the model's files into an empty folder."""

    def folder(self, model: Model, choice: BackendChoice, options: EngineOptions) -> Path:
        suffix = "".join(f"-{name}" for name, is_set in options.variant._asdict().items() if is_set)
        name = f"{model.build_name}-{choice.precision}{suffix}-v{self.version}"
        return cache_root(options.cache_dir) / self.cache_name / name

    def is_built(self, model: Model | None, choice: BackendChoice, options: EngineOptions) -> bool:
        if model and is_intact(self.folder(model, choice, options) / _MANIFEST):
            return True
        require_writable_cache(cache_root(options.cache_dir))
        return False

    def build(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> Path:
        folder = self.folder(model, choice, options)
        if is_intact(folder / _MANIFEST):
            return folder
        require_writable_cache(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not is_intact(folder / _MANIFEST):
                warn_of_rebuild(folder)
                shutil.rmtree(folder, ignore_errors=True)
                with replacing_folder(folder, _ADVICE) as scratch:
                    self.export(model, choice.precision, scratch, progress, options.variant)
                    write_checksums(scratch / _MANIFEST, list(scratch.iterdir()))
        return folder
