"""`mercury build`: fills the build cache, so that a server starts without compiling."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mercury_serve.cli import options
from mercury_serve.cli.output import progress_display, show
from mercury_serve.config import Settings, load_settings


def build(
    model: options.Model = None,
    config: options.Config = None,
    revision: options.Revision = None,
    backend: options.Backend = None,
    device: options.Device = None,
    precision: options.Precision = None,
    method: options.Method = None,
    load_format: options.LoadFormat = None,
    cache_dir: options.CacheDir = None,
    max_model_len: options.MaxModelLen = None,
    chunk_size: options.ChunkSize = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    adapter_dir: options.AdapterDir = None,
    merge_adapter: options.MergeAdapter = None,
    draft_model: options.DraftModel = None,
    token_editing: options.TokenEditing = None,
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
) -> None:
    """Download, export and compile a model ahead of time, into the cache that `serve` reads."""
    flags = {name: value for name, value in locals().items() if name in Settings.model_fields}
    settings = load_settings(flags, config).only_model()
    if download_only:
        settings.draft_source()
        show({"model": settings.model, "folder": str(settings.source().folder)}, as_json)
        return
    from mercury_serve.replica.loading import build_ahead

    with progress_display() as progress:
        prepared = build_ahead(settings, progress, target, output)
    folder = prepared.folder
    result = {
        "model": settings.model,
        "backend": prepared.choice.backend,
        "precision": prepared.choice.precision,
        "target": prepared.target,
        "folder": folder and str(folder),
        "bytes": sum(path.stat().st_size for path in folder.iterdir()) if folder else 0,
    }
    show(result, as_json)
