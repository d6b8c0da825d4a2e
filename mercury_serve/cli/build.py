"""`mercury build`"""

from mercury_serve.cli import options
from mercury_serve.cli.output import progress_display, show
from mercury_serve.config import load_settings


def build(
    model: options.Model = None,
    config: options.Config = None,
    revision: options.Revision = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    method: options.Method = None,
    load_format: options.LoadFormat = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Download and export a model ahead of time, into the cache that `serve` reads."""
    from mercury_serve.worker.prepare import prepare

    flags = {
        "model": model,
        "revision": revision,
        "backend": backend,
        "precision": precision,
        "method": method,
        "load_format": load_format,
        "cache_dir": cache_dir,
    }
    settings = load_settings(flags, config)
    with progress_display() as progress:
        prepared = prepare(settings, progress, serving=False)
    folder = prepared.folder
    result = {
        "model": settings.model,
        "backend": prepared.choice.backend,
        "precision": prepared.choice.precision,
        "folder": folder and str(folder),
        "bytes": sum(path.stat().st_size for path in folder.iterdir()) if folder else 0,
    }
    show(result, as_json)
