"""A decoder, and its denoiser if it has one, as named weights that any back end can load."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.files import replacing
from mercury_engines.models.adapters import Adapter, AdapterFiles
from mercury_engines.models.checkpoint import Checkpoint, TensorFiles
from mercury_engines.models.config import read_config
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.denoiser import denoiser_shapes
from mercury_engines.models.dummy import random_weight
from mercury_engines.models.hub import hub_snapshot
from mercury_engines.models.packed import LEVELS, Packed, can_hold, nearest, packed_bytes
from mercury_engines.models.quantised import QuantisedCheckpoint
from mercury_engines.models.source import DENOISER_WEIGHTS, BaseReference, Conversion, ModelSource

_VOCABULARY = "denoiser.vocabulary"
_SMALLEST_PACKED = 16384  # Elements. Smaller tensors are stored as fp32.


class Model:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.name = source.name
        self.config = read_config(source.folder)
        self.denoiser = source.conversion.denoiser if source.conversion else None
        self.shapes = decoder_shapes(self.config)
        self.own_names = [name for name in self.shapes if name == self.own_name(name)]
        """The decoder's weights, of which a tied head is not one."""
        kind = QuantisedCheckpoint if source.quantised else Checkpoint
        self._checkpoint = None if source.dummy else kind(source.folder, self.config)
        self.base_fingerprint = self._checkpoint.fingerprint() if self._checkpoint else "dummy"
        self.draft_vocabulary = torch.arange(self.denoiser.vocab_size if self.denoiser else 0)
        """The token id of each column of the denoiser's logits."""
        identity = f"{self.base_fingerprint}{self.config}".encode()
        self._merged = self._open_adapter(source.merged) if source.merged else None
        identity += self._merged.digest.encode() if self._merged else b""
        if source.conversion:
            config = source.conversion.denoiser
            self.shapes |= denoiser_shapes(self.config, config)
            self.shapes["denoiser.head.weight"] = (config.vocab_size, self.config.hidden_size)
            # The default number of steps changes no graph, so editing it needs no new build.
            identity += repr(replace(config, steps=1)).encode()
            identity += b"" if source.dummy else self._open_denoiser(source.conversion)
        self.fingerprint = hashlib.sha256(identity).hexdigest()[:32]
        """Differs between any two models that may compute different things."""

    @property
    def original(self) -> BaseReference:
        """The checkpoint, as it was before any rounding."""
        if self.source.quantised:
            return self.source.quantised.original
        name, revision = hub_snapshot(self.source.folder) or (str(self.source.folder), None)
        return BaseReference(name, revision, self.base_fingerprint)

    def read(self, name: str) -> Tensor:
        """One of the weights in `shapes`, in floating point: as it is stored, if it is stored so."""
        name = self.own_name(name)
        if name == "denoiser.head.weight":
            return self.read("head.weight")[self.draft_vocabulary]
        if self._checkpoint is None:
            return random_weight(name, self.shapes[name])
        if not name.startswith("denoiser."):
            weight = self._checkpoint.read(name)
            added = self._merged and self._merged.factors.get(name.removesuffix(".weight"))
            return (
                weight.float().addmm_(added.up, added.down)
                if added and name.endswith(".weight")
                else weight
            )
        stored = self._denoiser_files.read(name)
        if stored.dtype == torch.int8:
            return stored * self._denoiser_files.read(f"{name}_scale")
        return stored

    def packed(self, name: str, precision: str) -> Packed | None:
        """The weight as it is held at `precision`, unless that is in floating point."""
        if (stored := self._stored_packed(name)) is not None:
            return stored.packed(self.own_name(name))
        kind = self._rounding(name, precision)
        packed = nearest(self.read(name), kind) if kind else None
        # Only dummy weights get here in fp8, and they are to be timed as real ones would run.
        return (
            replace(packed, input_scale=torch.tensor(1.0)) if packed and kind == "fp8" else packed
        )

    def nbytes(self, precision: str, float_bytes: int | None, prefix: str = "") -> int:
        """Of the weights whose names start with `prefix`.

        Those that are not packed take `float_bytes` each, or with None what they are stored in.
        """
        total = 0
        for name, shape in self.shapes.items():
            if name.startswith(prefix) and name == self.own_name(name):
                stored = self._stored_packed(name)
                if packed := stored and stored.packed(name):
                    total += packed.nbytes
                elif not stored and (kind := self._rounding(name, precision)):
                    total += packed_bytes(kind, shape)
                else:
                    total += (float_bytes or self.read(name).element_size()) * math.prod(shape)
        return total

    def parts(self, name: str) -> list[Tensor]:
        """Tensors whose rows, joined, are those of the weight. A shard reads only some."""
        if self._checkpoint is None or self._merged or name.startswith("denoiser."):
            return [self.read(name)]
        return self._checkpoint.parts(name)

    @cached_property
    def digest(self) -> str:
        """Changes with any byte of the decoder's weights, which `fingerprint` only samples."""
        return self._checkpoint.digest() if self._checkpoint else "dummy"

    def count(self, prefix: str = "") -> int:
        """Parameters whose names start with `prefix`. A tied head is not counted again."""
        shapes = self.shapes.items()
        return sum(
            math.prod(s)
            for name, s in shapes
            if name.startswith(prefix) and name == self.own_name(name)
        )

    def own_name(self, name: str) -> str:
        """A tied head is stored as the embedding."""
        return "embed.weight" if name == "head.weight" and self.config.tied_head else name

    def _stored_packed(self, name: str) -> QuantisedCheckpoint | None:
        stored = self._checkpoint
        return (
            stored
            if isinstance(stored, QuantisedCheckpoint) and not name.startswith("denoiser.")
            else None
        )

    def _rounding(self, name: str, precision: str) -> str | None:
        """The precision of a weight that is rounded as it is loaded."""
        if precision not in (*LEVELS, "mixed"):
            return None
        kinds = ("int8",) if self.source.quantised else (precision, "int8")
        return next((kind for kind in kinds if can_hold(kind, name, self.shapes[name])), None)

    def _open_adapter(self, folder: Path) -> Adapter:
        try:
            if self.source.quantised or self.source.dummy:
                raise MercuryError("merge it into the original weights, and optimize those")
            return AdapterFiles(folder, self.config, self.original).read()
        except MercuryError as error:
            raise MercuryError(f"the adapter in {folder} cannot be merged: {error}") from error

    def _open_denoiser(self, conversion: Conversion) -> bytes:
        """Check the denoiser against its base, and return what identifies it."""
        if conversion.base.fingerprint != self.base_fingerprint:
            raise MercuryError(
                f"the denoiser in {conversion.folder} was trained for other weights than "
                f"{conversion.base.model} now holds; restore them or convert the model again"
            )
        path = conversion.folder / DENOISER_WEIGHTS
        self._denoiser_files = TensorFiles([path])
        config = conversion.denoiser
        shapes = denoiser_shapes(self.config, config)
        for name, shape in (shapes | {_VOCABULARY: (config.vocab_size,)}).items():
            if self._denoiser_files.shapes.get(name) != shape:
                raise MercuryError(f"{path} lacks the tensor {name} of shape {shape}")
        self.draft_vocabulary = self._denoiser_files.read(_VOCABULARY).long()
        return hashlib.sha256(path.read_bytes()).digest()


def save_denoiser(folder: Path, weights: Mapping[str, Tensor], vocabulary: Tensor) -> None:
    """Store large matrices as int8 with a scale per row, which halves the file."""
    tensors = {_VOCABULARY: vocabulary.to(torch.int32).cpu()}
    for name, trained in weights.items():
        weight = trained.detach().float().cpu()
        if weight.dim() == 2 and weight.numel() >= _SMALLEST_PACKED:
            scale = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
            tensors[f"{name}_scale"] = scale
            weight = (weight / scale).round().to(torch.int8)
        tensors[name] = weight.contiguous()
    with replacing(folder / DENOISER_WEIGHTS) as scratch:
        scratch.write_bytes(save(tensors))  # `save_file` would make it readable only by its owner.
