"""Finds a model's files, from a hub id, a folder or the default name. Needs no torch."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, require_version, write_json
from mercury_engines.models.denoiser import DenoiserConfig
from mercury_engines.models.hub import download, hub_snapshot

DEFAULT_MODEL = "mercury-mini"
MANIFEST = "mercury.json"
DENOISER_WEIGHTS = "denoiser.safetensors"
FORMAT_VERSION = 1
_SHIPPED = Path(__file__).parent / "mercury_mini"


@dataclass(frozen=True)
class BaseReference:
    """Where a converted model's frozen base is, and how to recognise it."""

    model: str
    revision: str | None
    fingerprint: str


@dataclass(frozen=True)
class Conversion:
    folder: Path
    base: BaseReference
    denoiser: DenoiserConfig


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    """Holds the decoder's config, weights and tokenizer."""
    conversion: Conversion | None = None
    dummy: bool = False
    """The weights are random, and only the config is read."""

    @property
    def name(self) -> str:
        """Some variants of a family differ in nothing else."""
        snapshot = hub_snapshot(self.folder)
        return snapshot[0] if snapshot else self.folder.name


def locate(
    model: str | Path,
    revision: str | None = None,
    *,
    load_format: str = "auto",
    offline: bool = False,
    weights: bool = True,
) -> ModelSource:
    """Find `model`, downloading what the local cache lacks. Only reading text needs no `weights`."""
    if load_format not in ("auto", "dummy"):
        raise MercuryError(f"load_format must be auto or dummy, not {load_format!r}")
    dummy = load_format == "dummy"
    find = partial(_folder, weights=weights and not dummy, offline=offline)
    folder = _SHIPPED if model == DEFAULT_MODEL else find(model, revision)
    if not (folder / MANIFEST).exists():
        return ModelSource(folder, None, dummy)
    conversion = read_manifest(folder)
    beside = folder / conversion.base.model
    try:
        base = beside if beside.is_dir() else find(conversion.base.model, conversion.base.revision)
    except MercuryError as error:
        raise type(error)(f"the base model of {model}: {error}") from error
    return ModelSource(base, conversion, dummy)


def _folder(model: str | Path, revision: str | None, *, weights: bool, offline: bool) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise MercuryError(f"{path} is a file; give the folder that holds config.json")
    if isinstance(model, Path) or model.startswith((".", "/", "~")) or model.count("/") != 1:
        raise MercuryError(f"model folder {path} does not exist (a hub id looks like owner/name)")
    return download(model, revision, weights=weights, offline=offline)


def read_manifest(folder: Path) -> Conversion:
    path = folder / MANIFEST
    raw = read_json(path)
    require_version(raw, FORMAT_VERSION, path)
    try:
        denoiser = raw["denoiser"] | {"cache_layers": tuple(raw["denoiser"]["cache_layers"])}
        return Conversion(folder, BaseReference(**raw["base"]), DenoiserConfig(**denoiser))
    except (KeyError, TypeError) as error:
        raise MercuryError(f"{path} is damaged ({error}); convert the model again") from error


def write_manifest(conversion: Conversion, training: dict[str, Any]) -> None:
    write_json(
        conversion.folder / MANIFEST,
        {
            "format_version": FORMAT_VERSION,
            "base": asdict(conversion.base),
            "denoiser": asdict(conversion.denoiser),
            "training": training,
        },
    )
