"""Takes up a job of format version 1 or 2, whose manifest has a narrower identity and no receipts."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from mercury_engines import MercuryError
from mercury_serve.batch.command.identity import template_digest
from mercury_serve.batch.command.output import Output
from mercury_serve.batch.command.parts import Input
from mercury_serve.batch.command.state import Manifest, StateFolder
from mercury_serve.batch.command.store import Index, Journal
from mercury_serve.offline.columns import text_and_reason
from mercury_serve.offline.rows import Json, Outcome
from mercury_serve.offline.task import RowTask
from mercury_serve.text.grammar.schema_check import SchemaCheck

_UNRECORDED = {
    "weights", "draft_model", "adapters", "content_filter hook", "context length", "kernels",
    "max_body_bytes", "device", "quoting",
}  # fmt: skip
_COPIED_AT_ONCE = 512  # Rows of a journal.


def stored_identity(manifest: Manifest, present: Json) -> Json:
    """Returns the identity in today's terms. What the manifest did not record is taken to be unchanged."""
    if not manifest.is_outdated:
        return manifest.identity
    added = {name: present[name] for name in present.keys() & _UNRECORDED}
    # Version 1 had no --encoding, and failed only the rows that were not UTF-8.
    if manifest.field_columns and "encoding" in present:
        added["encoding"] = present["encoding"]
    if template := manifest.identity.get("chat_template"):  # The flag's value, often a path.
        added["chat_template"] = present.get("chat_template", template)
        with suppress(MercuryError):
            added["chat_template"] = template_digest(template)
    return manifest.identity | added


def receipts_of(manifest: Manifest | None, output: Output) -> list[str]:
    """Where none were kept, the output's recorded size tells which files the job wrote."""
    if manifest and manifest.is_outdated and manifest.output_bytes is not None:
        return output.receipts(manifest.output_bytes)
    return manifest.files if manifest else []


def migrated(
    old: Manifest,
    output: Output,
    task: RowTask,
    source: Input,
    index: Index,
    note: Callable[[str], None],
) -> Manifest:
    """Returns a new manifest, whose journal has those of the old answers that are still right."""
    state = StateFolder.beside(output.path)
    earlier, receipts = Journal(state.journal(old)), receipts_of(old, output)
    is_open_folder = output.part_suffix and old.output_bytes is None
    if is_open_folder and index.would_complete(number for number, _ in earlier.read()):
        # After its last row, such a job removed every part in the folder and began to write its own.
        receipts = output.receipts()
    new = Manifest(identity=old.identity, files=receipts, field_columns=old.field_columns)
    if not all(quoting.has_quotes for _, quoting in source.quotings):
        note("That release could merge rows whose quotes are text, so all are answered again")
        return new
    state.journal(new).make_folder()
    journal = Journal(state.journal(new))
    kept = ((n, each.encode()) for n, each in earlier.read() if not _breaks_schema(task, each))
    while chunk := list(islice(kept, _COPIED_AT_ONCE)):
        journal.add(chunk)
    return new


def _breaks_schema(task: RowTask, outcome: Outcome) -> bool:
    """Those versions did not check their answers."""
    if task.answer_schema is None or outcome.failed:
        return False
    check = SchemaCheck(True, task.answer_schema, {})
    return check.fault(text_and_reason(outcome.body)[0] or "", ()) is not None
