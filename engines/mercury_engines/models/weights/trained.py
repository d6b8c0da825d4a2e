"""Reads and writes the weights that `mercury convert` trained."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.files import replacing
from mercury_engines.models.weights.checkpoint import TensorFiles

_MIN_PACKED_SIZE = 16384  # A tensor with fewer elements than this is stored as it is.


class TrainedFile:
    """A safetensors file in which a large matrix may be int8, with a scale for each row."""

    def __init__(self, path: Path) -> None:
        self._path, self._files = path, TensorFiles([path])
        self.shapes = self._files.shapes

    @property
    def rank(self) -> int | None:
        """That of its LoRA, if it holds one."""
        return next(
            (shape[0] for name, shape in self.shapes.items() if name.endswith(".down")), None
        )

    def digest(self) -> bytes:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shapes.get(name) != shape:
            raise MercuryError(f"{self._path} lacks the tensor {name} of shape {shape}")

    def read(self, name: str) -> Tensor:
        stored = self._files.read(name)
        if stored.dtype == torch.int8:
            return stored * self._files.read(f"{name}_scale")
        return stored.clone()  # A back end keeps it, and must not see later writes to the file.

    def updated(self, name: str, base: Tensor) -> Tensor:
        """Returns a weight of the base model as it was trained: replaced, with a LoRA added, or unchanged."""
        down, up = lora_names(name)
        if down in self.shapes:
            return torch.addmm(base.float(), self.read(up).float().T, self.read(down).float())
        return self.read(name) if name in self.shapes else base


def lora_names(weight: str) -> tuple[str, str]:
    """Names the factors of a weight's update `up.T @ down`. They are `[rank, inputs]` and `[rank, outputs]`."""
    return f"{weight}.down", f"{weight}.up"


def save_trained(path: Path, weights: Mapping[str, Tensor], packs: bool = True) -> None:
    tensors = {}
    for name, trained in weights.items():
        weight = trained.detach().cpu()
        if packs and weight.dim() == 2 and weight.numel() >= _MIN_PACKED_SIZE:
            scale = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
            tensors[f"{name}_scale"] = scale
            weight = (weight / scale).round().to(torch.int8)
        tensors[name] = weight.contiguous()
    with replacing(path) as scratch:
        scratch.write_bytes(save(tensors))  # `save_file` would make it readable only by its owner.
