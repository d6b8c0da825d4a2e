"""Reads a checkpoint's safetensors files one tensor at a time, under the decoder's weight names."""

import hashlib
import math
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.ops import Shapes
from mercury_engines.models.sources.hub import NO_GGUF, weight_files
from mercury_engines.models.sources.imported_format import ADVICE

# A fingerprint hashes this many elements from the start, middle and end of each tensor.
_SAMPLE_SIZE = 1024
_MISMATCH = "check that the config and the weights come from the same model"
FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
_SCALE = re.compile(r"scales?(_inv|_2)?$|zero_point$|qzeros$|\.SCB$")
_KV_SCALE = re.compile(r"\.(k|v|kv|q|prob)_(scale|zero_point)$")


class TensorFiles:
    """Presents several safetensors files as one. No file stays memory-mapped between reads."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        """As safetensors names them, such as `BF16`."""
        self._paths: dict[str, Path] = {}
        for path in paths:
            if not path.exists():
                raise MercuryError(f"{path} is missing; {_advice_for_missing(path)}")
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        header = file.get_slice(name)
                        self.shapes[name] = tuple(header.get_shape())
                        self.dtypes[name] = header.get_dtype()
                        self._paths[name] = path
            except (SafetensorError, OSError) as error:
                raise MercuryError(
                    f"{path} is cut off or damaged ({error}); delete it and fetch it again"
                ) from error

    def read(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor


def _advice_for_missing(path: Path) -> str:
    if any(path.parent.glob("*.gguf")):
        return NO_GGUF
    if path.name == "model.safetensors":
        return "pickled weights (.bin, .pt) can run code and are never loaded: convert them to safetensors"
    return "fetch the model again"


def stored_names(config: DecoderConfig, name: str) -> list[str]:
    """Returns the names of the stored tensors that, concatenated in order, make the decoder's weight `name`."""
    if name == "head.weight" and config.tied_head:
        name = "embed.weight"
    layer = re.match(r"layers\.(\d+)", name)
    key, names = re.sub(r"^layers\.\d+", "layers.{i}", name), config.family.names
    module, kind = key.rsplit(".", 1)
    parts = names.get(key) or [f"{part}.{kind}" for part in names[module]]
    experts = config.moe.num_experts if config.moe and "{e}" in parts[0] else 1
    return [
        part.format(i=layer and layer[1], e=expert) for expert in range(experts) for part in parts
    ]


class Checkpoint:
    """A decoder's weights on disk. Opening it checks their shapes against the config."""

    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        shapes = decoder_shapes(config)
        self._open(folder, shapes, {name: stored_names(config, name) for name in shapes})

    def _open(self, folder: Path, shapes: Shapes, stored_as: dict[str, list[str]]) -> None:
        self._files = TensorFiles(weight_files(folder))
        self._shapes, self._parts = shapes, stored_as
        for name, parts in self._parts.items():
            found, shape = [], self._shapes[name]
            for part in parts:
                if (stored := self._stored_shape(part, shape[-1])) is None:
                    raise MercuryError(
                        f"the checkpoint in {folder} lacks the tensor {part}; {_MISMATCH}"
                    )
                found.append(stored)
            inputs_differ = any(len(each) > 1 and each[-1] != shape[-1] for each in found)
            if inputs_differ or sum(map(math.prod, found)) != math.prod(shape):
                raise MercuryError(
                    f"in {folder}, {' + '.join(parts[:3])} is shaped {found[:3]}, "
                    f"but config.json implies {shape} in all; {_MISMATCH}"
                )
        self._require_understood(folder)

    def _require_understood(self, folder: Path) -> None:
        """Refuses quantised weights that would be taken at face value, and so write nonsense."""
        advice = (
            f"the checkpoint is quantised in a way that its config does not declare. Restore its "
            f"quantization_config or hf_quant_config.json, or {ADVICE}"
        )
        for part in self._float_parts():
            if (dtype := self._files.dtypes[part]) not in FLOAT_DTYPES:
                raise MercuryError(f"in {folder}, {part} is stored as {dtype}; {advice}")
        read = set(self._all_parts())
        modules = {part.rpartition(".")[0] for part in read}
        for name in sorted(self._files.shapes.keys() - read):
            if _SCALE.search(name) and not self._is_needless(name):
                parents = {name[: dot.start()] for dot in re.finditer(r"\.", name)}
                # A part that is not run, such as a vision tower, may have any.
                if parents & modules:
                    raise MercuryError(f"in {folder}, {name} would not be applied; {advice}")

    def _float_parts(self) -> list[str]:
        """Returns the stored tensors that are used as they are."""
        return self._all_parts()

    def _is_needless(self, scale: str) -> bool:
        """Whether a scale only says how to round something that is not a weight."""
        return bool(_KV_SCALE.search(scale))

    def _stored_shape(self, part: str, inputs: int) -> tuple[int, ...] | None:
        """Returns the shape of one of the tensors that make a weight of `inputs` columns, if it exists."""
        return self._files.shapes.get(part)

    def read(self, name: str) -> Tensor:
        """Returns a weight in its stored precision, shaped as `decoder_shapes` says."""
        return torch.cat(self.parts(name)).view(self._shapes[name])

    def parts(self, name: str) -> list[Tensor]:
        """Returns the stored tensors that make a weight. They are mapped, so unused rows are never read."""
        return [self._files.read(part) for part in self._parts[name]]

    def digest(self) -> str:
        """Hashes every byte of the weights, whereas `fingerprint` only samples them."""
        digest = hashlib.sha256()
        for part in self._all_parts():
            digest.update(self._files.read(part).flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _all_parts(self) -> list[str]:
        return sorted({part for parts in self._parts.values() for part in parts})

    def fingerprint(self) -> str:
        """Identifies the weights by a sample of every tensor, however they are split among files.

        Converted models store this value, so it must never change for the same weights.
        """
        digest = hashlib.sha256()
        for part in self._all_parts():
            flat = self._files.read(part).flatten()
            for start in (0, len(flat) // 2, -_SAMPLE_SIZE):
                digest.update(flat[start:][:_SAMPLE_SIZE].float().numpy().tobytes())
        return digest.hexdigest()[:32]
