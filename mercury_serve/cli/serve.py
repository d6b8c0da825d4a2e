"""`mercury serve`"""

import socket
from contextlib import ExitStack, closing
from typing import Annotated

from typer import Option

from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display
from mercury_serve.cli.preparing import note_ladder, prepared_here
from mercury_serve.config import Settings, check_keys, load_settings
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
    deadline_ms: Annotated[float | None, Option(help="For requests that name none.")] = None,
    calibration: options.Calibration = None,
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
    models = settings.each_model()
    check_keys(models)
    if settings.lite:
        with bind(settings.host, settings.port) as listener:
            _serve_lite(models, listener)
    else:
        _serve_on_ray(models)


def _serve_lite(models: list[Settings], listener: socket.socket) -> None:
    from mercury_serve.answers.served import Served
    from mercury_serve.api.app import Api
    from mercury_serve.batch.service.store import Store
    from mercury_serve.deploy.lite import serve_lite
    from mercury_serve.text.model_text import ModelText
    from mercury_serve.worker.load import load_engine, start_worker

    Store(models[0].batch_store_url).check()
    with ExitStack() as cleanup:
        served = []
        for settings in models:
            text = ModelText.load(settings)
            with progress_display() as progress:
                engine = load_engine(settings, text, progress)
            worker = cleanup.enter_context(closing(start_worker(engine, settings, text)))
            note(engine.choice.announcement(engine.method))
            note_ladder(engine.method, worker.controller.forecast.profile.ladder.calibrated)
            served.append(Served(settings, text, worker))
        serve_lite(Api(served), listener, models[0].drain_seconds, lambda: _announce(models))


def _serve_on_ray(models: list[Settings]) -> None:
    from mercury_serve.batch.service.store import Store
    from mercury_serve.deploy.driver import serve_on_ray

    if models[0].address is None:
        Store(models[0].batch_store_url).check()
        bind(models[0].host, models[0].port).close()  # HAProxy would quietly share a busy port.
        models = list(map(prepared_here, models))
    note("Starting Ray Serve")
    serve_on_ray(models, lambda: _announce(models))


def _announce(models: list[Settings]) -> None:
    first = models[0]
    place = (
        f"port {first.port} of the cluster"
        if first.address
        else f"{base_url(first.host, first.port)}/v1"
    )
    if any(settings.load_format == "dummy" for settings in models):
        note(f"Warning: {DUMMY_WARNING}")
    note(f"Serving {', '.join(settings.name for settings in models)} at {place}")
