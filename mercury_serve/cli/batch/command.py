"""`mercury batch`: runs a batch job over a file of prompts, in this process or on Ray."""

import csv
import json
import math
import os
import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import dateutil.parser
from typer import Argument, Exit, Option

from mercury_engines import MercuryError
from mercury_engines.files import read_json
from mercury_engines.hooks import HIGH
from mercury_engines.sampling import RUNGS, Quality, is_below
from mercury_serve.cli import options
from mercury_serve.cli.output import note, printable, show
from mercury_serve.cli.preparing import prepare_locally
from mercury_serve.config import Settings, load_settings, with_pinned_revision
from mercury_serve.protocol.body import parse_duration

if TYPE_CHECKING:
    from mercury_serve.batch.command.coordinator import Assignment, Status
    from mercury_serve.batch.command.files import StoragePath
    from mercury_serve.offline.answerer import WorkerConfig
    from mercury_serve.offline.task import Choices, RowTask
    from mercury_serve.text.model_text import ModelText

_ROWS_FAILED = 3  # The exit status. 1 is for an error, and 2 for wrong usage.


@options.settings(
    "revision backend device precision method load_format max_model_len tensor_parallel_size "
    "cache_dir kv_cache_dtype merge_adapter draft_model chat_template token_editing",
    before="max_tokens",
)
def batch(
    source: Annotated[
        str,
        Argument(
            metavar="IN",
            help="A file, folder or quoted glob of JSON Lines, CSV, .xlsx or Parquet, also at a URL.",
        ),
    ],
    output: Annotated[
        str,
        Argument(
            metavar="OUT", help="Ends in .jsonl, .csv, .xlsx or .parquet, or in / for a folder."
        ),
    ],
    model: Annotated[
        str | None, Option(help="A hub id, a folder, or mercury-mini (the default).")
    ] = None,
    config: options.Config = None,
    served_model_name: Annotated[str | None, Option(help="What rows call the model.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="For rows that have none.")] = None,
    temperature: Annotated[
        float | None,
        Option(min=0, max=2, help="For rows that have none. Default: the model's, or 1."),
    ] = None,
    seed: Annotated[int | None, Option(min=0, max=2**63, help="For rows that have none.")] = None,
    quality: Annotated[Quality, Option(help="For rows that have none.")] = "high",
    min_quality: Annotated[
        Quality | None,
        Option(help="The lowest rung that --finish-by may force. Default: by the calibration."),
    ] = None,
    finish_by: Annotated[
        str | None,
        Option(help="A duration such as 90m, or a time such as 18:00 or 2030-01-31T06:00Z."),
    ] = None,
    template: Annotated[
        str | None, Option(help="Builds the prompt from columns, as in '{subject}: {body}'.")
    ] = None,
    json_schema: Annotated[
        Path | None, Option(help="A file with the answers' schema. Its properties become columns.")
    ] = None,
    choices: Annotated[
        str | None,
        Option(
            help="Labels such as card,refund, or JSON that maps each to its description. "
            "Each row gets one, and its probability."
        ),
    ] = None,
    question: Annotated[str | None, Option(help="What --choices answers.")] = None,
    set_fields: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=VALUE", help="Any request field, for rows that lack it."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Answer only this many of the first rows.")
    ] = None,
    is_dry_run: Annotated[
        bool,
        Option(
            "--dry-run", help="Show the first prompts, the tokens and the time, and write nothing."
        ),
    ] = False,
    part_format: Annotated[
        Literal["parquet", "csv", "jsonl"] | None,
        Option(help="For a folder of parts. Default: parquet."),
    ] = None,
    prompt_column: Annotated[str | None, Option(help="Default: prompt or messages.")] = None,
    keep_column: Annotated[
        list[str] | None,
        Option(help="A column that is only data, though named like a request field or id."),
    ] = None,
    field_column: Annotated[
        list[str] | None,
        Option(
            help="A column that is a request field, though named by a word such as temperature."
        ),
    ] = None,
    encoding: Annotated[
        str | None, Option(help="Of a text file, such as cp1252. Default: UTF-8.")
    ] = None,
    quoting: Annotated[
        Literal["csv", "none"] | None,
        Option(
            help="Whether quotes enclose a table's cells or are text. Default: as the file shows."
        ),
    ] = None,
    sheet: Annotated[
        str | None, Option(help="Of a workbook. Default: the one with prompts.")
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt for plain rows.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue plain prompts, with no chat template.")
    ] = False,
    min_replicas: Annotated[int | None, Option("--min-workers", min=1, help="Default: 1.")] = None,
    max_replicas: Annotated[
        int | None,
        Option("--max-workers", min=1, help="Default: one for each GPU, or else each node."),
    ] = None,
    threads: Annotated[int | None, Option(help="CPU threads for each worker.")] = None,
    address: Annotated[str | None, Option(help="Run on this Ray cluster.")] = None,
    lite: Annotated[
        bool | None,
        Option(
            "--lite/--no-lite", help="One process, without Ray. Default: if there is one worker."
        ),
    ] = None,
    price: Annotated[
        float | None, Option(min=0, help="For one worker-hour, in any currency.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an output that another job wrote or began.")
    ] = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Answer a file of prompts. After any interruption, the same command does only the missing rows."""
    given, started = dict(locals()), time.time()
    options.require_finite(given)
    from mercury_serve.batch.command.dry_run import dry_run
    from mercury_serve.batch.command.files import StoragePath
    from mercury_serve.batch.command.identity import identity_of
    from mercury_serve.batch.command.job import BatchJob
    from mercury_serve.batch.command.output import Output
    from mercury_serve.batch.command.planner import JobGoal
    from mercury_serve.batch.command.tables.source import InputLayout
    from mercury_serve.offline.answerer import WorkerConfig
    from mercury_serve.offline.task import RowTask
    from mercury_serve.text.model_text import ModelText

    # --seed is the request field, which every row gets as it is.
    flags |= {name: given[name] for name in given.keys() & Settings.model_fields.keys() - {"seed"}}
    settings = load_settings(flags, config).only_model()
    if settings.address:  # Each node fetches the model and its draft model for itself.
        settings = with_pinned_revision(settings)
    floor = min_quality or RUNGS[-1]  # Batch workers raise this to what their calibration allows.
    if is_below(quality, floor):
        raise MercuryError(f"--min-quality is above --quality, which is {quality}")
    goal = JobGoal(
        finish_by=_parse_finish_by(finish_by, started) if finish_by else math.inf,
        quality=quality,
        min_quality=floor,
        startup_seconds=settings.startup_seconds,
    )
    input_path, output_path = StoragePath.of(source), Output.of(output, part_format)
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    task = RowTask(
        fields=_request_fields(set_fields or (), sampling),
        schema=read_json(json_schema) if json_schema else None,
        choices=_parse_choices(choices or ""),
        question=question,
    )
    text = ModelText.load(settings)
    identity = identity_of(settings, text) | {"quality": quality}
    names = (settings.name, settings.model, Path(settings.model).name)
    worker = WorkerConfig(settings, names, identity["model"], task, quality, min_quality)
    if set_fields or json_schema or choices:
        _require_usable(worker, text, raw)
    _note_unused(task, quality, raw)

    def work(assignment: "Assignment", check: Callable[[], None]) -> "Status":
        from mercury_serve.batch.command.worker import run_in_process
        from mercury_serve.cli.batch.progress import batch_progress
        from mercury_serve.deploy.batch_pool import run_on_ray

        with_ray = _needs_ray(settings)
        ready = settings if settings.address else prepare_locally(settings, with_ray=with_ray)
        run_workers = run_on_ray if with_ray else run_in_process
        with batch_progress(assignment, check) as watch:
            return run_workers(assignment, replace(worker, settings=ready), watch)

    job = BatchJob(
        input=input_path,
        other_inputs=_files_read(settings, text, json_schema, config),
        output=output_path,
        task=task,
        model_defaults=dict(text.sampling_defaults),
        layout=InputLayout(
            prompt_column=prompt_column,
            keep_columns=tuple(keep_column or ()),
            field_columns=tuple(field_column or ()),
            encoding=encoding,
            quoting=quoting,
            sheet=sheet,
            system=system,
            raw=raw,
            template=template,
            limit=limit,
        ),
        max_row_length=settings.max_body_bytes,
        identity=identity,
        goal=goal,
        overwrite=overwrite,
        note=note,
    )
    if is_dry_run:
        report = dry_run(job, worker, text)
        for prompt in () if as_json else report.pop("first_prompts"):
            print(printable(prompt), end="\n\n")
        show(report, as_json)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        counts, status = job.run(work)
    except KeyboardInterrupt:
        raise MercuryError("stopped; the same command goes on from the finished rows") from None
    summary = _summary(counts, status, price, started, goal.finish_by)
    show(summary | {"output": str(output_path)}, as_json)
    if counts["rows_failed"]:
        raise Exit(_ROWS_FAILED)


def _request_fields(assignments: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    from mercury_serve.offline.layout import field_value

    fields = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments:
        written, equals, value = assignment.partition("=")
        name = written.strip().replace("-", "_")
        if name in (*fields, "quality", "model") or not equals:
            raise MercuryError(
                f"--set takes FIELD=VALUE for a field that no other flag sets; not {assignment!r}"
            )
        fields[name] = field_value(name, value)
    return fields


def _parse_choices(text: str) -> "Choices":
    if not re.match(r"\s*(\{|\[\s*[\"{])", text):
        (labels,) = csv.reader([" ".join(text.splitlines())], skipinitialspace=True)
        return [label.strip() for label in labels]
    try:
        parsed: Choices = json.loads(text)
    except ValueError as error:
        raise MercuryError(f"--choices starts like JSON, but is not valid: {error}") from None
    return parsed


def _require_usable(config: "WorkerConfig", text: "ModelText", raw: bool) -> None:
    """Tries the job's fields on a one-word prompt, since a bad one would fail every row."""
    from mercury_serve.offline.answerer import sample_row

    is_raw = raw or not text.tokenizer.has_template or "suffix" in config.task.fields
    config.require_valid_fields(is_raw)
    config.prompts(sample_row(is_raw, {}), text)


def _note_unused(task: "RowTask", quality: str, raw: bool) -> None:
    flags = [name for name, is_set in (("quality", quality != HIGH), ("raw", raw)) if is_set]
    if names := ", ".join(task.unused([*task.fields, *flags])):
        note(f"--choices alone generates no text, so these are unused: {names}")


def _files_read(settings: Settings, text: "ModelText", *named: Path | None) -> "list[StoragePath]":
    """Returns the files, other than the input, that could be mistaken for an output."""
    from mercury_serve.batch.command.files import StoragePath
    from mercury_serve.batch.command.identity import text_files, weight_and_config_files

    paths = [*named, settings.calibration, settings.keys_file, *text_files(text.source)]
    paths += weight_and_config_files(text.source)
    if settings.chat_template and os.path.isfile(os.path.expanduser(settings.chat_template)):
        paths.append(Path(settings.chat_template))
    return [StoragePath.of(str(path)) for path in paths if path]


def _needs_ray(settings: Settings) -> bool:
    """One worker on one machine would only lose time to Ray's processes."""
    from mercury_engines.devices import visible_gpus

    if "lite" in settings.model_fields_set:
        return not settings.lite
    if settings.address or settings.replica_limit > 1:
        return True
    uses_gpus = settings.max_replicas is None and "cuda" in settings.devices
    return uses_gpus and len(visible_gpus()) >= 2 * settings.tensor_parallel_size


def _summary(
    counts: dict[str, Any],
    status: "Status | None",
    price: float | None,
    started: float,
    finish_by: float,
) -> dict[str, Any]:
    worker_seconds = status.worker_seconds if status else 0.0
    return counts | {
        "tokens": counts["prompt_tokens"] + counts["completion_tokens"],
        "seconds": round(time.time() - started, 2),
        "most_workers": status.peak_workers if status else 0,
        "worker_seconds": round(worker_seconds, 2),
        "price_per_worker_hour": price,
        "cost": None if price is None else round(worker_seconds / 3600 * price, 6),
        "in_time": None if finish_by == math.inf else time.time() <= finish_by,
    }


def _parse_finish_by(text: str, now: float) -> float:
    """Parses `--finish-by` as a Unix time. A time of day is its next occurrence. The default zone is local."""
    if (seconds := parse_duration(text)) is not None:
        return now + seconds
    try:
        if re.fullmatch(r"\d{1,2}:\d\d(:\d\d)?", text):
            moment = dateutil.parser.parse(text)
            return (moment if moment > datetime.now() else moment + timedelta(days=1)).timestamp()
        if re.match(r"\d{4}-\d\d-\d\d", text):
            return dateutil.parser.isoparse(text).timestamp()
    except (ValueError, OverflowError):
        pass
    raise MercuryError(
        f"--finish-by takes a duration such as 90m or 2h30m, a time such as 18:00, "
        f"or an ISO date and time; not {text!r}"
    )
