"""Finds a model's files, given a hub id, a folder, a URL or a built-in name. It must not import torch."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, require_version, write_json
from mercury_engines.models.config import DecoderConfig, read_config
from mercury_engines.models.denoiser import DenoiserConfig
from mercury_engines.models.sources import object_store
from mercury_engines.models.sources.diffusion import DIFFUSION_WEIGHTS, DiffusionConfig
from mercury_engines.models.sources.hub import (
    NO_GGUF,
    QUANTISATION,
    commit_of,
    download,
    hub_snapshot,
    require_config,
)
from mercury_engines.models.sources.imported_format import ImportedFormat, read_imported_format

DEFAULT_MODEL = "mercury-mini"
SMALL_MODEL = "mercury-small"
"""A published model, unchanged, for which `DEFAULT_MODEL` drafts."""
DIFFUSION_MODEL = "mercury-diffusion"
BUILT_IN_MODELS = (DEFAULT_MODEL, SMALL_MODEL, DIFFUSION_MODEL)
_HUB_IDS = {SMALL_MODEL: "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
MANIFEST = "mercury.json"
DENOISER_WEIGHTS = "denoiser.safetensors"
FORMAT_VERSION = 1
DIFFUSION_VERSION = 2
"""The format of a block conversion, which an earlier release must not take for a denoiser."""
QUANTISATION_VERSION = 1
_SHIPPED = {
    name: Path(__file__).parents[1] / name.replace("-", "_")
    for name in (DEFAULT_MODEL, DIFFUSION_MODEL)
}


@dataclass(frozen=True)
class BaseReference:
    """Where the original of a converted or quantised model is, and the fingerprint of its weights."""

    model: str
    revision: str | None
    fingerprint: str


@dataclass(frozen=True)
class Conversion:
    """A folder in which `mercury convert` wrote a denoiser, as its `mercury.json` describes it."""

    folder: Path
    base: BaseReference
    denoiser: DenoiserConfig


@dataclass(frozen=True)
class BlockConversion:
    """A folder in which `mercury convert` wrote a block diffusion decoder."""

    folder: Path
    base: BaseReference
    diffusion: DiffusionConfig


@dataclass(frozen=True)
class Quantisation:
    """What `quantisation.json` records about a folder that `mercury optimize` wrote."""

    name: str
    """The original model's hub id, which may say how it was trained. It is empty if there is none."""
    precision: str
    """`int8`, `fp8`, `int4`, or `mixed` if the precisions were chosen to fit a memory budget."""
    kinds: tuple[str, ...]
    """The precisions that occur among its matmuls."""
    original: BaseReference
    merged: str | None = None
    """The adapter that was merged into the original before quantising."""
    merged_digest: str | None = None
    """That adapter's digest. Folders that 0.2.0 wrote lack it."""


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are, and how to load them."""

    folder: Path
    """The folder of the decoder's config, weights and tokenizer."""
    conversion: Conversion | None = None
    dummy: bool = False
    """Whether the weights are random, so that only the config is read."""
    quantised: Quantisation | None = None
    merged: Path | None = None
    """An adapter to add to the weights as they are read."""
    imported: ImportedFormat | None = None
    """Set if another tool quantised the weights."""
    dflash_folder: Path | None = None
    """The folder of a DFlash or DSpark drafter, which is loaded as a part of the model."""
    block_conversion: BlockConversion | None = None

    def read_config(self) -> DecoderConfig:
        config, trained = read_config(self.folder), self.block_conversion
        return (
            replace(config, decoding=trained.diffusion.decoding(config.decoding))
            if trained
            else config
        )

    @property
    def trained_files(self) -> list[Path]:
        """What `mercury convert` wrote beside the base model."""
        if self.conversion:
            return [self.conversion.folder / name for name in (MANIFEST, DENOISER_WEIGHTS)]
        if trained := self.block_conversion:
            names = [MANIFEST] if trained.diffusion.is_merged else [MANIFEST, DIFFUSION_WEIGHTS]
            return [trained.folder / name for name in names]
        return []

    @property
    def hub_id(self) -> str:
        """The published name, which is all that tells some variants of a family apart, or else empty."""
        if self.quantised:
            return self.quantised.name
        snapshot = hub_snapshot(self.folder)
        return snapshot[0] if snapshot else ""

    @property
    def name(self) -> str:
        return self.hub_id or self.folder.name

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantised or self.imported)


