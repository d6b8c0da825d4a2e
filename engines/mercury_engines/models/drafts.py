"""Which model drafts for which. Settings use this too, so it must not import torch."""

from dataclasses import replace
from pathlib import Path

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.models.config import is_drafter, read_config
from mercury_engines.models.source import DEFAULT_MODEL, SMALL_MODEL, ModelSource, locate

NO_DRAFT_MODEL = "none"


def draft_model_for(
    model: object, named: str | Path | None, method: str | None
) -> str | Path | None:
    """Returns the draft model that was named, or else the one that comes with `model`."""
    if named == NO_DRAFT_MODEL:
        return None
    if named is not None and method not in (None, "auto"):
        raise MercuryError(f"method {method} uses no draft model; leave out method or draft_model")
    is_default = named is None and model == SMALL_MODEL and method in (None, "auto")
    return DEFAULT_MODEL if is_default else named


def locate_draft(name: str | Path, target: ModelSource, offline: bool = False) -> ModelSource:
    return locate(name, load_format="dummy" if target.dummy else "auto", offline=offline)


def with_drafter(target: ModelSource, name: str | Path | None) -> ModelSource:
    """Adds the draft model to the target if it is a DFlash or DSpark drafter, which runs as a part of it."""
    if name is None:
        return target
    folder = locate_draft(name, target).folder
    if not is_drafter(read_json(folder / "config.json")):
        return target
    _require_causal("the served model", target)
    return replace(target, drafter=folder)


def _require_causal(role: str, source: ModelSource) -> None:
    if source.conversion and role != "draft_model":
        raise MercuryError(
            "this model drafts with its own denoiser; serve its base model to use draft_model"
        )
    if read_config(source.folder).decoding.methods != ("autoregressive",):
        raise MercuryError(f"draft_model needs two causal models, and {role} is a diffusion model")


def require_compatible(target: ModelSource, draft: ModelSource) -> None:
    _require_causal("the served model", target)
    _require_causal("draft_model", draft)
    ours, theirs = _vocabulary(target), _vocabulary(draft)
    sizes = {read_config(source.folder).vocab_size for source in (target, draft)}
    if ours != theirs if ours and theirs else len(sizes) > 1:
        raise MercuryError(
            f"{draft.name} cannot draft for {target.name}, because their vocabularies differ; "
            "choose a draft model of the same family"
        )


def _vocabulary(source: ModelSource) -> object:
    """Returns the tokens and their ids, without the added ones, in which variants of a family differ."""
    path = source.folder / "tokenizer.json"
    return read_json(path).get("model", {}).get("vocab") if path.exists() else None
