"""`mercury build`: fills the build cache, so that a server starts without compiling."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mercury_engines import MercuryError
from mercury_serve.cli import options
from mercury_serve.cli.output import by_model, progress_display, show
from mercury_serve.config import Settings, load_settings


@options.settings(
    "revision backend device precision method load_format cache_dir max_model_len chunk_size "
    "kv_cache_dtype adapter_dir merge_adapter draft_model token_editing",
    before="target",
)
def build(
    model: options.Model = None,
    config: options.Config = None,
    target: Annotated[
        str | None,
        Option(help="For TensorRT: the GPU's architecture, such as sm89. Default: this one's."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(help="For TensorRT: a folder for `serve --plans`, instead of the cache."),
    ] = None,
    download_only: Annotated[
        bool, Option("--download-only", help="Only fetch the model, which needs no GPU.")
    ] = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Download, export and compile the models ahead of time, into the cache that `serve` reads."""
    settings = load_settings(flags | {"model": model}, config)
    if download_only and (target or output):
        raise MercuryError("--download-only builds nothing, so it takes no --target or --output")
    models = [settings.only_model()] if output else settings.each_model()
    results = {
        each.name: _download(each) if download_only else _build(each, target, output)
        for each in models
    }
    show(by_model(results), as_json)


def _download(settings: Settings) -> dict[str, Any]:
    settings.draft_source()
    return {"model": settings.model, "folder": str(settings.source().folder)}


def _build(settings: Settings, target: str | None, output: Path | None) -> dict[str, Any]:
    from mercury_engines.prepare import builds
    from mercury_serve.replica.loading import calibration_text, plan_for

    plan = plan_for(settings, settings.source(), settings.draft_source())
    with progress_display() as progress:
        if target is None and output is None:
            built = builds.build(plan, calibration_text(settings), progress)
        else:
            built = builds.compile_plans(plan, calibration_text(settings), progress, target, output)
    folder = built.folder
    return {
        "model": settings.model,
        "backend": built.choice.backend,
        "precision": built.choice.precision,
        "target": built.target,
        "folder": folder and str(folder),
        "bytes": sum(path.stat().st_size for path in folder.iterdir()) if folder else 0,
    }
