"""`mercury optimize`, also installed as `mercury-opt`: parses the budgets, and runs an optimize job."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from mercury_engines import MercuryError
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display, show
from mercury_serve.config import load_settings
from mercury_serve.text.datasets import read_rows

_DEFAULT_RISE = 0.01
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_PLOT = "report.png"


@options.settings("merge_adapter", before="config")
@options.settings("revision method token_editing", before="as_json")
def optimize(
    model: options.Model = None,
    output: Annotated[
        Path | None, Option(help="The folder to make. Default: the model's name, with -optimized.")
    ] = None,
    max_loss: Annotated[
        str | None,
        Option(
            help="How far perplexity may rise, such as 2%. Default: 1%, unless a size or a precision is given."
        ),
    ] = None,
    max_size: Annotated[
        str | None, Option(help="The most that the weights may take, such as 120MB or 6GiB.")
    ] = None,
    precision: Annotated[
        Literal["int4", "int8", "fp8"] | None,
        Option(
            help="Alone, the model's precision. With a budget, the lowest to use. Default: int4."
        ),
    ] = None,
    group_size: Annotated[
        Literal["32", "64", "128"],
        Option(help="The int4 weights that share a scale. Data-centre TensorRT needs 64 or 128."),
    ] = "32",
    data: Annotated[
        list[Path] | None,
        Option(
            help="Prompts or text like your traffic; may be repeated. Default: built-in questions."
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(
            min=2,
            help="How many prompts to draw. A quarter only check the result. Default: 32 to 128.",
        ),
    ] = None,
    max_tokens: options.MaxTokens = 96,
    config: options.Config = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Choose each layer's precision under a quality or a memory budget, and write a servable folder."""
    max_bytes = None if max_size is None else _parse_size(max_size)
    default_rise = None if max_size or precision else _DEFAULT_RISE
    max_rise = default_rise if max_loss is None else _parse_loss(max_loss)
    rows = [row for path in data for row in read_rows(path)] if data else None

    from mercury_engines.models.model import Model
    from mercury_engines.optimize import job
    from mercury_serve.bench.plots import plot_precisions
    from mercury_serve.replica.loading import calibration_options
    from mercury_serve.text.datasets import calibration_prompts
    from mercury_serve.text.model_text import ModelText

    settings = load_settings(flags | {"model": model}, config).only_model()
    text = ModelText.load(settings)
    weights = Model(text.source)
    prompts = calibration_prompts(
        rows, text, limit or job.default_prompt_count(weights, settings.device), max_tokens
    )
    if rows is None:
        note(
            "No --data was given, so built-in questions are used. Prompts like your own traffic lose less."
        )
    folder = (output or Path(f"{Path(settings.model).resolve().name}-optimized")).expanduser()
    target = job.QuantTarget(
        precision=precision or "int4",
        max_rise=max_rise,
        max_bytes=max_bytes,
        answer_tokens=max_tokens,
        group_size=int(group_size),
    )
    with progress_display() as progress:
        report = job.optimize(
            weights,
            prompts,
            folder,
            target,
            options=calibration_options(settings, text),
            finish=lambda place, report: plot_precisions(place / _PLOT, report),
            progress=progress,
        )
    files = {"output": str(folder), "report": str(folder / job.REPORT), "plot": str(folder / _PLOT)}
    show(files | report, as_json, json_only=("tries", "layers"))


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*((?:[kmgt]i?)?)b?", text.strip().lower())
    if not found:
        raise MercuryError(f"--max-size must be a size such as 120MB or 6GiB, not {text!r}")
    return int(float(found[1]) * _UNITS[found[2]])


def _parse_loss(text: str) -> float:
    """Parses `--max-loss`. A bare number is a fraction, so 1 or more is refused as a likely mistake."""
    found = re.fullmatch(r"(\d*\.?\d+)\s*(%?)", text.strip())
    share = float(found[1]) / (100 if found[2] else 1) if found else 0
    if not 0 < share < 1:
        raise MercuryError(
            f"--max-loss must be above 0% and below 100%, written as 1% or 0.01, not {text!r}"
        )
    return share
