"""`mercury eval`"""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from mercury_engines import MercuryError, RequestError, Sampling
from mercury_engines.files import require_writable
from mercury_engines.sampling import Quality
from mercury_serve.cli import options
from mercury_serve.cli.output import progress_display, show, show_table
from mercury_serve.config import Settings, load_settings
from mercury_serve.text.datasets import Row, read_rows, starter_prompts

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
    as_json: options.Json = False,
) -> None:
    """Measure what each rung of the quality ladder saves and loses."""
    flags = {name: value for name, value in locals().items() if name in Settings.model_fields}
    from mercury_serve.bench.evaluation import Evaluation
    from mercury_serve.bench.plots import plot_ladder, require_plottable
    from mercury_serve.control.calibration import Calibration
    from mercury_serve.text.model_text import ModelText
    from mercury_serve.worker.load import load_engine
    from mercury_serve.worker.prepare import request_defaults
    from mercury_serve.worker.profile import calibration_path, profile_of
    from mercury_serve.worker.trials import TrialRunner

    settings = load_settings(flags, config).only_model()
    require_plottable(plot)
    rows = (read_rows(data) if data else list(map(Row.asking, starter_prompts())))[:limit]
    text = ModelText.load(settings)
    prompts = [row.token_ids(text.tokenizer) for row in rows]
    for number, prompt in enumerate(prompts, 1):
        try:
            text.limits.check(prompt, max_tokens)
        except RequestError as error:
            raise MercuryError(f"row {number}: {error}") from None

    with progress_display() as progress:
        engine = load_engine(settings, text, progress)
        stored = calibration_path(settings, engine.loop.model_fingerprint, engine.method)
        if calibrate:
            require_writable(stored.parent, "choose another calibration or cache_dir")
        profile = profile_of(engine, settings, calibrated=False)
        defaults = request_defaults(settings, engine.method)
        sampling = Sampling(
            max_new_tokens=max_tokens, temperature=0, seed=0, ignore_eos=ignore_eos, **defaults
        )
        runner = TrialRunner(engine, profile, text.tokenizer.decode)
        rungs = cast("list[Quality]", list(profile.ladder.paces))
        evaluation = Evaluation(runner.run(prompts, rungs, sampling, concurrency, progress), rows)

    if calibrate:
        source = data.name if data else "the built-in prompts"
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
    result: dict[str, Any] = {
        "model": settings.name,
        "backend": engine.backend,
        "precision": engine.precision,
        "rows": len(rows),
        "task": evaluation.task,
        "quality": evaluation.measure,
        "calibrated": stored.exists(),
        "calibration": str(stored) if stored.exists() else None,
        "plot": str(plot),
    }
    show(
        result | ({"rungs": table, "examples": evaluation.examples(_EXAMPLES)} if as_json else {}),
        as_json,
    )
    if not as_json:
        show_table(
            "rung", table, ("tokens_per_second", "tokens_per_step", "score", "quality", "kept")
        )
