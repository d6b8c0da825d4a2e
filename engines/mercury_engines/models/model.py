"""Presents a checkpoint as named weights that any back end can load."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.denoiser import denoiser_shapes
from mercury_engines.models.ops import Shapes
from mercury_engines.models.sources.diffusion import DIFFUSION_WEIGHTS
from mercury_engines.models.sources.hub import hub_snapshot
from mercury_engines.models.sources.source import (
    DENOISER_WEIGHTS,
    BaseReference,
    BlockConversion,
    Conversion,
    ModelSource,
)
from mercury_engines.models.weights.adapters import Adapter, AdapterFiles
from mercury_engines.models.weights.checkpoint import Checkpoint
from mercury_engines.models.weights.dflash_checkpoint import DFlashCheckpoint
from mercury_engines.models.weights.dummy import random_weight
from mercury_engines.models.weights.imported import ImportedCheckpoint
from mercury_engines.models.weights.packed import (
    MAX_LEVEL,
    Packed,
    can_quantise,
    packed_bytes,
    round_to_nearest,
)
from mercury_engines.models.weights.quantised import QuantisedCheckpoint
from mercury_engines.models.weights.trained import TrainedFile, save_trained

_VOCABULARY = "denoiser.vocabulary"


class Model:
    """A decoder, and its denoiser or drafter if it has one. Weights are read on demand and never kept."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.config = source.read_config()
        self.denoiser = source.conversion.denoiser if source.conversion else None
        self.shapes = decoder_shapes(self.config)
        self.canonical_names = [name for name in self.shapes if name == self.canonical_name(name)]
        """The names of the decoder's weights, leaving out a tied head."""
        self._checkpoint = _open_checkpoint(source, self.config)
        self.base_fingerprint = self._checkpoint.fingerprint() if self._checkpoint else "dummy"
        self.draft_vocabulary = torch.arange(self.denoiser.vocab_size if self.denoiser else 0)
        """`[draft_vocab]`: the token id of each column of the denoiser's logits."""
        identity = str(self.config).encode()
        if self.config.moe and self.config.routing_block:
            identity += f"{self.config.moe.capacity} {self.config.routing_block}".encode()
        self.merged = self._open_adapter(source.merged) if source.merged else None
        identity += self.merged.digest.encode() if self.merged else b""
        self.trained = self._open_trained(source.block_conversion)
        """The updates that make the checkpoint a block diffusion decoder."""
        identity += source.block_conversion.diffusion.identity if source.block_conversion else b""
        if source.conversion:
            config = source.conversion.denoiser
            self.shapes |= denoiser_shapes(self.config, config)
            self.shapes["denoiser.head.weight"] = (config.vocab_size, self.config.hidden_size)
            # The default number of steps changes no graph, so editing it needs no new build.
            identity += repr(replace(config, steps=1)).encode()
            identity += b"" if source.dummy else self._open_denoiser(source.conversion)
        self.fingerprint = _hashed(self.base_fingerprint, identity)
        """A hash that differs between any two models that may compute different things."""
        self.resume_fingerprint = _hashed(self._origin(), identity)
        """Like `fingerprint`, but shared by all roundings of one model to one precision."""
        self.dflash_checkpoint = None
        if source.dflash_folder:
            self.dflash_checkpoint = DFlashCheckpoint(
                source.dflash_folder, self.config, source.dummy
            )
            self.config = replace(self.config, dflash=self.dflash_checkpoint.config)
            self.shapes |= self.dflash_checkpoint.shapes

    @property
    def build_name(self) -> str:
        """Identifies what a back end builds. A drafter changes that, although it changes no answer."""
        name = self.fingerprint + (
            f"-{self.dflash_checkpoint.identity}" if self.dflash_checkpoint else ""
        )
        # A build of ragged blocks that 0.2.0 made has wrong scales, and must not be found.
        is_ragged = isinstance(self._checkpoint, ImportedCheckpoint) and self._checkpoint.is_ragged
        return f"{name}-ragged" if is_ragged else name

    @property
    def original(self) -> BaseReference:
        """Identifies the checkpoint as it was before any quantisation."""
        if self.source.quantised:
            return self.source.quantised.original
        if trained := self.source.block_conversion:
            return BaseReference(str(trained.folder), None, self.base_fingerprint)
        name, revision = hub_snapshot(self.source.folder) or (str(self.source.folder), None)
        return BaseReference(name, revision, self.base_fingerprint)

    def read(self, name: str) -> Tensor:
        """Returns the weight of shape `shapes[name]` in floating point, in its stored type if it has one."""
        name = self.canonical_name(name)
        if name == "denoiser.head.weight":
            return self.read("head.weight")[self.draft_vocabulary]
        if self._checkpoint is None:
            return random_weight(name, self.shapes[name])
        if self.dflash_checkpoint and name.startswith("drafter."):
            return self.dflash_checkpoint.read(name)
        if not name.startswith("denoiser."):
            weight = self._checkpoint.read(name)
            weight = self.trained.updated(name, weight) if self.trained else weight
            lora = self.merged and self.merged.factors.get(name.removesuffix(".weight"))
            if lora and name.endswith(".weight"):
                return weight.float().addmm_(lora.up, lora.down)
            return weight
        return self._denoiser_file.read(name)

    def packed(self, name: str, precision: str) -> Packed | None:
        """Returns the weight quantised for `precision`, or None if it stays in floating point."""
        if self.source.imported and precision not in MAX_LEVEL:
            return None
        if (stored := self._quantised_source(name)) is not None:
            return stored.packed(self.canonical_name(name))
        kind = self._load_precision(name, precision)
        packed = round_to_nearest(self.read(name), kind) if kind else None
        if packed and kind == "fp8":
            # Only dummy weights get here. An input scale makes them take as long as real ones would.
            return replace(packed, input_scale=torch.tensor(1.0))
        return packed

    def nbytes(self, precision: str, float_bytes: int | None, prefix: str = "") -> int:
        """Returns the bytes that the weights whose names start with `prefix` take at `precision`.

        An unquantised element takes `float_bytes`, or its stored size if that is None.
        """
        total = 0
        for name, shape in self._distinct_shapes(prefix).items():
            stored = self._quantised_source(name)
            if isinstance(stored, ImportedCheckpoint):
                kind = stored.precision_of(name) if precision in MAX_LEVEL else None
                floats = (float_bytes or 2) * math.prod(shape)
                total += packed_bytes(kind, shape) if kind else floats
            elif packed := stored and stored.packed(name):
                total += packed.nbytes
            elif not stored and (kind := self._load_precision(name, precision)):
                total += packed_bytes(kind, shape)
            else:
                total += (float_bytes or self.read(name).element_size()) * math.prod(shape)
        return total

    def parts(self, name: str) -> list[Tensor]:
        """Returns tensors whose concatenated rows are the weight, so that a shard can read only its own."""
        if self._checkpoint is None or self.merged or self.trained or name.startswith("denoiser."):
            return [self.read(name)]
        return self._checkpoint.parts(name)

    @cached_property
    def digest(self) -> str:
        """A hash of every byte of the decoder's weights, which `fingerprint` only samples."""
        return self._checkpoint.digest() if self._checkpoint else "dummy"

    def count(self, prefix: str = "") -> int:
        """Counts the parameters whose names start with `prefix`. A tied head is not counted again."""
        return sum(map(math.prod, self._distinct_shapes(prefix).values()))

    def canonical_name(self, name: str) -> str:
        """Returns the name under which a weight is stored. A tied head is stored as the embedding."""
        return "embed.weight" if name == "head.weight" and self.config.tied_head else name

    def _origin(self) -> str:
        """Identifies the weights by what they were made from.

        A calibration's sums depend on the processor and the thread count, so no two nodes need round alike.
        """
        stored = self.source.quantised
        if stored is None or (stored.merged and not stored.merged_digest):
            return self.base_fingerprint
        return f"{stored.original.fingerprint} {stored.precision} {stored.merged_digest}"

    def _distinct_shapes(self, prefix: str) -> Shapes:
        shapes = self.shapes.items()
        return {n: s for n, s in shapes if n.startswith(prefix) and n == self.canonical_name(n)}

    def _quantised_source(self, name: str) -> QuantisedCheckpoint | ImportedCheckpoint | None:
        is_own = not name.startswith(("denoiser.", "drafter."))
        if is_own and isinstance(self._checkpoint, QuantisedCheckpoint | ImportedCheckpoint):
            return self._checkpoint
        return None

    def _load_precision(self, name: str, precision: str) -> str | None:
        """Returns the precision to which a weight is quantised while loading, or None if it is not."""
        if precision not in (*MAX_LEVEL, "mixed"):
            return None
        kinds = ("int8",) if self.source.is_quantised else (precision, "int8")
        return next((kind for kind in kinds if can_quantise(kind, name, self.shapes[name])), None)

    def _open_adapter(self, folder: Path) -> Adapter:
        try:
            if self.source.is_quantised or self.source.dummy:
                raise MercuryError("merge it into the original weights, and optimize those")
            return AdapterFiles(folder, self.config, self.original).read()
        except MercuryError as error:
            raise MercuryError(f"the adapter in {folder} cannot be merged: {error}") from error

    def _require_base(self, conversion: Conversion | BlockConversion, trained: str) -> None:
        if conversion.base.fingerprint != self.base_fingerprint:
            raise MercuryError(
                f"the {trained} in {conversion.folder} was trained for other weights than "
                f"{conversion.base.model} now holds; restore them or convert the model again"
            )

    def _open_trained(self, conversion: BlockConversion | None) -> TrainedFile | None:
        if conversion is None or self.source.dummy:
            return None
        self._require_base(conversion, "model")
        if conversion.diffusion.is_merged:
            return None
        file = TrainedFile(path := conversion.folder / DIFFUSION_WEIGHTS)
        if file.digest().hex() != conversion.diffusion.digest:
            raise MercuryError(f"{path} is not the file that was trained; copy or convert it again")
        return file

    def _open_denoiser(self, conversion: Conversion) -> bytes:
        """Checks the denoiser against its base model, and returns a hash of its file."""
        self._require_base(conversion, "denoiser")
        self._denoiser_file = file = TrainedFile(conversion.folder / DENOISER_WEIGHTS)
        config = conversion.denoiser
        shapes = denoiser_shapes(self.config, config)
        for name, shape in (shapes | {_VOCABULARY: (config.vocab_size,)}).items():
            file.require(name, shape)
        self.draft_vocabulary = file.read(_VOCABULARY).long()
        return file.digest()


def _hashed(weights: str, rest: bytes) -> str:
    return hashlib.sha256(weights.encode() + rest).hexdigest()[:32]


def _open_checkpoint(source: ModelSource, config: DecoderConfig) -> Checkpoint | None:
    if source.dummy:
        return None
    if source.imported:
        return ImportedCheckpoint(source.folder, config, source.imported)
    return (QuantisedCheckpoint if source.quantised else Checkpoint)(source.folder, config)


def save_denoiser(folder: Path, weights: Mapping[str, Tensor], vocabulary: Tensor) -> None:
    save_trained(folder / DENOISER_WEIGHTS, {_VOCABULARY: vocabulary.to(torch.int32), **weights})
