"""A network as a list of instructions for the C kernels.

An operand is a range of columns in a *space*, which is a matrix with one row per token: the scratch memory, an
input or an output. Weights live in spaces with a row stride of 0, so that every token sees the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple

PROGRAM_VERSION = 3
"""Raise this when the instructions or the weight layout change, so that older builds are ignored."""
SCRATCH, WEIGHTS, TABLES = range(3)
"""The first spaces of every program. Its inputs follow, and then its outputs."""
CACHE_LINE = 64  # In bytes. Every value and weight starts at a multiple of this.
_MAX_OPERANDS = 5


class Opcode(IntEnum):
    """What an instruction does. `kernels.h` lists the same opcodes in the same order."""

    COPY = 0
    ZERO = auto()
    ADD = auto()
    MULTIPLY = auto()
    DOT = auto()
    SILU = auto()
    NORM = auto()
    EMBED = auto()
    EMBED_BF16 = auto()
    PROJECT = auto()
    ADD_LORA = auto()
    ROUTE = auto()
    ADD_EXPERT = auto()
    ROTATE = auto()
    QUANTISE = auto()
    QUANTISE_FOR_INT4 = auto()
    MATMUL = auto()
    MATMUL_INT4 = auto()
    MATMUL_FP16 = auto()
    ATTEND = auto()
    EXPERTS = auto()
    ROUTE_BLOCKS = auto()


@dataclass(eq=False)
class Storage:
    """A range of bytes in each row of a space. A scratch range gets its offset in `Program.finish`."""

    size: int
    space: int = SCRATCH
    offset: int = 0


class Value(NamedTuple):
    """A `[tokens, width]` matrix of floats, which begins `start` floats into its storage."""

    storage: Storage
    width: int
    start: int = 0

    @classmethod
    def new(cls, width: int, space: int = SCRATCH, offset: int = 0) -> "Value":
        return cls(Storage(4 * width, space, offset), width)

    def part(self, start: int, width: int) -> "Value":
        return Value(self.storage, width, self.start + start)


class Instruction(NamedTuple):
    """One operation on `width` columns. The first operand is the result; `kernels.h` explains `size`."""

    code: Opcode
    width: int
    size: int
    operands: Sequence[Value]


@dataclass
class Program:
    """Collects instructions, and then assigns scratch memory to their operands."""

    instructions: list[Instruction] = field(default_factory=list)
    num_inputs: int = 0

    def input(self, width: int = 0) -> Value:
        """Declares an input of floats `[tokens, width]`, or of ids `[tokens]` if there is no width."""
        self.num_inputs += 1
        return Value.new(width, TABLES + self.num_inputs)

    def emit(
        self, code: Opcode, *operands: Value, width: int | None = None, size: int = 0
    ) -> Value:
        self.instructions.append(Instruction(code, width or operands[0].width, size, operands))
        return operands[0]

    def finish(self, *outputs: Value) -> dict[str, Any]:
        """Returns the program as JSON data. An output that fills its storage is computed in place, uncopied."""
        for space, value in enumerate(outputs, TABLES + self.num_inputs + 1):
            if 4 * value.width == value.storage.size:
                value.storage.space = space
            else:
                self.emit(Opcode.COPY, Value.new(value.width, space), value)
        scratch = self._allocate_scratch()
        return {
            "outputs": [value.width for value in outputs],
            # With an even number of lines per row, a column's elements would crowd into few CPU cache sets.
            "scratch_bytes": CACHE_LINE * (scratch // CACHE_LINE | 1),
            "instructions": [_encoded(instruction) for instruction in self.instructions],
        }

    def _allocate_scratch(self) -> int:
        """Puts each scratch storage in the first gap among the live ones, and returns the bytes per row."""
        used = [
            [value.storage for value in instruction.operands if value.storage.space == SCRATCH]
            for instruction in self.instructions
        ]
        last_use = {storage: index for index, storages in enumerate(used) for storage in storages}
        live: list[Storage] = []
        row_bytes = 0
        for index, storages in enumerate(used):
            for storage in storages:
                if storage not in live:
                    storage.offset = _first_gap(live, storage.size)
                    live.append(storage)
                    row_bytes = max(row_bytes, _end(storage))
            live = [storage for storage in live if last_use[storage] > index]
        return row_bytes


def _end(storage: Storage) -> int:
    return storage.offset + storage.size + -storage.size % CACHE_LINE


def _first_gap(live: Sequence[Storage], size: int) -> int:
    start = 0
    for storage in sorted(live, key=lambda each: each.offset):
        if start + size <= storage.offset:
            break
        start = _end(storage)
    return start


def _encoded(instruction: Instruction) -> list[int]:
    code, width, size, operands = instruction
    places = [n for v in operands for n in (v.storage.space, v.storage.offset + 4 * v.start)]
    return [code, width, size, *places, *[0, 0] * (_MAX_OPERANDS - len(operands))]
