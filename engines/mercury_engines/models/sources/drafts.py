"""Which model drafts for which. Settings use this too, so it must not import torch."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, read_optional_json
from mercury_engines.models.config import is_drafter, read_config
from mercury_engines.models.sources.source import DEFAULT_MODEL, SMALL_MODEL, ModelSource, locate
from mercury_engines.models.tokens import read_added_tokens, read_stop_token_ids

NO_DRAFT_MODEL = "none"

Draft = TypeVar("Draft", bound=str | Path | ModelSource)


def draft_model_for(model: object, named: Draft | None, method: str | None) -> Draft | str | None:
    """Returns the draft model that was named, or else the one that comes with `model`."""
    if named == NO_DRAFT_MODEL:
        return None
    if named is not None and method not in (None, "auto"):
        raise MercuryError(f"method {method} uses no draft model; leave out method or draft_model")
    is_default = named is None and model == SMALL_MODEL and method in (None, "auto")
    return DEFAULT_MODEL if is_default else named


def locate_draft(
    draft: str | Path | ModelSource, target: ModelSource, offline: bool = False
) -> ModelSource:
    if isinstance(draft, ModelSource):
        return draft
    return locate(draft, load_format="dummy" if target.dummy else "auto", offline=offline)


def with_drafter(target: ModelSource, draft: str | ModelSource | None) -> ModelSource:
    """Adds the draft model to the target if it is a DFlash or DSpark drafter, which runs as a part of it."""
    if draft is None:
        return target
    folder = locate_draft(draft, target).folder
    if not is_drafter(read_json(folder / "config.json")):
        return target
    _require_causal("the served model", target)
    return replace(target, dflash_folder=folder)


def _require_causal(role: str, source: ModelSource) -> None:
    if source.conversion and role != "draft_model":
        raise MercuryError(
            "this model drafts with its own denoiser; serve its base model to use draft_model"
        )
    # A model that was converted for `block` still writes causally, so it can draft.
    config = read_config(source.folder) if role == "draft_model" else source.read_config()
    if config.decoding.methods != ("autoregressive",):
        raise MercuryError(f"draft_model needs two causal models, and {role} is a diffusion model")


def require_compatible(target: ModelSource, draft: ModelSource) -> None:
    """At `instant` the draft model writes alone, so every token id must mean the same to both models."""
    _require_causal("the served model", target)
    _require_causal("draft_model", draft)
    if difference := _difference(target.folder, draft.folder):
        raise MercuryError(
            f"{draft.name} cannot draft for {target.name}, because {difference}; "
            "choose a draft model of the same family and the same chat tuning"
        )


def require_teachable(teacher: ModelSource, student: ModelSource) -> None:
    """A student learns its teacher's token ids, so they must mean the same to both."""
    if "autoregressive" not in teacher.read_config().decoding.methods:
        raise MercuryError(
            f"the teacher must write from left to right, and {teacher.name} does not"
        )
    if difference := _difference(teacher.folder, student.folder):
        raise MercuryError(
            f"{student.name} cannot learn from {teacher.name}, because {difference}; choose a teacher "
            "of the same family, or give rows that have their answers"
        )


def _difference(target: Path, draft: Path) -> str | None:
    ours, theirs = _vocabulary(target), _vocabulary(draft)
    if ours and not theirs:
        return "it has no tokenizer to compare"
    if ours and ours != theirs:
        token = min(ours ^ theirs)[1]
        return f"their vocabularies differ, first in the token {token!r}"
    if not ours and read_config(target).vocab_size != read_config(draft).vocab_size:
        return "their vocabularies differ in size"
    for role in ("bos_token", "eos_token"):
        expected, found = _special_token(target, role), _special_token(draft, role)
        if expected and found and expected != found:
            return f"its {role} is {found!r} and not {expected!r}"
    stops = [read_stop_token_ids(folder, read_config(folder)) for folder in (target, draft)]
    if all(stops) and stops[0].isdisjoint(stops[1]):
        return "they end an answer with different tokens"
    return None


def _vocabulary(folder: Path) -> set[tuple[int, str]]:
    """Returns each id with its token, including the added and special ones."""
    tokenizer = read_optional_json(folder / "tokenizer.json")
    vocab = tokenizer.get("model", {}).get("vocab") or read_optional_json(folder / "vocab.json")
    if isinstance(vocab, list):  # A Unigram model lists its tokens in order, with their scores.
        vocab = {token: index for index, (token, _) in enumerate(vocab)}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    tables = (vocab, added, read_added_tokens(folder))
    return {(index, token) for table in tables for token, index in table.items()}


def _special_token(folder: Path, role: str) -> str | None:
    token = read_optional_json(folder / "tokenizer_config.json").get(role)
    return token.get("content") if isinstance(token, dict) else token
