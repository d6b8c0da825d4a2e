"""The settings that say who may call, what may be said, and what a request gets unasked."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import regex
from pydantic import (
    ConfigDict,
    Field,
    PositiveInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from mercury_engines import MercuryError
from mercury_engines.files import read_text
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.formats import Glossary, Term


class _Section(Body):
    model_config = ConfigDict(strict=False, frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _as_elsewhere_in_the_file(cls, raw: Any) -> Any:
        return (
            {str(k).replace("-", "_"): v for k, v in raw.items()} if isinstance(raw, dict) else raw
        )


Name = Annotated[str, Field(pattern=r"^[\w.@:-]+$", max_length=64)]
_RATES = (
    "requests_per_minute", "tokens_per_minute", "batch_requests_per_minute", "batch_tokens_per_minute",
)  # fmt: skip


class Key(_Section):
    name: Name
    tenant: Name | None = None
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
    models: list[str] | None = Field(default=None, min_length=1)
    deadline_ms: float | None = Field(default=None, gt=0)
    priority: int | None = None
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    batch_requests_per_minute: PositiveInt | None = None
    batch_tokens_per_minute: PositiveInt | None = None
    glossary: Glossary | None = None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


def tenant_of(key: Key | None) -> str:
    """Who owns a caller's files, jobs, cached prefixes, rates and metrics. An open service is one tenant."""
    return (key.tenant or key.name) if key else ""


def by_tenant(keys: Sequence[Key]) -> dict[str, list[Key]]:
    """A tenant has one allowance, so a rate that any of its keys states is given to them all."""
    tenants: dict[str, list[Key]] = {}
    for key in keys:
        tenants.setdefault(tenant_of(key), []).append(key)
    for tenant, own in tenants.items():
        stated = {rate: {getattr(key, rate) for key in own} - {None} for rate in _RATES}
        if differing := [rate for rate, values in stated.items() if len(values) > 1]:
            raise ValueError(f"the keys of the tenant {tenant} differ in {differing[0]}")
        shared = {rate: values.pop() for rate, values in stated.items() if values}
        own[:] = [key.model_copy(update=shared) for key in own]
    return tenants


def digest(secret: bytes) -> str:
    """Keys are long and random, so a fast hash gives nothing away."""
    return hashlib.sha256(secret).hexdigest()


def require_distinct(keys: Sequence[Key]) -> None:
    if len({key.name for key in keys}) < len(keys):
        raise ValueError("two keys have one name; api_key counts as the key `default`")
    if len({key.sha256 for key in keys}) < len(keys):
        raise ValueError("two keys have one sha256")
    by_tenant(keys)


class SamplingDefaults(_Section):
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    max_tokens: PositiveInt | None = None

    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)


class FilterSettings(_Section):
    words: list[Term] = []
    patterns: list[Annotated[str, Field(min_length=1, max_length=2000)]] = []
    hook: str | None = Field(default=None, pattern=r"^.+:[\w.]+$")

    @model_validator(mode="before")
    @classmethod
    def _read_word_files(cls, raw: Any) -> Any:
        """They are read here, so that the cluster's nodes need not have them."""
        if not isinstance(raw, dict):
            return raw
        rest = {
            name: value for name, value in raw.items() if name not in ("word_files", "word-files")
        }
        paths, words = raw.get("word_files") or raw.get("word-files") or [], raw.get("words") or []
        if not (isinstance(paths, list) and isinstance(words, list)):
            raise ValueError("words and word_files must be lists")
        for path in paths:
            lines = read_text(Path(str(path)).expanduser()).split("\n")
            listed = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
            if not listed or any("\0" in line for line in listed):
                raise MercuryError(f"{path} must be UTF-8 text with a word or phrase on each line")
            words = [*words, *listed]
        return rest | {"words": words}

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: list[str]) -> list[str]:
        for number, pattern in enumerate(patterns, 1):
            try:
                if regex.fullmatch(pattern, ""):
                    raise ValueError(f"pattern {number} matches the empty text, and so any text")
            except regex.error as error:
                raise ValueError(f"pattern {number} is not valid: {error}") from None
        return patterns

    @field_validator("hook")
    @classmethod
    def _from_anywhere(cls, hook: str) -> str:
        place, _, function = hook.rpartition(":")
        return f"{Path(place).expanduser().resolve()}:{function}" if place.endswith(".py") else hook

    @model_validator(mode="after")
    def _filters_something(self) -> Self:
        if not (self.words or self.patterns or self.hook):
            raise ValueError("give words, word_files, patterns or a hook")
        return self
