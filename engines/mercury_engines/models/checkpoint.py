"""Reads safetensors files one tensor at a time, under the decoder's own names."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.families import LAYER_MODULES, LAYER_PREFIX, MODULES
from mercury_engines.models.hub import weight_files

_SAMPLES_PER_TENSOR = 4096


class TensorFiles:
    """Several safetensors files seen as one. No file stays mapped between reads."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            if not path.exists():
                raise MercuryError(f"{path} is missing; weights must be in safetensors format")
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
                        self._paths[name] = path
            except (SafetensorError, OSError) as error:
                raise MercuryError(
                    f"{path} is cut off or damaged ({error}); delete it and fetch it again"
                ) from error

    def read(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor


class Checkpoint:
    """A decoder's weights, checked against its config when opened."""

    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        self._files = TensorFiles(weight_files(folder))
        self._tied_head = config.tied_head
        self.shapes = decoder_shapes(config)
        for name, shape in self.shapes.items():
            parts = self._parts(name)
            for part in parts:
                if part not in self._files.shapes:
                    raise MercuryError(f"the checkpoint in {folder} lacks the tensor {part}")
            found = [self._files.shapes[part] for part in parts]
            if any(f[1:] != shape[1:] for f in found) or sum(f[0] for f in found) != shape[0]:
                raise MercuryError(
                    f"in {folder}, {' + '.join(parts)} is shaped {found}, "
                    f"but config.json implies {shape}"
                )

    def read(self, name: str) -> Tensor:
        """The weight in its stored precision."""
        return torch.cat([self._files.read(part) for part in self._parts(name)])

    def fingerprint(self) -> str:
        """Identifies the weights by a sample of every tensor, wherever and however they are stored."""
        digest = hashlib.sha256()
        for name in self.shapes:
            for part in self._parts(name):
                flat = self._files.read(part).flatten()
                stride = (len(flat) // _SAMPLES_PER_TENSOR) | 1  # Odd, to visit every column.
                digest.update(flat[::stride].float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def _parts(self, name: str) -> list[str]:
        module, kind = name.rsplit(".", 1)
        if module == "head" and self._tied_head:
            module = "embed"
        if module in MODULES:
            return [f"{part}.{kind}" for part in MODULES[module]]
        _, index, module = module.split(".")
        return [f"{LAYER_PREFIX}.{index}.{part}.{kind}" for part in LAYER_MODULES[module]]
