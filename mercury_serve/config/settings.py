"""Declares every setting, with its default and the checks on it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from mercury_engines import MercuryError
from mercury_engines.backends.registry import BACKENDS, devices_for
from mercury_engines.models.sources.adapter_paths import AdapterPaths
from mercury_engines.models.sources.drafts import draft_model_for
from mercury_engines.models.sources.source import DEFAULT_MODEL, ModelSource, locate
from mercury_engines.options import EngineOptions
from mercury_engines.sampling import Quality
from mercury_serve.protocol.access import (
    FilterSettings,
    Key,
    SamplingDefaults,
    digest,
    require_distinct,
)

if TYPE_CHECKING:
    Backend = str
else:  # A Literal, so that the command's flags and the Helm schema can list the values.
    Backend = Literal["auto", *BACKENDS]
Device = Literal["auto", "cpu", "cuda"]
Kernels = Literal["auto", "flash-attn", "triton", "plain"]
KvCacheDtype = Literal["auto", "int8"]
LoadFormat = Literal["auto", "dummy"]
Precision = Literal["auto", "fp32", "bf16", "fp8", "int8", "int4"]

_ENGINE_OPTIONS = {field.name for field in fields(EngineOptions)} - {"method"}


class _ServiceSettings(BaseSettings):
    """These cannot be set for one entry of `models`."""

    pinned_revisions: dict[str, str] = {}
    models: tuple[dict[str, Any], ...] = ()
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    root_path: str = Field("", pattern=r"^(/[\w.~-]+)*/?$")
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_ca_certs: Path | None = None
    ssl_cert_reqs: int = Field(0, ge=0, le=2)
    api_key: SecretStr | None = Field(None, min_length=1)
    keys: list[Key] | None = Field(None, min_length=1)
    keys_file: Path | None = None
    metrics_key: SecretStr | None = Field(None, min_length=1)
    cors_origins: list[Annotated[str, Field(pattern=r"^(\*|[\w+.-]+://[^/\s]+)$")]] = []
    max_body_bytes: PositiveInt = 4 * 2**20
    batch_api: bool = True
    batch_store: SecretStr | None = Field(None, min_length=1)
    max_file_bytes: PositiveInt = 200 * 2**20
    response_store_seconds: float = Field(86_400.0, ge=0)
    response_store_bytes: PositiveInt = 2**30
    deployment_id: str | None = Field(None, min_length=1, max_length=256)
    drain_seconds: float = Field(300.0, ge=0)
    log_format: Literal["text", "json"] = "text"
    log_file: Path | None = None
    otlp_endpoint: str | None = Field(None, pattern=r"^https?://\S+$")
    lite: bool = False
    address: str | None = None
    gateways: PositiveInt = 1


WHOLE_SERVICE = set(_ServiceSettings.model_fields)


class Settings(_ServiceSettings):
    """docs/configuration.md describes each field."""

    model_config = SettingsConfigDict(
        env_prefix="MERCURY_",
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    model: str = DEFAULT_MODEL
    revision: str | None = None
    served_model_name: str | None = None
    served_model_aliases: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    backend: Backend = "auto"
    device: Device = "auto"
    precision: Precision = "auto"
    method: str | None = None
    draft_model: str | None = Field(None, min_length=1)
    draft_revision: str | None = None
    load_format: LoadFormat = "auto"
    mask_token_id: int | None = None
    token_editing: bool | None = None
    chat_template: str | None = Field(None, min_length=1)
    default_chat_template_kwargs: dict[str, Any] = {}
    generation_config: Literal["auto", "none"] = "auto"
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    seed: int | None = None
    max_output_tokens: PositiveInt | None = None
    grow_canvas: bool = True
    approximate_cache: Literal["prefix", "dual"] | None = None
    cache_dir: Path | None = None
    plans: Path | None = None
    kernels: Kernels = "auto"
    cuda_graphs: bool = True
    self_check: bool = True
    require_gpu: bool | None = None
    kv_cache_dtype: KvCacheDtype = "auto"
    adapters: dict[Annotated[str, Field(min_length=1)], Path] = {}
    adapter_dir: Path | None = None
    max_adapters: PositiveInt = EngineOptions.max_adapters
    merge_adapter: Path | None = None

    deadline_ms: float | None = Field(None, gt=0)
    ttft_ms: float | None = Field(None, gt=0)
    tpot_ms: float | None = Field(None, gt=0)
    min_quality: Quality | None = None
    calibration: Path | None = None
    max_model_len: PositiveInt | None = None
    kv_cache_tokens: PositiveInt | None = None
    chunk_size: PositiveInt | None = None
    max_sequences: PositiveInt = EngineOptions.max_sequences
    max_queue: PositiveInt = 512
    threads: PositiveInt | None = None
    tensor_parallel_size: PositiveInt = EngineOptions.tensor_parallel_size
    gpu_memory_utilization: float = Field(EngineOptions.gpu_memory_utilization, gt=0, le=1)

    content_filter: FilterSettings | None = None
    stall_seconds: PositiveFloat = 120.0
    failover_retries: int = Field(2, ge=0, le=10)
    failover_seconds: PositiveFloat = 300.0

    min_replicas: int = Field(1, ge=0)
    max_replicas: PositiveInt | None = None
    scale_down_seconds: float = Field(600.0, ge=0)
    startup_seconds: float = Field(60.0, ge=0)
    target_utilization: float = Field(0.8, gt=0, le=1)
    quality_budget: float | None = Field(None, gt=0, lt=1)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: Any,
        **__: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)  # `load_settings` merges the sources.

    @property
    def name(self) -> str:
        """The name that requests use for the model."""
        return self.served_model_name or self.model

    @property
    def names(self) -> tuple[str, ...]:
        """That name, and then its aliases."""
        return tuple(dict.fromkeys((self.name, *self.served_model_aliases)))

    @property
    def devices(self) -> tuple[str, ...]:
        """The kinds of device that the model may run on."""
        return devices_for(self.backend, self.device)

    @property
    def batch_store_url(self) -> str:
        """The database URL of the batch store. A plain path means an SQLite file."""
        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        default = str(state / "mercury-serve" / "batches.sqlite")
        given = self.batch_store.get_secret_value() if self.batch_store else default
        return given if "://" in given else f"sqlite:///{Path(given).expanduser().resolve()}"

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or max(1, self.min_replicas)

    @property
    def drafter(self) -> str | None:
        """The draft model in use, which may be the one that comes with the model."""
        return draft_model_for(self.model, self.draft_model, self.method)

    @property
    def adapter_paths(self) -> AdapterPaths:
        return AdapterPaths(self.adapters, self.adapter_dir)

    def source(self, *, weights: bool = True, offline: bool = False) -> ModelSource:
        """Locates the model's files, and downloads them if necessary."""
        return locate(
            self.model,
            self._pinned(self.model, self.revision),
            load_format=self.load_format,
            offline=offline,
            weights=weights,
            merged=self.merge_adapter,
        )

    def draft_source(self, *, offline: bool = False) -> ModelSource | None:
        """Does the same for the draft model, if there is one."""
        if self.drafter is None:
            return None
        revision = self._pinned(self.drafter, self.draft_revision)
        return locate(self.drafter, revision, load_format=self.load_format, offline=offline)

    def _pinned(self, model: str, revision: str | None) -> str | None:
        return self.pinned_revisions.get(pin_key(model, revision), revision)

    def each_model(self) -> "list[Settings]":
        """Returns these settings merged with each entry of `models`. If `model` is set too, it picks one."""
        if not self.models:
            return [self]
        shared = self.model_dump(exclude_unset=True, exclude={"models", "model"})
        each = [_settings_for_entry(at, entry, shared) for at, entry in enumerate(self.models, 1)]
        names = [name for settings in each for name in settings.names]
        if twice := [name for name in names if names.count(name) > 1]:
            message = f"two of the models have one name, {twice[0]!r}; give each its own served_model_name"
            raise MercuryError(message)
        adapters = [*names, *(name for settings in each for name in settings.adapters)]
        if len(set(adapters)) < len(adapters):
            message = "an adapter has another's name, or a model's; list each under one model"
            raise MercuryError(message)
        if "model" not in self.model_fields_set:
            return each
        if self.model not in names:
            raise MercuryError(f"{self.model!r} is not one of the models: {', '.join(names)}")
        return [settings for settings in each if self.model in settings.names]

    def only_model(self) -> "Settings":
        first, *others = self.each_model()
        if others:
            raise MercuryError(f"the settings list several models; name one, such as {first.name}")
        return first

    def listed_keys(self) -> list[Key]:
        """Returns the keys from `keys` and `api_key`. The gateway adds those of `keys_file`."""
        secrets = [self.api_key.get_secret_value().encode()] if self.api_key else []
        return [*(self.keys or ()), *(Key(name="default", sha256=digest(s)) for s in secrets)]

    def engine_options(self) -> dict[str, Any]:
        """Returns the settings that are passed to `Engine.load` unchanged."""
        return self.model_dump(include=_ENGINE_OPTIONS)

    @model_validator(mode="before")
    @classmethod
    def _split_names(cls, values: dict[str, Any]) -> dict[str, Any]:
        """As in vLLM, `served_model_name` may be a list. The names after the first are aliases."""
        names, aliases = values.get("served_model_name"), values.get("served_model_aliases", ())
        if not (names and isinstance(names, list | tuple) and isinstance(aliases, list | tuple)):
            return values
        return values | {
            "served_model_name": names[0],
            "served_model_aliases": (*names[1:], *aliases),
        }

    @field_validator("max_model_len", "chunk_size", mode="before")
    @classmethod
    def _read_abbreviation(cls, value: Any) -> Any:
        """As in vLLM, 8k is 8,000 and 8K is 8,192, and `auto` or -1 leaves it to the server."""
        if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kKmM])", str(value)):
            return int(
                Decimal(found[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]]
            )
        return None if str(value) in ("auto", "-1") else value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.min_replicas > self.replica_limit:
            raise ValueError("min_replicas is above max_replicas")
        is_single = {self.min_replicas, self.replica_limit, self.gateways} == {1}
        if self.lite and (self.address or not is_single):
            raise ValueError(
                "lite runs one replica without Ray, so it takes no address, gateways or replica counts"
            )
        if self.root_path.rstrip("/") == "/v1":
            raise ValueError("root_path goes before /v1, which every route has already")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ValueError("the other ssl settings need ssl_certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ValueError(
                "ssl_cert_reqs needs ssl_ca_certs, which signs the clients' certificates"
            )
        if self.ssl_certfile and self.address:
            raise ValueError("on a Ray cluster of your own, terminate TLS in front of it")
        if not self.devices:
            raise ValueError(f"back end {self.backend} does not run on device {self.device}")
        if self.require_gpu and self.device == "cpu":
            raise ValueError("require_gpu contradicts device cpu")
        if self.draft_revision and not (self.drafter or self.models):
            raise ValueError("draft_revision needs draft_model")
        if clashing := [name for name in self.names if name in self.adapters]:
            raise ValueError(f"the adapter {clashing[0]} has the model's own name")
        if self.keys_file is not None and not self.keys_file.name:
            raise ValueError("keys_file is empty")
        require_distinct(self.listed_keys())
        if self.tensor_parallel_size > 1 and self.backend not in ("auto", "torch", "tensorrt"):
            raise ValueError(
                f"tensor_parallel_size above 1 needs back end torch or tensorrt; {self.backend} scales by "
                "replicas"
            )
        return self


