"""Gets a model ready on this machine, before Ray's processes need it."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import SecretStr

from mercury_engines.models.source import DEFAULT_MODEL
from mercury_serve.cli.output import note, progress_display
from mercury_serve.config import Settings


def prepare_locally(settings: Settings) -> Settings:
    """Downloads and builds the model, and returns settings whose paths are absolute for Ray's processes."""
    from mercury_serve.replica.loading import prepare_to_serve
    from mercury_serve.text.content_filter import ContentFilter
    from mercury_serve.text.model_text import ModelText

    note_defaults(ModelText.load(settings).sampling_defaults)
    if settings.content_filter:
        ContentFilter(settings.content_filter)  # Fails early if its hook cannot be loaded.
    with progress_display() as progress:
        prepared = prepare_to_serve(settings, progress)
    note(prepared.choice.announcement(prepared.method))
    folder = Path(settings.model).expanduser()
    is_folder = settings.model != DEFAULT_MODEL and folder.is_dir()
    note_ladder(prepared.method, prepared.calibrated)
    paths = {name: _absolute(value) for name, value in settings if isinstance(value, Path)}
    update = paths | {
        "model": str(folder.resolve()) if is_folder else settings.model,
        "adapters": {name: _absolute(path) for name, path in settings.adapters.items()},
        "served_model_name": settings.name,
        "batch_store": SecretStr(settings.batch_store_url),
    }
    return settings.model_copy(update=update)


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def note_defaults(defaults: Mapping[str, float]) -> None:
    if defaults:
        listed = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
        note(f"Sampling defaults, from generation_config.json and sampling_defaults: {listed}")


def note_ladder(method: str, calibrated: bool) -> None:
    if method != "autoregressive" and not calibrated:
        note("The quality ladder is uncalibrated; `mercury eval --calibrate` measures it")
