"""The result of back end selection."""

from dataclasses import dataclass

from mercury_engines.devices import Gpu


@dataclass(frozen=True)
class BackendChoice:
    """A back end, precision and set of GPUs for a model, with the reason for choosing them."""

    backend: str
    precision: str
    reason: str
    gpus: tuple[Gpu, ...] = ()
    kernels: str | None = None
    """For torch: `flash-attn`, `triton` or `plain`. For TensorRT: `plugin`."""

    def __str__(self) -> str:
        has_kernels = self.kernels and self.gpus
        return f"{self.backend} with {self.kernels} kernels" if has_kernels else self.backend

    def announcement(self, method: str) -> str:
        return f"Using {self} in {self.precision}, method {method}: {self.reason}"
