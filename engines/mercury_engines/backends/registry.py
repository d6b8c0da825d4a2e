"""The table of back ends. It does not import torch, so that settings and deployments can read it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendSpec:
    """What is known about a back end without importing it."""

    loader: str
    """Its `BackendLoader`, as `module:class`. It is imported on first use."""
    precisions: tuple[str, ...]
    """The first is the default on a CPU. A precision that is not listed is refused at load."""
    devices: tuple[str, ...]
    kv_dtype: str | None = None
    """The torch dtype of its KV cache, if that does not follow from the precision."""
    materialises_scores: bool = False
    """Whether attention materialises its scores, needing memory for every query-key pair."""
    uses_torch_threads: bool = False


BACKENDS = {
    "native": BackendSpec(
        ".native.loader:NativeLoader", ("int8", "int4"), ("cpu",), kv_dtype="float16"
    ),
    "onnxruntime": BackendSpec(
        ".onnx.loader:OnnxRuntimeLoader",
        ("int8", "fp32", "int4"),
        ("cpu",),
        materialises_scores=True,
    ),
    "torch": BackendSpec(
        ".torch.loader:TorchLoader",
        ("fp32", "bf16", "int8", "fp8", "int4"),
        ("cpu", "cuda"),
        uses_torch_threads=True,
    ),
    "tensorrt": BackendSpec(
        ".tensorrt.loader:TensorRtLoader", ("bf16", "fp32", "int8", "fp8", "int4"), ("cuda",)
    ),
}


def devices_for(backend: str, device: str) -> tuple[str, ...]:
    """Returns the kinds of device that both settings allow."""
    offered = ("cpu", "cuda") if backend == "auto" else BACKENDS[backend].devices
    return tuple(kind for kind in offered if device in ("auto", kind))
