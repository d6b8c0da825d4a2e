"""One run of a batch job: it stages the input, has the missing rows answered, and writes the output."""

import errno
import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from mercury_engines import MercuryError
from mercury_serve.batch.command.coordinator import Assignment, JobTotals, Status
from mercury_serve.batch.command.files import Lock, StoragePath, lock_output
from mercury_serve.batch.command.identity import differences
from mercury_serve.batch.command.migration import migrated, receipts_of, stored_identity
from mercury_serve.batch.command.output import Output
from mercury_serve.batch.command.parts import Copies, Input, InputFile, copy_files, input_files
from mercury_serve.batch.command.planner import JobGoal
from mercury_serve.batch.command.sinks import answer_writers
from mercury_serve.batch.command.state import INDEX, Manifest, StateFolder
from mercury_serve.batch.command.store import Index, Journal
from mercury_serve.batch.command.tables.source import CHECK_ENCODING, InputLayout
from mercury_serve.batch.command.tables.workbooks import MAX_ROWS
from mercury_serve.offline.rows import Json
from mercury_serve.offline.task import RowTask
from mercury_serve.protocol.errors import ApiError

Work = Callable[[Assignment, Callable[[], None]], Status]
"""Answers an assignment's rows. It periodically calls its second argument, which raises if the lock is lost."""


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    """A job as the command line describes it. Its progress is kept beside the output, in `OUT.mercury/`."""

    input: StoragePath
    other_inputs: Sequence[StoragePath] = ()
    """The other files that the job reads, such as its schema."""
    output: Output
    layout: InputLayout
    max_row_length: int
    identity: Json
    """The model and the settings that the answers depend on."""
    task: RowTask = field(default_factory=RowTask)
    model_defaults: Json = field(default_factory=dict)
    """The model's sampling defaults, which say whether equal rows get equal answers."""
    goal: JobGoal
    overwrite: bool = False
    note: Callable[[str], None]

    def run(self, work: Work) -> tuple[Json, Status | None]:
        """Returns the counts of rows and tokens, and the workers' final status if any workers were needed."""
        files, state = self._input_files(), self._state
        with self._explaining_errors():
            state.require_no_foreign_files()
            state.path.make_folder()
            with lock_output(state.path, self.output.path) as lock, state.scratch() as scratch:
                copies, digest = copy_files(files, scratch, self.layout, self.max_row_length)
                layout = {name: value for name, value in asdict(self.layout).items() if value}
                identity = {"input": digest, **self.identity, **self.task.identity, **layout}
                resumed = self._resumed(identity := json.loads(json.dumps(identity)))
                manifest = resumed or Manifest(identity=identity, files=self._earlier_receipts())
                if manifest.summary and not manifest.may_retry:
                    self.note(f"{self.output} is already complete")
                    return manifest.summary, None
                source = self._source(copies, manifest.field_columns)
                with closing(Index(scratch / INDEX)) as index:
                    total = self._stage(source, index, is_resumed=bool(resumed))
                    manifest = self._begin(manifest, source, index)
                    journal, missing = state.journal(manifest), index.queue_missing()
                    assignment = Assignment(scratch / INDEX, journal, missing, self.goal)
                    status = self._answer(assignment, total, work, lock) if missing else None
                    return self._finish(manifest, source, index, lock), status

    @contextmanager
    def staged(self) -> Iterator[tuple[Assignment, int]]:
        """Reads and checks the input as a run would, and yields its work and its number of rows.

        It leaves the output and the job's state alone.
        """
        with TemporaryDirectory() as name, closing(Index(database := Path(name, INDEX))) as index:
            copies, _ = copy_files(
                self._input_files(), Path(name), self.layout, self.max_row_length
            )
            total, journal = self._stage(self._source(copies), index), StoragePath.of(name)
            yield Assignment(database, journal, index.queue_missing(), self.goal), total

    @property
    def _state(self) -> StateFolder:
        return StateFolder.beside(self.output.path)

    def _input_files(self) -> list[InputFile]:
        """Refuses a job that would write where it reads. Only its own output may lie among its parts."""

        @cache
        def own_files() -> list[StoragePath]:
            return self.output.own_files(self._earlier_receipts())

        def is_output(path: StoragePath) -> bool:
            if not self._is_written(path):
                return False
            if any(path.name == own.name and path.lies_in(own) for own in own_files()):
                return True
            raise self._overlap(path)

        if self._is_written(self.input):
            raise self._overlap(self.input)
        for path in self.other_inputs:  # A folder of parts may hold other files, and keeps them.
            if not self.output.part_suffix and path.lies_in(self.output.path):
                raise MercuryError(f"the output cannot be {path}, which the job reads")
        try:
            files = input_files(self.input, is_output)
            if not self.input.is_local or not Path(self.input.path).is_fifo():
                files[0].path.open().close()
        except OSError as error:
            raise MercuryError(f"cannot read {self.input}: {error.strerror or error}") from None
        return files

    def _is_written(self, path: StoragePath) -> bool:
        return path.lies_in(self.output.path) or path.lies_in(self._state.path)

    def _overlap(self, path: StoragePath) -> MercuryError:
        return MercuryError(f"the output cannot be the input, or hold any of it, such as {path}")

    def _earlier_receipts(self) -> list[str]:
        """Returns those of the stored manifest, whichever job it is of."""
        try:
            return receipts_of(self._state.read_manifest(), self.output)
        except MercuryError:
            return []

    def _resumed(self, identity: Json) -> Manifest | None:
        """Returns this job's stored manifest. `overwrite` discards only another job's work."""
        try:
            return self._own_manifest(identity)
        except MercuryError as error:
            if self.overwrite:
                return None
            advice = "name another output, or add --overwrite to start anew"
            raise MercuryError(f"{error}; {advice}") from None

    def _own_manifest(self, identity: Json) -> Manifest | None:
        earlier, size = self._state.read_manifest(), self.output.size
        if earlier is None and self.output.exists:
            raise MercuryError(f"{self.output} exists, and is not from this job")
        if earlier is None or (earlier.summary is not None and size is None):
            return None
        if changed := differences(stored_identity(earlier, identity), identity):
            raise MercuryError(f"{self.output} was begun with another {', '.join(changed)}")
        if earlier.summary is not None and size != earlier.output_bytes:
            raise MercuryError(f"{self.output} has another format or content than the job wrote")
        if earlier.is_outdated:  # Its identity is too narrow to be sure that it is this job.
            if self.overwrite and earlier.summary and not earlier.may_retry:
                return None
            self.note(
                "An earlier release began this job. It did not record a draft model or the text of a "
                "chat template, so these are taken to be unchanged"
            )
        return replace(earlier, identity=identity)

    def _replaceable(self, receipts: list[str]) -> list[StoragePath]:
        """With `overwrite`, the one file that the user has named may be replaced, whoever wrote it."""
        if self.overwrite and not self.output.part_suffix:
            return []
        return self.output.replaceable(receipts)

    def _begin(self, manifest: Manifest, source: Input, index: Index) -> Manifest:
        """Records that the job is under way, and gives the index the rows that are finished."""
        state = self._state
        if manifest.is_outdated:
            manifest = migrated(manifest, self.output, self.task, source, index, self.note)
        self._replaceable(manifest.files)
        manifest = replace(manifest, summary=None, output_bytes=None)
        state.write_manifest(manifest)
        state.remove_stale(manifest)
        state.journal(manifest).make_folder()
        finished = Journal(state.journal(manifest)).read()
        index.add_outcomes((number, outcome.encode()) for number, outcome in finished)
        return manifest

    def _answer(self, assignment: Assignment, total: int, work: Work, lock: Lock) -> Status:
        self.note(f"{assignment.rows} of {total} rows to do")
        status = work(assignment, lock.check)
        if status.failure:
            raise status.failure
        if left := assignment.rows - status.done:
            raise MercuryError(f"{left} rows are not done; run the same command again")
        return status

    def _finish(self, manifest: Manifest, source: Input, index: Index, lock: Lock) -> Json:
        """Writes the output, and returns its counts."""
        state, output, totals = self._state, self.output, JobTotals()
        outcomes, in_parts = totals.counting(index.outcomes()), bool(output.part_suffix)
        writers = answer_writers(output.suffix, source, self.task, outcomes, in_parts)
        lock.confirm()
        with output.staging(writers, state.journal(manifest)) as staged:
            lock.confirm()
            replaced, receipts = self._replaceable(manifest.files), [s.receipt for s in staged]
            # Wherever a run is killed from here on, the next one knows both the old files and the new.
            known = [*manifest.files, *output.listed_receipts(), *receipts]
            state.write_manifest(replace(manifest, files=known))
            output.publish(staged, replaced, lock.confirm)
        if totals.first_error:
            self.note(f"Rows that failed: {totals.rows_failed}. The first: {totals.first_error}")
        summary = totals.for_rerun().counts()
        lock.confirm()
        state.write_manifest(
            replace(
                manifest,
                files=receipts,
                summary=summary,
                output_bytes=output.size,
                may_retry=totals.may_retry,
            )
        )
        if totals.may_retry:
            self.note("Some failed through no fault of theirs; the same command tries those again")
        else:
            state.remove_journal(manifest)
        return totals.counts()

    def _source(self, copies: Copies, field_columns: Sequence[str] = ()) -> Input:
        flagged = (*self.layout.field_columns, *field_columns)
        return Input(copies, replace(self.layout, field_columns=flagged))

    def _stage(self, source: Input, index: Index, is_resumed: bool = False) -> int:
        """Loads the input's rows into the index, refuses an unusable file, and returns the number of rows."""
        try:
            is_repeatable = partial(self.task.is_repeatable, model_defaults=self.model_defaults)
            total, usable = index.add_rows(source.rows(), is_repeatable)
            # A job that an earlier release began with these flags cannot be resumed without them.
            flags = [] if is_resumed else self.layout.flags_for_plain_rows
            if self.task.labels or self.task.schema is not None:
                flags.append("--choices" if self.task.labels else "--json-schema")
            if usable and source.is_openai and flags:
                raise MercuryError(f"{flags[0]} is for plain rows, not OpenAI's requests")
            if not usable:
                first = next(source.rows(), None)
                if first and isinstance(first.request, ApiError):
                    cause = f"{first.place}: {first.request}"
                    if first.request.code == "invalid_json":
                        cause += f"; {CHECK_ENCODING}"
                    raise MercuryError(f"no row can be used; {cause}")
                raise MercuryError("no row can be used")
            index.refuse_repeated_ids()
            if self.output.suffix == ".xlsx" and total >= MAX_ROWS:
                raise MercuryError(
                    f"it has {total} rows, and a worksheet holds {MAX_ROWS}; write .csv"
                )
        except MercuryError as error:
            raise MercuryError(f"{self.input}: {error}") from None
        self._note_reading(source)
        return total

    def _note_reading(self, source: Input) -> None:
        for file, quoting in source.quotings:
            if quoting.doubt:
                self.note(f"{file.path}: {quoting.doubt}")
        maker = source.maker
        unused = self.task.unused(maker.fields_used)
        if names := ", ".join(sorted(maker.fields_used.difference(unused))):
            self.note(
                f"These columns are read as request fields: {names}. --keep-column leaves one as data"
            )
        if names := ", ".join(unused):
            self.note(f"--choices alone generates no text, so these columns are unused: {names}")
        if names := ", ".join(sorted(maker.fields_ignored)):
            self.note(
                f"These columns are data: {names}. --field-column reads one as a request field"
            )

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
