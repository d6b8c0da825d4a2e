"""Records the decoder's operations as instructions for the native kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NoReturn

import torch
from torch import Tensor

from mercury_engines.backends.native.lora import FACTORS_WIDTH
from mercury_engines.backends.native.program import Opcode, Program, Value
from mercury_engines.backends.native.weights import WeightFiles
from mercury_engines.models.config import MoeConfig
from mercury_engines.models.ops import Ops, RunExpert
from mercury_engines.models.weights.adapters import adaptable
from mercury_engines.models.weights.packed import Packed, hadamard_rotate, round_to_nearest


class NativeOps(Ops[Value]):
    """The operations of every family but Gemma, which `NativeLoader.unsupported_reason` refuses."""

    def __init__(
        self,
        program: Program,
        files: WeightFiles,
        kv_width: int = 0,
        lora: Value | None = None,
        rotation: Value | None = None,
    ) -> None:
        """`lora` is the input that `LoraTables` fills, and `rotation` a drafter's cosines and sines."""
        self._rotation = rotation
        self._program, self._emit = program, program.emit
        self._files = files
        self._shapes = files.model.shapes
        self.kv = Value.new(kv_width)
        """`[tokens, kv_width]`: the new keys and values of every attention layer, side by side."""
        self._kv_used = 0
        self._factors = {
            module: lora.part(index * FACTORS_WIDTH, FACTORS_WIDTH)
            for index, module in enumerate(adaptable(files.model.config))
            if lora
        }

    def embed(self, module: str, ids: Value) -> Value:
        name = self._files.model.canonical_name(f"{module}.weight")
        (code, table), (rows, width) = self._files.table(name), self._shapes[name]
        return self._emit(code, Value.new(width), ids, table, size=rows)

    def linear(self, module: str, x: Value) -> Value:
        if packed := self._files.packed(name := f"{module}.weight"):
            y = self._matmul(packed, x, name)
        else:
            y = self._float_matmul(self._files.model.read(name), x, name)
        if packed and packed.down is not None and packed.up is not None:
            y = self.add(y, self._low_rank(packed.down, packed.up, packed.is_rotated, x))
        if f"{module}.bias" in self._shapes:
            y = self.add(y, self._files.floats(f"{module}.bias"))
        if module in self._factors:
            self._emit(Opcode.ADD_LORA, y, x, self._factors[module], size=x.width)
        return y

    def norm(self, module: str, x: Value) -> Value:
        weight = self._files.floats(f"{module}.weight")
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

    def store(self, cache_layer: int, k: Value, v: Value) -> None:
        assert self._rotation is not None
        keys, values = self.split(self.kv.part(self._kv_used, 2 * k.width), (k.width, k.width))
        self._kv_used += 2 * k.width
        self._emit(Opcode.ROTATE, keys, k, self._rotation, size=self._rotation.width)
        self._emit(Opcode.COPY, values, v)

    def route(self, module: str, x: Value, moe: MoeConfig) -> tuple[Value, Value]:
        """Returns one value twice: every expert's weight, `[tokens, experts]`, or 0 if it is not chosen."""
        files, count = self._files, moe.num_experts
        router = files.floats(f"{module}.weight")
        logits = self._emit(Opcode.PROJECT, Value.new(count), x, router, size=x.width)
        has_bias = f"{module}.bias" in self._shapes
        bias = files.floats(f"{module}.bias") if has_bias else files.write(torch.zeros(count))
        fields = moe.top_k, moe.num_groups, moe.top_groups, moe.sigmoid, moe.normalise, moe.scale
        rule = files.write(torch.tensor([*fields, moe.capacity], dtype=torch.float32))
        code = Opcode.ROUTE_BLOCKS if moe.capacity else Opcode.ROUTE
        weights = self._emit(code, Value.new(count), logits, bias, rule, size=moe.routing_block)
        return weights, weights

    def mix(self, x: Value, experts: Value, weights: Value, run: RunExpert[Value]) -> Value:
        total = self._emit(Opcode.ZERO, Value.new(x.width))
        instructions = self._program.instructions
        start = len(instructions)
        self._emit(Opcode.EXPERTS, weights)
        # `x` is an operand only so that its memory is not reused before the last expert has read it.
        self._emit(Opcode.ADD_EXPERT, total, run(self, x), weights, x)
        instructions[start] = instructions[start]._replace(size=len(instructions) - start - 1)
        return total

    def _low_rank(self, down: Tensor, up: Tensor, is_rotated: bool, x: Value) -> Value:
        if not is_rotated:
            # These are zero points, which must stay as they are. Each expert has its own.
            by_expert = down.expand(*up.shape[:-2], -1, -1)
            return self._float_matmul(up, self._float_matmul(by_expert, x))
        # This is a small residual, so rounding it to int8 loses next to nothing.
        reduced = self._matmul(round_to_nearest(hadamard_rotate(down.float()), "int8"), x)
        return self._matmul(round_to_nearest(up, "int8"), reduced)

    def _float_matmul(self, weight: Tensor, x: Value, name: str | None = None) -> Value:
        (panels,) = self._files.matmul_operands(weight, name)
        return self._emit(Opcode.MATMUL_FP16, Value.new(weight.shape[-2]), panels, x, size=x.width)

    def _matmul(self, packed: Packed, x: Value, name: str | None = None) -> Value:
        is_int4 = packed.precision == "int4"
        quantise = Opcode.QUANTISE_FOR_INT4 if is_int4 else Opcode.QUANTISE
        self._emit(quantise, x, x, size=packed.hadamard_block(x.width))
        y, operands = Value.new(packed.values.shape[-2]), self._files.matmul_operands(packed, name)
        return self._emit(
            Opcode.MATMUL_INT4 if is_int4 else Opcode.MATMUL, y, *operands, size=x.width
        )

    def _unsupported(self, *arguments: object, **named: object) -> NoReturn:
        raise NotImplementedError

    unit_norm = scale = select = gelu = tanh = _unsupported
