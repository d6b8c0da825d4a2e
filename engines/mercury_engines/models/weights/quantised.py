"""Reads and writes the weights that `mercury optimize` produces. docs/memory.md describes the format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.sources.hub import QUANTISED_WEIGHTS
from mercury_engines.models.weights.checkpoint import Checkpoint, TensorFiles
from mercury_engines.models.weights.packed import GROUP, PARTS, Packed, hadamard_rotate


class QuantisedCheckpoint(Checkpoint):
    """A checkpoint under the decoder's weight names, with extra tensors such as `NAME.scales` if quantised."""

    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        path = folder / QUANTISED_WEIGHTS
        self._files = TensorFiles([path])
        self._shapes = decoder_shapes(config)
        if config.tied_head:
            del self._shapes["head.weight"]
        found = self._files.shapes
        self._parts = {
            name: [name, *(f"{name}.{part}" for part in PARTS if f"{name}.{part}" in found)]
            for name in self._shapes
        }
        for name, shape in self._shapes.items():
            *rows, inputs = shape
            int4 = (*rows, inputs // 2), (*rows, inputs // GROUP)
            layouts = [(shape, None), (shape, (*rows, 1)), int4]  # Pairs of values and scales.
            if (found.get(name), found.get(f"{name}.scales")) not in layouts:
                raise MercuryError(
                    f"{path} lacks the tensor {name} of shape {shape}; optimize the model again"
                )

    def packed(self, name: str) -> Packed | None:
        values, *others = self._parts[name]
        parts: dict[str, Any] = {part.rpartition(".")[2]: self._files.read(part) for part in others}
        return Packed(self._files.read(values), **parts) if parts else None

    def parts(self, name: str) -> list[Tensor]:
        packed = self.packed(name)
        return [hadamard_rotate(packed.dequantised()) if packed else self._files.read(name)]


def save_weights(folder: Path, weights: Mapping[str, Tensor | Packed]) -> None:
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        parts = {"values": weight} if isinstance(weight, Tensor) else weight.tensors
        for part, tensor in parts.items():
            tensors[name if part == "values" else f"{name}.{part}"] = tensor.cpu().contiguous()
    (folder / QUANTISED_WEIGHTS).write_bytes(save(tensors))