def pin_key(model: str, revision: str | None) -> str:
    """Returns a model's key in `pinned_revisions`."""
    return f"{model}@{revision or 'main'}"


def check_keys(models: Sequence[Settings]) -> None:
    """Refuses a key that is limited to a model which is not served."""
    if any(settings.adapter_dir for settings in models):  # An adapter may arrive there later.
        return
    names = {name for settings in models for name in (*settings.names, *settings.adapters)}
    for key in models[0].keys or ():
        if unknown := sorted(set(key.models or ()) - names):
            message = f"the key {key.name} names the model {unknown[0]!r}, which is not served"
            raise MercuryError(message)


def _settings_for_entry(
    number: int, entry: Mapping[str, Any], shared: Mapping[str, Any]
) -> Settings:
    own = {name.replace("-", "_"): value for name, value in entry.items()}
    if "model" not in own:
        raise MercuryError(f"entry {number} of models needs a `model`")
    if wrong := sorted(own.keys() & WHOLE_SERVICE):
        raise MercuryError(f"{wrong[0]} is for the whole service, not for entry {number} of models")
    return validated({**shared, **own}, f"entry {number} of models: ")


def validated(values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Builds the settings, or raises `MercuryError` with a message that starts with `prefix`."""
    try:
        return Settings(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))
        reason = fault["msg"].removeprefix("Value error, ")
        raise MercuryError(prefix + (f"setting {name}: {reason}" if name else reason)) from None
