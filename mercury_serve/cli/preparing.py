"""Gets a model ready on this machine, before Ray's processes need it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import SecretStr

from mercury_engines.models.sources.drafts import NO_DRAFT_MODEL
from mercury_engines.models.sources.source import BUILT_IN_MODELS
from mercury_serve.cli.output import note, progress_display
from mercury_serve.config import Settings

# Ray's processes, a gateway, and a replica before it loads a model.
_RAY_BYTES = 1_400_000_000


def prepare_locally(settings: Settings, with_ray: bool = True) -> Settings:
    """Downloads and builds the model, and returns settings whose paths are absolute for Ray's processes."""
    from mercury_engines.prepare.builds import prepare_to_serve
    from mercury_serve.replica.loading import plan_to_serve
    from mercury_serve.replica.profile import read_calibration
    from mercury_serve.text.chat.template import template_source
    from mercury_serve.text.model_text import ModelText
    from mercury_serve.text.terms.content_filter import ContentFilter

    text = ModelText.load(settings)
    note_defaults(text.sampling_defaults)
    if settings.content_filter:
        ContentFilter(settings.content_filter)  # Fails early if its hook cannot be loaded.
    with progress_display() as progress:
        plan = plan_to_serve(settings, text, progress)
        calibration = read_calibration(settings, plan.model.fingerprint, text.method)
        choice = prepare_to_serve(plan, _RAY_BYTES if with_ray else 0, progress)
    note(choice.announcement(text.method))
    note_decoding(settings, text.method)
    note_ladder(settings, text.method, calibration is not None)
    paths = {name: _absolute(value) for name, value in settings if isinstance(value, Path)}
    update = paths | {
        "model": _resolved(settings.model),
        "draft_model": settings.draft_model and _resolved(settings.draft_model),
        "chat_template": settings.chat_template and template_source(settings.chat_template),
        "adapters": {name: _absolute(path) for name, path in settings.adapters.items()},
        "served_model_name": settings.name,
        "batch_store": SecretStr(settings.batch_store_url),
    }
    return settings.model_copy(update=update)


def check_gateway_settings(models: Sequence[Settings]) -> None:
    """Fails early on what a gateway would refuse, unless its files are on a remote cluster."""
    from mercury_serve.deploy.tls import server_context
    from mercury_serve.gateway.core.auth import Authenticator
    from mercury_serve.text.terms.content_filter import ContentFilter

    if models[0].address is None:
        Authenticator(models[0])
        server_context(models[0])
        for rules in filter(None, (settings.content_filter for settings in models)):
            ContentFilter(rules)


def _resolved(model: str) -> str:
    folder = _absolute(Path(model))
    is_name = model in (*BUILT_IN_MODELS, NO_DRAFT_MODEL)
    return str(folder) if not is_name and folder.is_dir() else model


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def note_defaults(defaults: Mapping[str, float]) -> None:
    if defaults:
        listed = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
        note(f"Sampling defaults, from generation_config.json and sampling_defaults: {listed}")


def note_decoding(settings: Settings, method: str) -> None:
    if settings.drafter:
        note(f"Speculative decoding drafts with {settings.drafter}, and by lookup in earlier text")
    elif method == "autoregressive" and settings.method in (None, "auto"):
        note(
            "This model drafts only by lookup. For more speed, give --draft-model a small model of its "
            "family, or run `mercury convert`"
        )


def note_ladder(settings: Settings, method: str, calibrated: bool) -> None:
    if (settings.drafter or method != "autoregressive") and not calibrated:
        note("The quality ladder is uncalibrated; `mercury eval --calibrate` measures it")
