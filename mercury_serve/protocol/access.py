"""The settings that say who may call, and what may be said."""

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


class Key(_Section):
    name: str = Field(pattern=r"^[\w.@:-]+$", max_length=64)
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
    models: list[str] | None = Field(default=None, min_length=1)
    deadline_ms: float | None = Field(default=None, gt=0)
    priority: int | None = None
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    glossary: Glossary | None = None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


def digest(secret: bytes) -> str:
    """Keys are long and random, so a fast hash gives nothing away."""
    return hashlib.sha256(secret).hexdigest()


def require_distinct(keys: Sequence[Key]) -> None:
    if len({key.name for key in keys}) < len(keys):
        raise ValueError("two keys have one name; api_key counts as the key `default`")
    if len({key.sha256 for key in keys}) < len(keys):
        raise ValueError("two keys have one sha256")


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
