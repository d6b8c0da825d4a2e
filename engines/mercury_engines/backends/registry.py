"""The back ends, and what each can run. Free of torch, so that a deployment can be planned without it."""

PRECISIONS = {
    "native": ("int8",),
    "onnxruntime": ("int8", "fp32", "int4"),
    "torch": ("fp32", "bf16", "int8", "fp8", "int4"),
    "tensorrt": ("bf16", "fp32", "int8", "fp8", "int4"),
}
"""Anything else is refused at load."""
CPU_BACKENDS = ("native", "onnxruntime")
"""They run on nothing else, and from a build in the cache."""


def stays_on_cpu(backend: str, precision: str) -> bool:
    """Whether these settings leave any GPU unused. Only a CPU multiplies in int8."""
    return backend in CPU_BACKENDS or (backend, precision) == ("auto", "int8")
