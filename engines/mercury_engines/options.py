"""What a caller asks of a back end, and what was chosen for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mercury_engines.backends.cuda.devices import Gpu


class Variant(NamedTuple):
    """What a back end is built to do besides the usual."""

    int8_cache: bool = False
    adapters: bool = False


USUAL = Variant()


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The fields are `Engine.load`'s, with the method and the context resolved."""

    backend: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    tensor_parallel_size: int = 1
    method: str = ""
    context: int = 1
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    max_sequences: int = 64
    chunk_size: int | None = None
    threads: int | None = None
    cache_dir: Path | None = None
    plans: Path | None = None
    kv_cache_dtype: str = "auto"
    has_adapters: bool = False

    @property
    def variant(self) -> Variant:
        return Variant(self.kv_cache_dtype == "int8", self.has_adapters)

    def prefill_tokens(self, kernels: str | None = None) -> int:
        """A step's budget. Paged kernels need no memory for scores, and a GPU fills only with many rows."""
        return self.chunk_size or (2048 if kernels in ("triton", "flash-attn") else 256)


@dataclass(frozen=True)
class BackendChoice:
    backend: str
    precision: str
    reason: str
    gpus: tuple[Gpu, ...] = ()
    kernels: str | None = None
    """For torch: `flash-attn`, `triton` or `plain`."""

    def __str__(self) -> str:
        return f"torch with {self.kernels} kernels" if self.kernels and self.gpus else self.backend

    def announcement(self, method: str) -> str:
        return f"Using {self} in {self.precision}, method {method}: {self.reason}"
