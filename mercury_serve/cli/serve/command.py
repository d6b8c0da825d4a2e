"""`mercury serve`: starts the service in one process or on Ray Serve, and reloads its config file."""

import logging
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Context

from mercury_engines import MercuryError
from mercury_serve.batch.service import batch_service
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display
from mercury_serve.cli.preparing import (
    check_gateway_settings,
    note_decoding,
    note_defaults,
    note_ladder,
    prepare_locally,
)
from mercury_serve.config import Settings, check_keys, load_settings, with_pinned_revision
from mercury_serve.deploy.process import base_url, bind, lean_start
from mercury_serve.gateway.core.models import DUMMY_WARNING, ServedModel
from mercury_serve.logs import configure_logs, print_only_json
from mercury_serve.reloading import (
    Apply,
    Follow,
    live_values,
    log_if_refused,
    needing_restart,
    require_keys_stay,
    watch,
    with_live_values,
)
from mercury_serve.store import open_store

if TYPE_CHECKING:
    from mercury_serve.store.database import Store

logger = logging.getLogger(__name__)


@options.settings(" ".join(options.SETTINGS))
def serve(
    context: Context, model: options.Model = None, config: options.Config = None, **flags: Any
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs.

    Any other setting is a flag too, and so are those of `vllm serve`.
    """
    flags["model"] = model
    for name, value in context.obj.items():
        if flags.get(name) not in (None, value):
            raise MercuryError(f"two arguments give {name}; leave one out")
        flags[name] = value
    models = _read_settings(flags, config)
    if models[0].log_format == "json":
        print_only_json()
    configure_logs(models[0])
    check_gateway_settings(models)
    follow = partial(_follow_file, flags, config, models)
    if models[0].lite:
        with bind(models[0].host, models[0].port) as listener:
            _serve_lite(models, listener, follow)
    else:
        _serve_on_ray(models, follow)


def _read_settings(flags: Mapping[str, Any], config: Path | None) -> list[Settings]:
    models = load_settings(flags, config).each_model()
    check_keys(models)
    return models


async def _follow_file(
    flags: Mapping[str, Any],
    config: Path | None,
    first: Sequence[Settings],
    served: Sequence[Settings],
    apply: Apply,
) -> None:
    """Applies edits to the config file. `first` is the settings at start; `served` has their paths resolved."""

    async def changed() -> None:
        nonlocal served
        with log_if_refused(str(config)):
            models = _read_settings(flags, config)
            if stale := needing_restart(first, models):
                raise MercuryError(f"changing {', '.join(stale)} takes a restart")
            if (values := live_values(models)) != live_values(served):
                require_keys_stay(served[0], models[0])
                check_gateway_settings(models)
                await apply(updated := with_live_values(served, values))
                served = updated
                logger.warning("The new settings in %s apply", config)

    await watch(config if config and config.is_file() else None, changed)


def _serve_lite(models: list[Settings], listener: socket.socket, follow: Follow) -> None:
    with ExitStack() as cleanup:
        with lean_start():
            from mercury_serve.deploy.lite import serve_lite
            from mercury_serve.gateway.app import Api
            from mercury_serve.replica.loading import load_engine, start_async_engine
            from mercury_serve.text.model_text import ModelText

            store, served = _checked_store(models[0]), []
            for settings in models:
                text = ModelText.load(settings)
                with progress_display() as progress:
                    engine = load_engine(settings, text, progress)
                async_engine = start_async_engine(engine, settings, text)
                cleanup.callback(async_engine.close)
                note(engine.choice.announcement(engine.method))
                note_decoding(settings, engine.method)
                note_defaults(text.sampling_defaults)
                ladder = async_engine.controller.forecast.profile.ladder
                note_ladder(settings, engine.method, ladder.calibrated)
                served.append(ServedModel(settings, text, async_engine))
        api = Api(served, store, batch_service)
        serve_lite(api, models, listener, lambda: _announce(models), follow)


def _checked_store(settings: Settings) -> "Store | None":
    """Only batches need a sound store. Without them, a bad one costs just the copies of responses."""
    if (store := open_store(settings)) and settings.batch_api:
        store.check()
    return store


def _serve_on_ray(models: list[Settings], follow: Follow) -> None:
    from mercury_serve.deploy.driver import serve_on_ray

    if models[0].address is None:
        _checked_store(models[0])
        bind(models[0].host, models[0].port).close()  # HAProxy would silently share a busy port.
        models = [prepare_locally(with_pinned_revision(each)) for each in models]
    else:
        models = list(map(with_pinned_revision, models))
    note("Starting Ray Serve")
    serve_on_ray(models, lambda: _announce(models), follow)


def _announce(models: list[Settings]) -> None:
    first = models[0]
    url = base_url(first.host, first.port, "https" if first.ssl_certfile else "http")
    place = f"{url}{first.root_path.rstrip('/')}/v1"
    if first.address:
        place = f"port {first.port} of the cluster"
    if any(settings.load_format == "dummy" for settings in models):
        note(f"Warning: {DUMMY_WARNING}")
    note(f"Serving {', '.join(settings.name for settings in models)} at {place}")
