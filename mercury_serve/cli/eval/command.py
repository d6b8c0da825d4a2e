"""`mercury eval`: compares a model's precision with fp32, and its rungs with `high`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mercury_engines import MercuryError, RequestError, Sampling
from mercury_serve.bench.tasks.catalogue import Kind, make_task
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display, show, show_table
from mercury_serve.config import load_settings
from mercury_serve.text.datasets import read_rows


@options.settings("calibration", before="plot")
@options.settings(
    "revision backend device precision method load_format cache_dir kv_cache_dtype merge_adapter "
    "draft_model chat_template token_editing",
    before="original",
)
def evaluate(
    model: options.Model = None,
    data: Annotated[
        Path | None,
        Option(help="Prompts, or GSM8K, MMLU, IFEval, HumanEval or MBPP rows. Default: built-in."),
    ] = None,
    task: Annotated[
        Kind, Option(help="How answers are marked. Default: by the rows' fields.")
    ] = "auto",
    run_code: Annotated[
        bool,
        Option("--run-code", help="Run generated code against its tests, in a confined process."),
    ] = False,
    presets: Annotated[
        bool, Option("--presets", help="Measure chat, code and long too, after the rungs.")
    ] = False,
    limit: Annotated[int, Option(min=1, help="How many of the first rows to use.")] = 32,
    max_tokens: options.MaxTokens = 256,
    ignore_eos: options.IgnoreEos = False,
    concurrency: Annotated[int, Option(min=1, help="Prompts in a batch.")] = 1,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Store the ladder for the controller.")
    ] = False,
    plot: options.Plot = Path("mercury-eval.png"),
    config: options.Config = None,
    original: Annotated[
        str | None, Option(help="For a quantised folder: where its unquantised model is now.")
    ] = None,
    ladder: Annotated[
        bool, Option("--ladder/--no-ladder", help="Without it, only the precision is measured.")
    ] = True,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Measure what each rung of the quality ladder saves and loses, and what a precision does."""
    from mercury_engines.backends.selection import candidates
    from mercury_serve.bench.plots import require_plottable
    from mercury_serve.cli.eval.ladder import LadderEvaluation
    from mercury_serve.replica.evaluation import FIGURES, Baseline, sizes
    from mercury_serve.replica.loading import load_engine, plan_for
    from mercury_serve.text.model_text import ModelText

    settings = load_settings(flags | {"model": model}, config).only_model()
    if calibrate and not ladder:
        raise MercuryError("--calibrate stores the ladder, which --no-ladder leaves out")
    if ladder:
        require_plottable(plot)
    rows = read_rows(data) if data else None
    text = ModelText.load(settings)
    can_chat = text.tokenizer.has_template
    test = make_task(rows, task, limit=limit, run_code=run_code, can_chat=can_chat)
    for remark in test.notes:
        note(remark)
    prompts = [row.token_ids(text.tokenizer) for row in test.rows]
    for number, prompt in enumerate(prompts, 1):
        try:
            text.limits.check(prompt, max_tokens)
        except RequestError as error:
            raise MercuryError(f"row {number}: {error}") from None

    plan = plan_for(settings, text.source, None)
    candidates(plan.options, plan.model)  # Fails early if no back end can run.
    sampling = Sampling(max_new_tokens=max_tokens, temperature=0, seed=0, ignore_eos=ignore_eos)
    precisions = {settings.precision, settings.kv_cache_dtype}
    needs_baseline = text.source.quantised or precisions != {"auto"}
    with progress_display() as progress:
        baseline = None
        try:
            if needs_baseline or not ladder:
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
            "rows": len(prompts),
            **sizes(engine),
            **(baseline.compare(engine) if baseline else dict.fromkeys(FIGURES)),
        }
        if ladder:
            source = data.name if data else "the built-in prompts"
            evaluation = LadderEvaluation(
                test, prompts, sampling, presets, concurrency, source if calibrate else None, plot
            )
            result |= evaluation.run(engine, settings, text, progress)
    show(result, as_json, json_only=("rungs", "examples"))
    if ladder and not as_json:
        columns = ("tokens_per_second", "answer_speed_up", "in_a_batch", "score", "quality", "kept")
        show_table("rung", result["rungs"], columns)
