"""Records the decoder's operations as instructions for the native kernels."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import BinaryIO, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.native.program import (
    CACHE_LINE,
    TABLES,
    WEIGHTS,
    Opcode,
    Program,
    Value,
)
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops
from mercury_engines.models.packed import hadamard

_BLOCK, _PANEL = 64, 32  # These must match `kernels.h`.


class WeightFiles:
    """Writes each weight when a program uses it, so that none stays in memory. `on_read` reports progress."""

    def __init__(
        self, model: Model, weights: BinaryIO, tables: BinaryIO, on_read: Callable[[str], None]
    ) -> None:
        self.model = model
        self._files = {WEIGHTS: weights, TABLES: tables}
        self._on_read = on_read
        self._tables: dict[str, tuple[Opcode, Value]] = {}

    def vector(self, name: str) -> Value:
        self._on_read(name)
        return self._write(WEIGHTS, self.model.read(name).float())

    def table(self, name: str) -> tuple[Opcode, Value]:
        """Writes an embedding table. It is not quantised: being mapped, only its used rows cost memory."""
        if name not in self._tables:
            self._on_read(name)
            table = self.model.read(name)
            is_bf16 = table.dtype == torch.bfloat16
            code = Opcode.EMBED_BF16 if is_bf16 else Opcode.EMBED
            self._tables[name] = code, self._write(TABLES, table if is_bf16 else table.float())
        return self._tables[name]

    def matmul_weights(self, name: str) -> tuple[Value, Value]:
        """Writes the int8 levels as `[panels, inputs / 4, PANEL, 4]` for `matmul.c`, and the scales."""
        self._on_read(name)
        packed = self.model.packed(name, "int8")
        assert packed is not None
        outputs, inputs = packed.values.shape
        levels = functional.pad(packed.values, (0, -inputs % _BLOCK, 0, -outputs % _PANEL))
        panels = (levels.view(torch.uint8) ^ 128).unflatten(0, (-1, _PANEL)).unflatten(2, (-1, 4))
        weights = self._write(WEIGHTS, panels.transpose(1, 2))
        return weights, self._write(WEIGHTS, packed.scales.float())

    def _write(self, space: int, tensor: Tensor) -> Value:
        file = self._files[space]
        offset = file.seek(-file.tell() % CACHE_LINE, 1)
        file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return Value.new(tensor.shape[-1], space, offset)


class NativeOps(Ops[Value]):
    """The operations of dense models other than Gemma. `Loader.obstacle` refuses the rest."""

    def __init__(self, program: Program, files: WeightFiles, kv_width: int = 0) -> None:
        self._emit = program.emit
        self._files = files
        self._shapes = files.model.shapes
        self.kv = Value.new(kv_width)
        """`[tokens, kv_width]`: the new keys and values of every attention layer, side by side."""
        self._kv_used = 0

    def embed(self, module: str, ids: Value) -> Value:
        name = self._files.model.canonical_name(f"{module}.weight")
        (code, table), (rows, width) = self._files.table(name), self._shapes[name]
        return self._emit(code, Value.new(width), ids, table, size=rows)

    def linear(self, module: str, x: Value) -> Value:
        outputs, inputs = self._shapes[name := f"{module}.weight"]
        self._emit(Opcode.QUANTISE, x, x, size=len(hadamard(inputs)))
        weights, scales = self._files.matmul_weights(name)
        y = self._emit(Opcode.MATMUL, Value.new(outputs), weights, scales, size=inputs)
        if f"{module}.bias" in self._shapes:
            return self.add(y, self._files.vector(f"{module}.bias"))
        return y

    def norm(self, module: str, x: Value) -> Value:
        weight = self._files.vector(f"{module}.weight")
        return self._emit(Opcode.NORM, Value.new(x.width), x, weight, size=weight.width)

    def add(self, a: Value, b: Value) -> Value:
        return self._emit(Opcode.ADD, Value.new(a.width), a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._emit(Opcode.MULTIPLY, Value.new(a.width), a, b)

    def dot(self, a: Value, b: Value) -> Value:
        return self._emit(Opcode.DOT, Value.new(1), a, b, width=a.width)

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Value]:
        return list(map(x.part, accumulate(widths, initial=0), widths))

    def concat(self, parts: Sequence[Value]) -> Value:
        widths = [part.width for part in parts]
        whole = Value.new(sum(widths))
        for place, part in zip(self.split(whole, widths), parts, strict=True):
            self._emit(Opcode.COPY, place, part)
        return whole

    def silu(self, x: Value) -> Value:
        return self._emit(Opcode.SILU, Value.new(x.width), x)

    def attend(self, cache_layer: int, q: Value, k: Value, v: Value) -> Value:
        width = k.width + v.width
        # The denoiser's keys are never cached, so they go to scratch memory.
        kv = self.kv.part(self._kv_used, width) if self.kv.width else Value.new(width)
        self._kv_used += width
        return self._emit(Opcode.ATTEND, Value.new(q.width), q, k, v, kv, size=cache_layer)

    def _unsupported(self, *arguments: object, **named: object) -> NoReturn:
        raise NotImplementedError

    unit_norm = scale = select = gelu = tanh = route = mix = _unsupported
