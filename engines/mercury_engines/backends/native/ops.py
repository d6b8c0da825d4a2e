"""The decoder's operations, recorded as instructions."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import BinaryIO, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.native.program import LINE, TABLES, WEIGHTS, Code, Program, Value
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops
from mercury_engines.models.packed import hadamard

_BLOCK, _PANEL = 64, 32  # As in `kernels.h`.


class WeightFiles:
    """Writes the weights as the programs come to them, and holds none in memory."""

    def __init__(
        self, model: Model, weights: BinaryIO, tables: BinaryIO, note: Callable[[str], None]
    ) -> None:
        """`note` is told of each weight that is read."""
        self.model = model
        self._files = {WEIGHTS: weights, TABLES: tables}
        self._note = note
        self._tables: dict[str, tuple[Code, Value]] = {}

    def vector(self, name: str) -> Value:
        self._note(name)
        return self._write(WEIGHTS, self.model.read(name).float())

    def table(self, name: str) -> tuple[Code, Value]:
        """It is mapped, and costs memory only for the rows that are used. So it is not rounded."""
        if name not in self._tables:
            self._note(name)
            table = self.model.read(name)
            is_narrow = table.dtype == torch.bfloat16
            code = Code.EMBED_BF16 if is_narrow else Code.EMBED
            self._tables[name] = code, self._write(TABLES, table if is_narrow else table.float())
        return self._tables[name]

    def matmul_weights(self, name: str) -> tuple[Value, Value]:
        """The levels as `matmul_weights.c` reads them, and each output's scale."""
        self._note(name)
        packed = self.model.packed(name, "int8")
        assert packed is not None
        outputs, inputs = packed.values.shape
        levels = functional.pad(packed.values, (0, -inputs % _BLOCK, 0, -outputs % _PANEL))
        panels = (levels.view(torch.uint8) ^ 128).unflatten(0, (-1, _PANEL)).unflatten(2, (-1, 4))
        return self._write(WEIGHTS, panels.transpose(1, 2)), self._write(
            WEIGHTS, packed.scales.float()
        )

    def _write(self, space: int, tensor: Tensor) -> Value:
        file = self._files[space]
        offset = file.seek(-file.tell() % LINE, 1)
        file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return Value.new(tensor.shape[-1], space, offset)


class NativeOps(Ops[Value]):
    """For dense models other than Gemma: `support.py` keeps the rest away."""

    def __init__(self, program: Program, files: WeightFiles, kv_width: int = 0) -> None:
        self._emit = program.emit
        self._files = files
        self._shapes = files.model.shapes
        self.kv = Value.new(kv_width)
        """Each attention's new keys and values, packed."""
        self._kv_used = 0

    def embed(self, module: str, ids: Value) -> Value:
        name = self._files.model.own_name(f"{module}.weight")
        (code, table), (rows, width) = self._files.table(name), self._shapes[name]
        return self._emit(code, Value.new(width), ids, table, size=rows)

    def linear(self, module: str, x: Value) -> Value:
        outputs, inputs = self._shapes[name := f"{module}.weight"]
        self._emit(Code.QUANTISE, x, x, size=len(hadamard(inputs)))
        y = self._emit(
            Code.MATMUL, Value.new(outputs), *self._files.matmul_weights(name), size=inputs
        )
        if f"{module}.bias" in self._shapes:
            return self.add(y, self._files.vector(f"{module}.bias"))
        return y

    def norm(self, module: str, x: Value) -> Value:
        weight = self._files.vector(f"{module}.weight")
        return self._emit(Code.NORM, Value.new(x.width), x, weight, size=weight.width)

    def add(self, a: Value, b: Value) -> Value:
        return self._emit(Code.ADD, Value.new(a.width), a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._emit(Code.MULTIPLY, Value.new(a.width), a, b)

    def dot(self, a: Value, b: Value) -> Value:
        return self._emit(Code.DOT, Value.new(1), a, b, width=a.width)

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Value]:
        return list(map(x.part, accumulate(widths, initial=0), widths))

    def concat(self, parts: Sequence[Value]) -> Value:
        widths = [part.width for part in parts]
        whole = Value.new(sum(widths))
        for place, part in zip(self.split(whole, widths), parts, strict=True):
            self._emit(Code.COPY, place, part)
        return whole

    def silu(self, x: Value) -> Value:
        return self._emit(Code.SILU, Value.new(x.width), x)

    def attend(self, cache_layer: int, q: Value, k: Value, v: Value) -> Value:
        width = k.width + v.width
        # The denoiser's keys are never cached, so they go to scratch memory.
        kv = self.kv.part(self._kv_used, width) if self.kv.width else Value.new(width)
        self._kv_used += width
        return self._emit(Code.ATTEND, Value.new(q.width), q, k, v, kv, size=cache_layer)

    def _lacking(self, *arguments: object, **named: object) -> NoReturn:
        raise NotImplementedError

    unit_norm = scale = select = gelu = tanh = route = mix = _lacking
