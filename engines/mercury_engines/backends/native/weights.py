"""Writes a model's weights in the layouts that the native kernels read."""

from collections.abc import Callable
from typing import BinaryIO

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.native.program import CACHE_LINE, TABLES, WEIGHTS, Opcode, Value
from mercury_engines.models.model import Model
from mercury_engines.models.weights.packed import GROUP, Packed

_BLOCK, _PANEL = 64, 32  # These must match `kernels.h`.


class WeightFiles:
    """Writes each weight when a program uses it, so that none stays in memory. `on_read` reports progress."""

    def __init__(
        self,
        model: Model,
        precision: str,
        weights: BinaryIO,
        tables: BinaryIO,
        on_read: Callable[[str], None],
    ) -> None:
        self.model, self._precision = model, precision
        self._files = {WEIGHTS: weights, TABLES: tables}
        self._on_read = on_read
        self._matrices: dict[str | None, list[Value]] = {}
        self._tables: dict[str, tuple[Opcode, Value]] = {}

    def floats(self, name: str) -> Value:
        self._on_read(name)
        return self.write(self.model.read(name).float())

    def table(self, name: str) -> tuple[Opcode, Value]:
        """Writes an embedding table. It is not quantised: being mapped, only its used rows cost memory."""
        if name not in self._tables:
            self._on_read(name)
            table = self.model.read(name)
            is_bf16 = table.dtype == torch.bfloat16
            code = Opcode.EMBED_BF16 if is_bf16 else Opcode.EMBED
            self._tables[name] = code, self.write(table if is_bf16 else table.float(), TABLES)
        return self._tables[name]

    def packed(self, name: str) -> Packed | None:
        """Returns None for a weight that is held in fp16, as one in fp8 is."""
        self._on_read(name)
        return None if self._precision == "fp8" else self.model.packed(name, self._precision)

    def matmul_operands(self, weight: Packed | Tensor, name: str | None) -> list[Value]:
        """Writes a matrix or a stack of experts. One with a name is written once for all programs."""
        if name is None or name not in self._matrices:
            self._matrices[name] = self._written(weight)
        return self._matrices[name]

    def _written(self, packed: Packed | Tensor) -> list[Value]:
        """The layouts are those of `tile_fp16.h`, `tile_int4.h` and `tile_int8.h`."""
        if isinstance(packed, Tensor):
            return [self.write(_in_panels(packed.half()).mT)]
        if packed.precision == "int4":
            return [self.write(_int4_panels(packed))]
        levels = functional.pad(packed.values, (0, -packed.values.shape[-1] % _BLOCK))
        panels = _in_panels(levels.view(torch.uint8) ^ 128).unflatten(2, (-1, 4))
        return [self.write(panels.transpose(1, 2)), self.write(packed.scales.float())]

    def write(self, tensor: Tensor, space: int = WEIGHTS) -> Value:
        file = self._files[space]
        offset = file.seek(-file.tell() % CACHE_LINE, 1)
        file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return Value.new(tensor.shape[-1], space, offset)


def _in_panels(matrices: Tensor) -> Tensor:
    """Pads and reshapes `[..., outputs, columns]` to `[panels, PANEL, columns]`."""
    padded = functional.pad(matrices, (0, 0, 0, -matrices.shape[-2] % _PANEL))
    return padded.reshape(-1, _PANEL, padded.shape[-1])


def _int4_panels(packed: Packed) -> Tensor:
    """Returns the bytes `[panels, groups, GROUP_BYTES]`."""
    nibbles = _in_panels((packed.levels() + 8).view(torch.uint8))
    low, high = nibbles.unflatten(2, (-1, GROUP // 8, 2, 4)).unbind(4)
    values = (low | high << 4).permute(0, 2, 3, 1, 4).flatten(2)
    scales = _in_panels(packed.scales.half()).mT.flatten().view(torch.uint8)
    return torch.cat([values, scales.view(*values.shape[:2], -1)], dim=2)
