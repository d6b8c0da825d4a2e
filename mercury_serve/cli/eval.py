"""`mercury eval`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast

from typer import Option

from mercury_engines import MercuryError, RequestError, Sampling
from mercury_engines.files import require_writable
from mercury_engines.progress import Progress
from mercury_engines.sampling import Quality
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display, show, show_table
from mercury_serve.config import Settings, load_settings
from mercury_serve.text.datasets import Row, read_rows, starter_prompts

if TYPE_CHECKING:
    from mercury_engines import Engine
    from mercury_serve.text.model_text import ModelText

_EXAMPLES = 3


def evaluate(
    model: options.Model = None,
    data: Annotated[
        Path | None,
        Option(help='Prompts. With a numeric "answer" in each, GSM8K style. Default: built-in.'),
    ] = None,
    limit: Annotated[int, Option(min=1, help="How many of the first rows to use.")] = 32,
    max_tokens: options.MaxTokens = 256,
    ignore_eos: options.IgnoreEos = False,
    concurrency: Annotated[int, Option(min=1, help="Prompts in a batch.")] = 1,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Store the ladder for the controller.")
    ] = False,
    calibration: options.Calibration = None,
    plot: options.Plot = Path("mercury-eval.png"),
    config: options.Config = None,
    revision: options.Revision = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    method: options.Method = None,
    load_format: options.LoadFormat = None,
    cache_dir: options.CacheDir = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    merge_adapter: options.MergeAdapter = None,
    original: Annotated[
        str | None, Option(help="For a quantised folder: where its unquantised model is now.")
    ] = None,
    ladder: Annotated[
        bool, Option("--ladder/--no-ladder", help="Without it, only the precision is measured.")
    ] = True,
    as_json: options.Json = False,
) -> None:
    """Measure what each rung of the quality ladder saves and loses, and what a precision does."""
    flags = {name: value for name, value in locals().items() if name in Settings.model_fields}
    from mercury_engines.backends.choose import candidates
    from mercury_engines.models.model import Model
    from mercury_serve.bench.plots import require_plottable
    from mercury_serve.text.model_text import ModelText
    from mercury_serve.worker.accuracy import FIGURES, Baseline, sizes
    from mercury_serve.worker.load import load_engine
    from mercury_serve.worker.prepare import setup_for

    settings = load_settings(flags, config).only_model()
    if calibrate and not ladder:
        raise MercuryError("--calibrate stores the ladder, which --no-ladder leaves out")
    if ladder:
        require_plottable(plot)
    rows = (read_rows(data) if data else list(map(Row.asking, starter_prompts())))[:limit]
    text = ModelText.load(settings)
    prompts = [row.token_ids(text.tokenizer) for row in rows]
    for number, prompt in enumerate(prompts, 1):
        try:
            text.limits.check(prompt, max_tokens)
        except RequestError as error:
            raise MercuryError(f"row {number}: {error}") from None

    model_now = Model(text.source)
    candidates(setup_for(settings, model_now), model_now)  # A refusal comes before the long work.
    sampling = Sampling(max_new_tokens=max_tokens, temperature=0, seed=0, ignore_eos=ignore_eos)
    is_rounded = text.source.quantised or {settings.precision, settings.kv_cache_dtype} != {"auto"}
    with progress_display() as progress:
        baseline = None
        try:
            if is_rounded or not ladder:
                baseline = Baseline(settings, text, original, prompts, sampling, progress)
        except MercuryError as error:
            if not ladder or original:
                raise
            note(f"There is no comparison with fp32: {error}")
        engine = load_engine(settings, text, progress)
        result: dict[str, Any] = {
            "model": settings.name,
            "backend": engine.backend,
            "precision": engine.precision,
            "rows": len(rows),
            **sizes(engine),
            **(baseline.compare(engine) if baseline else dict.fromkeys(FIGURES)),
        }
        if ladder:
            source = data.name if data else "the built-in prompts"
            trial = _Ladder(
                rows, prompts, sampling, concurrency, source if calibrate else None, plot
            )
            result |= _climb(trial, engine, settings, text, progress)
    details = () if as_json else ("rungs", "examples")
    show({name: value for name, value in result.items() if name not in details}, as_json)
    if ladder and not as_json:
        columns = ("tokens_per_second", "tokens_per_step", "score", "quality", "kept")
        show_table("rung", result["rungs"], columns)


class _Ladder(NamedTuple):
    rows: list[Row]
    prompts: list[list[int]]
    sampling: Sampling
    concurrency: int
    source: str | None
    """If the result is to be stored, what the rows are called."""
    plot: Path


def _climb(
    trial: _Ladder, engine: "Engine", settings: Settings, text: "ModelText", progress: Progress
) -> dict[str, Any]:
    from mercury_serve.bench.evaluation import Evaluation
    from mercury_serve.bench.plots import plot_ladder
    from mercury_serve.control.calibration import Calibration
    from mercury_serve.worker.prepare import request_defaults
    from mercury_serve.worker.profile import calibration_path, profile_of
    from mercury_serve.worker.trials import TrialRunner

    rows, prompts, sampling, concurrency, source, plot = trial
    stored = calibration_path(settings, engine.loop.model_fingerprint, engine.method)
    if source:
        require_writable(stored.parent, "choose another calibration or cache_dir")
    profile = profile_of(engine, settings, calibrated=False)
    sampling = replace(sampling, **request_defaults(settings, engine.method))
    runner = TrialRunner(engine, profile, text.tokenizer.decode)
    rungs = cast("list[Quality]", list(profile.ladder.paces))
    evaluation = Evaluation(runner.run(prompts, rungs, sampling, concurrency, progress), rows)
    if source:
        Calibration(
            model=settings.name,
            fingerprint=engine.loop.model_fingerprint,
            method=engine.method,
            measure=f"{evaluation.measure}, on {len(rows)} rows of {source}",
            rungs=evaluation.records(),
            backend=f"{engine.choice} in {engine.precision}",
            cost=runner.costs.model,
            max_sequences=settings.max_sequences,
            chunk_size=settings.chunk_size,
        ).save(stored)
    table = evaluation.table()
    plot_ladder(plot, f"{settings.name}, {len(rows)} prompts", evaluation.task, table)
    return {
        "task": evaluation.task,
        "quality": evaluation.measure,
        "calibrated": stored.exists(),
        "calibration": str(stored) if stored.exists() else None,
        "plot": str(plot),
        "rungs": table,
        "examples": evaluation.examples(_EXAMPLES),
    }
