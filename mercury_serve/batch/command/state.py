"""A job's state folder, `OUT.mercury/`, and the manifest in it."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from mercury_engines import MercuryError
from mercury_engines.files import require_version
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.store import SEGMENT
from mercury_serve.offline.layout import everyday_fields
from mercury_serve.offline.rows import Json

FORMAT_VERSION = 3
INDEX = "index.sqlite"

# The command removes nothing from the folder but files with these names, which are its own inventions.
_UNFINISHED = re.compile(rf"(job\.json|output|{SEGMENT.pattern})\.[0-9a-f]{{8}}\.partial")
_IN_JOURNAL = re.compile(f"{SEGMENT.pattern}|{_UNFINISHED.pattern}")
_IN_SCRATCH = re.compile(rf"input-[0-9]+|{re.escape(INDEX)}")
_JOB_ID = re.compile("[0-9a-f]{32}")
_LEASE = re.compile(rb"(\w+( [0-9]+)?)?")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `job.json`. The field names are part of the stored format."""

    format_version: int = FORMAT_VERSION
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    identity: Json
    """Everything that the answers depend on."""
    files: list[str] = field(default_factory=list)
    """The receipts of the output's files that the job may replace."""
    summary: Json | None = None
    """This and `output_bytes` are set once the output is in place."""
    output_bytes: int | None = None
    may_retry: bool = False
    """Some rows failed through the server's fault, so the journal is kept for another run."""
    field_columns: list[str] = field(default_factory=list)
    """Those that the job reads as request fields without the flag, because it began in format version 1."""

    @property
    def is_outdated(self) -> bool:
        """Versions 1 and 2 have a narrower identity, and list no files."""
        return self.format_version < FORMAT_VERSION


@dataclass(frozen=True)
class StateFolder:
    path: StoragePath

    @classmethod
    def beside(cls, output: StoragePath) -> "StateFolder":
        return cls(StoragePath(output.system, f"{output}.mercury"))

    def require_no_foreign_files(self) -> None:
        """Refuses a folder in which someone else's file has one of the two names that a run writes to."""
        manifest, lock = self.path / "job.json", self.path / "lock"
        is_own = {
            manifest.path: not manifest.size or b'"format_version"' in (manifest.read() or b""),
            lock.path: not lock.size if lock.is_local else _LEASE.fullmatch(lock.read() or b""),
        }
        if foreign := [path for path, own in is_own.items() if not own]:
            raise MercuryError(
                f"{foreign[0]} was not written by mercury batch; move it, or name another output"
            )

    def read_manifest(self) -> Manifest | None:
        file = self.path / "job.json"
        if (data := file.read()) is None:
            return None
        try:
            fields = json.loads(data)
            if (version := fields.get("format_version")) not in (1, 2):
                require_version(fields, FORMAT_VERSION, Path(file.path))
            # Version 2 marked the jobs that it took up from version 1.
            if fields.pop("is_from_version_1", False) or version == 1:
                identity = fields["identity"]
                identity.pop("min_quality", None)  # It may now change between runs.
                fields["field_columns"] = everyday_fields(identity.get("keep_columns", ()))
            if not _JOB_ID.fullmatch(fields["id"]):
                raise ValueError
            return Manifest(**fields)
        except (ValueError, TypeError, AttributeError, KeyError):
            raise MercuryError(f"{file} is damaged") from None

    def write_manifest(self, manifest: Manifest) -> None:
        (self.path / "job.json").write(json.dumps(asdict(manifest), indent=2).encode())

    def journal(self, manifest: Manifest) -> StoragePath:
        return self.path / manifest.id

    def remove_journal(self, manifest: Manifest) -> None:
        self.journal(manifest).remove_named(_IN_JOURNAL)

    def remove_stale(self, manifest: Manifest) -> None:
        """Removes the journal of a job that this one replaces, and the unfinished files of a killed run."""
        for child in self.path.children():
            if _UNFINISHED.fullmatch(child.name):
                child.remove()
            elif child.is_folder and _JOB_ID.fullmatch(child.name):
                child.remove_named(_UNFINISHED if child.name == manifest.id else _IN_JOURNAL)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder. Its prefix is fixed per output, so a killed run's can be removed."""
        if self.path.is_local:
            near, prefix = Path(self.path.path), "scratch-"
        else:
            name = hashlib.sha256(self.path.path.encode()).hexdigest()[:16]
            near, prefix = Path(gettempdir()), f"mercury-batch-{name}-"
        for stale in filter(Path.is_dir, near.glob(f"{prefix}????????")):
            StoragePath.of(str(stale)).remove_named(_IN_SCRATCH)
        with TemporaryDirectory(prefix=prefix, dir=near, ignore_cleanup_errors=True) as folder:
            yield Path(folder)
