"""One run of a batch job: it stages the input, has the missing rows answered, and writes the output."""

import errno
import hashlib
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from mercury_engines import MercuryError
from mercury_serve.batch.command.coordinator import Assignment, JobTotals, Status
from mercury_serve.batch.command.files import StoragePath, lock_output
from mercury_serve.batch.command.layout import InputLayout, RowMaker
from mercury_serve.batch.command.output import Output
from mercury_serve.batch.command.parts import Input, InputFile, input_files
from mercury_serve.batch.command.sinks import answer_writers
from mercury_serve.batch.command.store import Index, Journal, Manifest
from mercury_serve.batch.command.task import Task
from mercury_serve.batch.command.workbooks import MAX_ROWS
from mercury_serve.batch.rows import Json
from mercury_serve.control.job_planner import JobGoal
from mercury_serve.protocol.errors import ApiError

Work = Callable[[Assignment, Callable[[], None]], Status]
"""Answers an assignment's rows. It periodically calls its second argument, which raises if the lock is lost."""


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    """A job as the command line describes it. Its progress is kept beside the output, in `OUT.mercury/`."""

    input: StoragePath
    output: Output
    layout: InputLayout
    max_row_length: int
    identity: Json
    """The model and the settings that the answers depend on."""
    task: Task = field(default_factory=Task)
    model_defaults: Json = field(default_factory=dict)
    """The model's sampling defaults, which say whether equal rows get equal answers."""
    goal: JobGoal
    overwrite: bool = False
    note: Callable[[str], None]

    def run(self, work: Work) -> tuple[Json, Status | None]:
        """Returns the counts of rows and tokens, and the workers' final status if any workers were needed."""
        files = self._input_files()
        with self._explaining_errors():
            self._folder.make_folder()
            with lock_output(self._folder, self.output.path) as check, self._scratch() as scratch:
                source = Input.copied(files, scratch, RowMaker(self.layout), self.max_row_length)
                layout = {name: value for name, value in asdict(self.layout).items() if value}
                manifest = self._manifest(
                    {
                        "input": source.digest,
                        **self.identity,
                        **self.task.identity,
                        **_as_json(layout),
                    }
                )
                if manifest.summary is not None and not manifest.may_retry:
                    self.note(f"{self.output} is already complete")
                    return manifest.summary, None
                manifest.summary = manifest.output_bytes = None
                source.maker.is_from_version_1 = manifest.is_from_version_1
                with closing(Index(scratch / "index.sqlite")) as index:
                    return self._complete(source, index, scratch, manifest, work, check)

    @contextmanager
    def staged(self) -> Iterator[tuple[Assignment, int]]:
        """Reads and checks the input as a run would, and yields its work and its number of rows.

        It leaves the output and the job's state alone.
        """
        with TemporaryDirectory() as name, closing(Index(database := Path(name, "index"))) as index:
            source = Input.copied(
                self._input_files(), Path(name), RowMaker(self.layout), self.max_row_length
            )
            total = self._stage(source, index)
            yield (
                Assignment(database, StoragePath.of(name), index.queue_missing(), self.goal),
                total,
            )

    @property
    def _folder(self) -> StoragePath:
        return StoragePath(self.output.path.system, f"{self.output}.mercury")

    def _input_files(self) -> list[InputFile]:
        if Path(self.input.path).resolve() == Path(str(self.output)).resolve():
            raise MercuryError("the output cannot be the input")
        try:
            files = input_files(self.input, self.output.path)
            if not self.input.is_local or not Path(self.input.path).is_fifo():
                files[0].path.open().close()
        except OSError as error:
            raise MercuryError(f"cannot read {self.input}: {error.strerror or error}") from None
        return files

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Yields a temporary folder. Its prefix is fixed per output, so a killed run's can be removed."""
        name = hashlib.sha256(str(self.output).encode()).hexdigest()[:16]
        near = Path(self._folder.path) if self.output.path.is_local else Path(gettempdir())
        prefix = "scratch-" if self.output.path.is_local else f"mercury-batch-{name}-"
        for stale in near.glob(f"{prefix}*"):
            shutil.rmtree(stale, ignore_errors=True)
        with TemporaryDirectory(prefix=prefix, dir=near, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def _manifest(self, identity: Json) -> Manifest:
        """Loads or starts a manifest. `overwrite` discards only another job's work, so this one resumes."""
        try:
            return self._own_manifest(identity) or Manifest.new(identity)
        except MercuryError as error:
            if self.overwrite:
                return Manifest.new(identity)
            advice = "name another output, or add --overwrite to start anew"
            raise MercuryError(f"{error}; {advice}") from None

    def _own_manifest(self, identity: Json) -> Manifest | None:
        earlier, size = Manifest.read(self._folder), self.output.size
        if earlier is None and self.output.exists:
            raise MercuryError(f"{self.output} exists, and is not from this job")
        if earlier is None or (earlier.summary is not None and size is None):
            return None
        if changed := earlier.differences(identity):
            raise MercuryError(f"{self.output} was begun with another {', '.join(changed)}")
        if earlier.summary is not None and size != earlier.output_bytes:
            raise MercuryError(f"{self.output} has been changed since it was written")
        return earlier

    def _complete(
        self,
        source: Input,
        index: Index,
        scratch: Path,
        manifest: Manifest,
        work: Work,
        check: Callable[[], None],
    ) -> tuple[Json, Status | None]:
        total = self._stage(source, index)
        journal = self._folder / manifest.id
        manifest.write(self._folder)
        self._remove_stale(journal)
        journal.make_folder()
        index.add_outcomes(Journal(journal).read())
        status = None
        if missing := index.queue_missing():
            self.note(f"{missing} of {total} rows to do")
            status = work(Assignment(scratch / "index.sqlite", journal, missing, self.goal), check)
            if status.failure:
                raise status.failure
            if left := missing - status.done:
                raise MercuryError(f"{left} rows are not done; run the same command again")
        totals = JobTotals()
        outcomes, in_parts = totals.counting(index.outcomes()), bool(self.output.part_suffix)
        writers = answer_writers(self.output.suffix, source, self.task, outcomes, in_parts)
        self.output.write(writers, f"{journal.path}/output", check)
        if totals.first_error:
            self.note(f"Rows that failed: {totals.rows_failed}. The first: {totals.first_error}")
        manifest.summary, manifest.output_bytes = totals.for_rerun().counts(), self.output.size
        manifest.may_retry = totals.may_retry
        manifest.write(self._folder)
        if totals.may_retry:
            self.note("Some failed through no fault of theirs; the same command tries those again")
        else:
            journal.remove()
        return totals.counts(), status

    def _stage(self, source: Input, index: Index) -> int:
        """Loads the input's rows into the index, refuses an unusable file, and returns the number of rows."""
        source.check()
        try:
            is_repeatable = partial(self.task.is_repeatable, model_defaults=self.model_defaults)
            total, usable = index.add_rows(source.rows(), is_repeatable)
            if usable and source.is_openai and (self.task.choices or self.task.schema is not None):
                raise MercuryError(
                    "--choices and --json-schema are for plain rows, not OpenAI's requests"
                )
            if not usable:
                first = next(source.rows(), None)
                if first and isinstance(first.request, ApiError):
                    raise MercuryError(f"no row can be used; {first.place}: {first.request}")
                raise MercuryError("no row can be used")
            index.refuse_repeated_ids()
            if self.output.suffix == ".xlsx" and total >= MAX_ROWS:
                raise MercuryError(
                    f"it has {total} rows, and a worksheet holds {MAX_ROWS}; write .csv"
                )
        except MercuryError as error:
            raise MercuryError(f"{self.input}: {error}") from None
        if names := ", ".join(sorted(source.maker.fields_used)):
            self.note(
                f"These columns are read as request fields: {names}. --keep-column leaves one as data"
            )
        if names := ", ".join(sorted(source.maker.fields_ignored)):
            self.note(
                f"These columns are data: {names}. --field-column reads one as a request field"
            )
        return total

    def _remove_stale(self, journal: StoragePath) -> None:
        """Removes the journal of a job that this one replaces, and the partial files of a killed run."""
        for child in self._folder.children():
            is_named_like_journal = len(Path(child.path).name) == len(Path(journal.path).name)
            if child.is_folder and child.path != journal.path and is_named_like_journal:
                child.remove()
        for child in [*self._folder.children(), *journal.children()]:
            if child.suffix == ".partial":
                child.remove()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            code = getattr(error, "errno", None)
            is_full = code in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(error)
            cause = "the disk is full" if is_full else error
            raise MercuryError(
                f"cannot write {self.output}: {cause}. "
                "Finished rows are kept, and the same command goes on from them"
            ) from None


def _as_json(fields: Json) -> Json:
    """Turns tuples into lists, so that the fields compare equal to those read back from JSON."""
    return {name: list(v) if isinstance(v, tuple) else v for name, v in fields.items()}
