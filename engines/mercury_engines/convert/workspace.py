"""The output folder of a conversion, and the files from which an interrupted one resumes."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mercury_engines.errors import MercuryError
from mercury_engines.files import (
    read_json,
    replacing,
    require_version,
    require_writable,
    write_json,
)
from mercury_engines.models.model import Model
from mercury_engines.models.sources.hub import METADATA, hub_snapshot, weight_files
from mercury_engines.models.sources.source import MANIFEST, BaseReference

_WORK = "work"
_WORK_VERSION = 1
_JOB = "job.json"
_LOCK = "lock"
_BASE = "base"


class Workspace:
    """A job's output folder. The manifest is written last, so an unfinished one never loads as a model."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self._work = output / _WORK
        self.training_state = self._work / "training.pt"

    def shards(self) -> list[Path]:
        """Returns the files of recorded answers."""
        return sorted(self._work.glob("examples-*.safetensors"))

    def next_shard(self) -> Path:
        return self._work / f"examples-{len(self.shards()):05}.safetensors"

    def is_finished(self, job_id: str) -> bool:
        if not (self.output / MANIFEST).exists():
            return False
        if read_json(self.output / MANIFEST).get("training", {}).get("job") != job_id:
            raise MercuryError(
                f"{self.output} already holds another converted model; choose a new output folder"
            )
        return True

    @contextmanager
    def locked(self, answers_id: str, job_id: str) -> Iterator[None]:
        """Locks the folder. `answers_id` identifies the recorded examples, and `job_id` also the training."""
        # The work folder is deleted at the end, so refuse a folder that may hold the user's files.
        if not (self._work / _JOB).exists() and any(
            path.is_file() and path.name not in (_LOCK, f".{_JOB}.partial")
            for path in self.output.rglob("*")
        ):
            raise MercuryError(f"{self.output} is not empty; choose a new output folder")
        require_writable(self._work, "choose another output folder")
        try:
            with FileLock(self._work / _LOCK, timeout=0):
                self._claim(answers_id, job_id)
                yield
        except Timeout as error:
            raise MercuryError(f"another conversion is writing to {self.output}") from error
        shutil.rmtree(self._work)

    def keep_base(self, base: Model) -> BaseReference:
        """Refers to a hub model by its commit. A local one is linked or copied here, so the output can move."""
        folder = base.source.folder
        if snapshot := hub_snapshot(folder):
            return BaseReference(*snapshot, base.base_fingerprint)
        (self.output / _BASE).mkdir(exist_ok=True)
        metadata = (path for pattern in METADATA for path in folder.glob(pattern))
        for path in {*weight_files(folder), *metadata}:
            with replacing(self.output / _BASE / path.name) as scratch:
                scratch.unlink(missing_ok=True)
                try:
                    os.link(path.resolve(), scratch)
                except OSError:
                    shutil.copyfile(path, scratch)
        return BaseReference(_BASE, None, base.base_fingerprint)

    def _claim(self, answers_id: str, job_id: str) -> None:
        path = self._work / _JOB
        if path.exists():
            earlier = read_json(path)
            require_version(earlier, _WORK_VERSION, path)
            if earlier.get("answers") != answers_id:
                raise MercuryError(
                    f"{self.output} holds an unfinished conversion of another model, data or answer "
                    "length; repeat that command, or choose a new output folder"
                )
            if earlier.get("job") != job_id and self.training_state.exists():
                raise MercuryError(
                    f"{self.output} was part trained with other settings; repeat them, or delete "
                    f"{self.training_state} to train afresh on the same answers"
                )
        write_json(path, {"format_version": _WORK_VERSION, "answers": answers_id, "job": job_id})


def digest(*parts: object) -> str:
    """Identifies a job, or a part of one, by the `repr` of what it depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
