"""The engine's options, with their defaults and checks. Torch is not imported, so settings can use them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mercury_engines.errors import MercuryError

KERNELS = ("triton", "flash-attn", "plain")
"""The attention kernels of the torch back end."""
PLUGIN = "plugin"
"""The kernels of a TensorRT plan that holds our paged attention."""
_SIZES = (
    "max_model_len", "kv_cache_tokens", "max_sequences", "chunk_size", "threads",
    "tensor_parallel_size", "max_adapters",
)  # fmt: skip


class Variant(NamedTuple):
    """The optional features that a back end is built with."""

    int8_cache: bool = False
    adapters: bool = False


DEFAULT_VARIANT = Variant()


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How to load and run a model. docs/configuration.md describes the fields that users set."""

    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    cuda_graphs: bool = True
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    max_sequences: int = 64
    chunk_size: int | None = None
    threads: int | None = None
    cache_dir: Path | None = None
    plans: Path | None = None
    kv_cache_dtype: str = "auto"
    adapters: Mapping[str, str | Path] | None = None
    adapter_dir: Path | None = None
    max_adapters: int = 8
    token_editing: bool | None = None
    mask_token_id: int | None = None
    stop_token_ids: Iterable[int] | None = None
    self_check: bool | None = None
    """By default, a back end is checked only on a GPU."""

    # These are filled in once the model is known. `context` is the resolved `max_model_len`.
    method: str = ""
    context: int = 1
    reserved_bytes: int = 0
    """Memory that is not in use yet but will be, such as a draft model's KV cache."""

    def __post_init__(self) -> None:
        for name in _SIZES:
            if (size := getattr(self, name)) is not None and size < 1:
                raise MercuryError(f"{name} must be 1 or more, not {size}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise MercuryError("gpu_memory_utilization must be above 0 and at most 1")
        if self.device not in ("auto", "cpu", "cuda"):
            raise MercuryError(f"device must be auto, cpu or cuda, not {self.device!r}")
        if self.kernels not in ("auto", *KERNELS):
            choices = " or ".join(KERNELS)
            raise MercuryError(f"kernels must be auto, {choices}, not {self.kernels!r}")
        if self.kv_cache_dtype not in ("auto", "int8"):
            raise MercuryError(f"kv_cache_dtype must be auto or int8, not {self.kv_cache_dtype!r}")

    @property
    def has_adapters(self) -> bool:
        return bool(self.adapters or self.adapter_dir)

    @property
    def variant(self) -> Variant:
        return Variant(self.kv_cache_dtype == "int8", self.has_adapters)

    def prefill_tokens(self, kernels: str | None = None) -> int:
        """A step's prefill budget. Paged kernels store no attention scores, and a GPU needs many rows."""
        return self.chunk_size or (2048 if kernels in ("triton", "flash-attn", PLUGIN) else 256)
