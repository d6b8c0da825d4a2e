"""One row for each back end. Free of torch, so that settings and deployments can read it."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mercury_engines.backends.loader import BackendLoader


@dataclass(frozen=True)
class BackendSpec:
    folder: str
    """The package whose `loader.py` has its `Loader`. It is imported on first use."""
    precisions: tuple[str, ...]
    """The first is its default on a CPU. Anything else is refused at load."""
    devices: tuple[str, ...]
    kv_dtype: str | None = None
    """The torch type of its KV cache, where that does not follow the precision."""
    holds_scores: bool = False
    """Its attention needs memory for every pair of a query and a key."""
    uses_torch_threads: bool = False


BACKENDS = {
    "native": BackendSpec(".native", ("int8",), ("cpu",), kv_dtype="float16"),
    "onnxruntime": BackendSpec(".onnx", ("int8", "fp32", "int4"), ("cpu",), holds_scores=True),
    "torch": BackendSpec(
        ".eager", ("fp32", "bf16", "int8", "fp8", "int4"), ("cpu", "cuda"), uses_torch_threads=True
    ),
    "tensorrt": BackendSpec(".tensorrt", ("bf16", "fp32", "int8", "fp8", "int4"), ("cuda",)),
}


def loader_of(backend: str) -> "BackendLoader":
    module = import_module(f"{BACKENDS[backend].folder}.loader", __package__)
    loader: BackendLoader = module.Loader(backend)
    return loader


def devices_for(backend: str, precision: str) -> tuple[str, ...]:
    """Where these settings can run. `auto` keeps int8 on the CPU, which alone multiplies in int8."""
    if backend == "auto":
        return ("cpu",) if precision == "int8" else ("cpu", "cuda")
    return BACKENDS[backend].devices
