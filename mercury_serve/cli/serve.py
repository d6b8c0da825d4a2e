"""`mercury serve`"""

import socket
from pathlib import Path
from typing import Annotated

from typer import Option

from mercury_engines.models.source import DEFAULT_MODEL
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display
from mercury_serve.config import Settings, load_settings
from mercury_serve.deploy.host import base_url, bind
from mercury_serve.protocol.replies import DUMMY_WARNING


def serve(
    model: options.Model = None,
    config: options.Config = None,
    served_model_name: Annotated[str | None, Option(help="What requests call the model.")] = None,
    revision: options.Revision = None,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Default: 8000.")] = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    method: options.Method = None,
    load_format: options.LoadFormat = None,
    mask_token_id: Annotated[
        int | None, Option(help="For a model whose files do not name it.")
    ] = None,
    grow_canvas: Annotated[
        bool | None,
        Option("--grow-canvas/--no-grow-canvas", help="For masked models. Default: grow."),
    ] = None,
    min_replicas: Annotated[
        int | None, Option(help="Default: 1, or one for each GPU. With 0, an idle service sleeps.")
    ] = None,
    max_replicas: Annotated[
        int | None, Option(help="Default: enough for every GPU, or the minimum.")
    ] = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    max_model_len: options.MaxModelLen = None,
    chunk_size: options.ChunkSize = None,
    plans: options.Plans = None,
    threads: Annotated[
        int | None, Option(help="CPU threads for each replica. Default: an equal share.")
    ] = None,
    cache_dir: options.CacheDir = None,
    api_key: Annotated[
        str | None, Option(help="Require this key. MERCURY_API_KEY keeps it out of `ps`.")
    ] = None,
    address: Annotated[str | None, Option(help="Deploy to this running Ray cluster.")] = None,
    lite: Annotated[
        bool | None, Option("--lite/--no-lite", help="One process, without Ray.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's API."""
    flags = dict(locals())
    settings = load_settings(flags, flags.pop("config"))
    if settings.lite:
        with bind(settings.host, settings.port) as listener:
            _serve_lite(settings, listener)
    else:
        _serve_on_ray(settings)


def _serve_lite(settings: Settings, listener: socket.socket) -> None:
    from mercury_serve.api.app import Api
    from mercury_serve.deploy.lite import serve_lite
    from mercury_serve.text.model_text import ModelText
    from mercury_serve.worker.load import load_engine, start_worker

    text = ModelText.load(settings)
    with progress_display() as progress:
        engine = load_engine(settings, text, progress)
    note(engine.choice.announcement(engine.method))
    worker = start_worker(engine, settings, text)
    try:
        serve_lite(
            Api(settings, text, worker),
            listener,
            settings.drain_seconds,
            lambda: _announce(settings),
        )
    finally:
        worker.close()


def _serve_on_ray(settings: Settings) -> None:
    from mercury_serve.deploy.driver import serve_on_ray

    if settings.address is None:
        bind(settings.host, settings.port).close()  # HAProxy would quietly share a busy port.
        settings = _prepared_here(settings)
    note("Starting Ray Serve")
    serve_on_ray(settings, lambda: _announce(settings))


def _prepared_here(settings: Settings) -> Settings:
    """Download and build with progress shown, and make paths mean the same in Ray's processes."""
    from mercury_serve.text.model_text import ModelText
    from mercury_serve.worker.prepare import prepare_to_serve

    ModelText.load(settings)
    with progress_display() as progress:
        prepared = prepare_to_serve(settings, progress)
    note(prepared.choice.announcement(prepared.method))
    folder = Path(settings.model).expanduser()
    is_folder = settings.model != DEFAULT_MODEL and folder.is_dir()
    return settings.model_copy(
        update={
            "model": str(folder.resolve()) if is_folder else settings.model,
            "served_model_name": settings.name,
            "cache_dir": settings.cache_dir and settings.cache_dir.expanduser().resolve(),
            "plans": settings.plans and settings.plans.expanduser().resolve(),
        }
    )


def _announce(settings: Settings) -> None:
    place = (
        f"port {settings.port} of the cluster"
        if settings.address
        else f"{base_url(settings.host, settings.port)}/v1"
    )
    if settings.load_format == "dummy":
        note(f"Warning: {DUMMY_WARNING}")
    note(f"Serving {settings.name} at {place}")
