"""The parts of the settings that hold API keys, sampling defaults and the content filter's rules."""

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
from mercury_engines.sampling import Quality
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.formats import Glossary, Term


class _Section(Body):
    model_config = ConfigDict(strict=False, frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _accept_hyphens(cls, raw: Any) -> Any:
        """Allows `top-p` for `top_p`, as the rest of a settings file does."""
        if not isinstance(raw, dict):
            return raw
        return {str(name).replace("-", "_"): value for name, value in raw.items()}


Name = Annotated[str, Field(pattern=r"^[\w.@:-]+$", max_length=64)]
_RATES = (
    "requests_per_minute", "tokens_per_minute", "batch_requests_per_minute", "batch_tokens_per_minute",
)  # fmt: skip


# One API key, known only by its hash, with the models, defaults and rate limits that apply to it.
class Key(_Section):
    name: Name
    tenant: Name | None = None
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
    models: list[str] | None = Field(default=None, min_length=1)
    deadline_ms: float | None = Field(default=None, gt=0)
    ttft_ms: float | None = Field(default=None, gt=0)
    tpot_ms: float | None = Field(default=None, gt=0)
    min_quality: Quality | None = None
    priority: int | None = None
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    batch_requests_per_minute: PositiveInt | None = None
    batch_tokens_per_minute: PositiveInt | None = None
    glossary: Glossary | None = None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


def tenant_of(key: Key | None) -> str:
    """Returns the owner of a caller's files, jobs, cached prefixes, rates and metrics ("" with no key)."""
    return (key.tenant or key.name) if key else ""


def by_tenant(keys: Sequence[Key]) -> dict[str, list[Key]]:
    """Groups keys by tenant. A tenant has one allowance, so a rate set on one key is copied to the others."""
    tenants: dict[str, list[Key]] = {}
    for key in keys:
        tenants.setdefault(tenant_of(key), []).append(key)
    for tenant, tenant_keys in tenants.items():
        stated = {rate: {getattr(key, rate) for key in tenant_keys} - {None} for rate in _RATES}
        if differing := [rate for rate, values in stated.items() if len(values) > 1]:
            raise ValueError(f"the keys of the tenant {tenant} differ in {differing[0]}")
        shared = {rate: values.pop() for rate, values in stated.items() if values}
        tenant_keys[:] = [key.model_copy(update=shared) for key in tenant_keys]
    return tenants


def digest(secret: bytes) -> str:
    """Hashes an API key. Keys are long and random, so a fast hash gives nothing away."""
    return hashlib.sha256(secret).hexdigest()


def require_distinct(keys: Sequence[Key]) -> None:
    if len({key.name for key in keys}) < len(keys):
        raise ValueError("two keys have one name; api_key counts as the key `default`")
    if len({key.sha256 for key in keys}) < len(keys):
        raise ValueError("two keys have one sha256")
    by_tenant(keys)  # Raises if a tenant's keys disagree on a rate.


# The operator's values for the sampling fields that a request leaves out.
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


# The content filter's rules. `hook` names a Python function, as `module:function` or `file.py:function`.
class FilterSettings(_Section):
    words: list[Term] = []
    patterns: list[Annotated[str, Field(min_length=1, max_length=2000)]] = []
    hook: str | None = Field(default=None, pattern=r"^.+:[\w.]+$")

    @model_validator(mode="before")
    @classmethod
    def _read_word_files(cls, raw: Any) -> Any:
        """Merges `word_files` into `words` now, so that the cluster's nodes do not need the files."""
        if not isinstance(raw, dict):
            return raw
        rest = {key: value for key, value in raw.items() if key not in ("word_files", "word-files")}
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
    def _make_path_absolute(cls, hook: str) -> str:
        module, _, function = hook.rpartition(":")
        is_file = module.endswith(".py")
        return f"{Path(module).expanduser().resolve()}:{function}" if is_file else hook

    @model_validator(mode="after")
    def _require_a_rule(self) -> Self:
        if not (self.words or self.patterns or self.hook):
            raise ValueError("give words, word_files, patterns or a hook")
        return self