def locate(
    model: str | Path,
    revision: str | None = None,
    *,
    load_format: str = "auto",
    offline: bool = False,
    weights: bool = True,
    merged: Path | None = None,
) -> ModelSource:
    """Finds `model`, downloading what the cache lacks. A caller that only tokenises can skip `weights`."""
    if load_format not in ("auto", "dummy"):
        raise MercuryError(f"load_format must be auto or dummy, not {load_format!r}")
    dummy = load_format == "dummy"
    find = partial(_find_folder, weights=weights and not dummy, offline=offline)
    named = _HUB_IDS.get(model, model) if isinstance(model, str) else model
    folder = (
        _SHIPPED[model] if isinstance(model, str) and model in _SHIPPED else find(named, revision)
    )
    if revision not in (None, "main") and not (_is_url(named) or _is_hub_id(named)):
        raise MercuryError(f"{model} is on this machine and has no revisions; leave out {revision}")
    conversion = read_manifest(folder) if (folder / MANIFEST).exists() else None
    if conversion:
        base, relative = conversion.base, folder / conversion.base.model
        try:
            folder = relative if relative.is_dir() else find(base.model, base.revision)
        except MercuryError as error:
            raise type(error)(f"the base model of {model}: {error}") from error
    require_config(folder)
    quantised = None if dummy else _read_quantisation(folder / QUANTISATION)
    imported = None if quantised else read_imported_format(folder)
    source = ModelSource(folder, None, dummy, quantised, merged and merged.expanduser(), imported)
    if isinstance(conversion, BlockConversion):
        return replace(source, block_conversion=conversion)
    return replace(source, conversion=conversion)


def hub_commit(model: str, revision: str | None) -> str | None:
    """Returns the commit that a hub model's revision means now, or None for any other model."""
    named = _HUB_IDS.get(model, model)
    return commit_of(named, revision) if _is_hub_id(named) else None


def bucket_version(model: str, revision: str | None) -> str | None:
    """Returns the version of the files that a model's URL holds now, or None for any other model."""
    return object_store.version_of(model, revision) if _is_url(model) else None


def _is_url(model: str | Path) -> bool:
    return isinstance(model, str) and "://" in model


def _is_hub_id(model: str | Path) -> bool:
    return (
        isinstance(model, str)
        and model.count("/") == 1
        and not model.startswith((".", "/", "~"))
        and not Path(model).exists()
    )


def _find_folder(model: str | Path, revision: str | None, *, weights: bool, offline: bool) -> Path:
    if _is_url(model):
        return object_store.download(str(model), revision, weights=weights, offline=offline)
    path = Path(model).expanduser()
    if path.suffix == ".gguf":
        raise MercuryError(f"{model}: {NO_GGUF}")
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise MercuryError(f"{path} is a file; give the folder that holds config.json")
    if not _is_hub_id(model):
        raise MercuryError(f"model folder {path} does not exist (a hub id looks like owner/name)")
    return download(str(model), revision, weights=weights, offline=offline)


def read_manifest(folder: Path) -> Conversion | BlockConversion:
    path = folder / MANIFEST
    raw = read_json(path)
    require_version(raw, DIFFUSION_VERSION if "diffusion" in raw else FORMAT_VERSION, path)
    try:
        base = BaseReference(**raw["base"])
        if "diffusion" in raw:
            return BlockConversion(folder, base, DiffusionConfig(**raw["diffusion"]))
        denoiser = raw["denoiser"] | {"cache_layers": tuple(raw["denoiser"]["cache_layers"])}
        return Conversion(folder, base, DenoiserConfig(**denoiser))
    except (KeyError, TypeError, ValueError) as error:
        raise MercuryError(f"{path} is damaged ({error}); convert the model again") from error


def write_manifest(conversion: Conversion | BlockConversion, training: dict[str, Any]) -> None:
    version = FORMAT_VERSION if isinstance(conversion, Conversion) else DIFFUSION_VERSION
    models = {name: value for name, value in asdict(conversion).items() if name != "folder"}
    write_json(
        conversion.folder / MANIFEST, {"format_version": version, **models, "training": training}
    )


def _read_quantisation(path: Path) -> Quantisation | None:
    if not path.exists():
        return None
    raw = read_json(path)
    require_version(raw, QUANTISATION_VERSION, path)
    try:
        kinds, original = tuple(raw["kinds"]), BaseReference(**raw["original"])
        adapter = raw["merged"], raw.get("merged_digest")
        found = Quantisation(raw["name"], raw["precision"], kinds, original, *adapter)
        if unknown := {found.precision, *found.kinds} - {"mixed", "bf16", "int8", "fp8", "int4"}:
            raise TypeError(f"no precision is called {unknown.pop()}")
    except (KeyError, TypeError) as error:
        raise MercuryError(f"{path} is damaged ({error}); optimize the model again") from error
    return found


def write_quantisation(folder: Path, quantisation: Quantisation) -> None:
    record = {"format_version": QUANTISATION_VERSION, **asdict(quantisation)}
    write_json(folder / QUANTISATION, record)
