"""A network as instructions over the columns of a few matrices. `kernels.h` has the same codes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

PROGRAM_VERSION = 1
"""Raise this when the instructions or the weights' layout change: older builds are then passed over."""
SCRATCH, WEIGHTS, TABLES = range(3)
"""The first spaces of every program. Its inputs follow, and then its outputs."""
LINE = 64  # Bytes. Every value and weight starts at a multiple of this.
_OPERANDS = 5


class Code(IntEnum):
    COPY = 0
    ADD = 1
    MULTIPLY = 2
    DOT = 3
    SILU = 4
    NORM = 5
    EMBED = 6
    EMBED_BF16 = 7
    QUANTISE = 8
    MATMUL = 9
    ATTEND = 10


@dataclass(eq=False)
class Storage:
    """Bytes of each row. Those in the scratch space get their offset when the program is laid out."""

    size: int
    space: int = SCRATCH
    offset: int = 0


class Value(NamedTuple):
    """`width` floats of each row, from the float `start` of a storage."""

    storage: Storage
    width: int
    start: int = 0

    @classmethod
    def new(cls, width: int, space: int = SCRATCH, offset: int = 0) -> "Value":
        return cls(Storage(4 * width, space, offset), width)

    def part(self, start: int, width: int) -> "Value":
        return Value(self.storage, width, self.start + start)


class Instruction(NamedTuple):
    code: Code
    width: int
    size: int
    operands: Sequence[Value]
    """The result comes first."""


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    num_inputs: int = 0

    def input(self, width: int = 0) -> Value:
        """Floats, or with no width an id for each row."""
        self.num_inputs += 1
        return Value.new(width, TABLES + self.num_inputs)

    def emit(self, code: Code, *operands: Value, width: int | None = None, size: int = 0) -> Value:
        self.instructions.append(Instruction(code, width or operands[0].width, size, operands))
        return operands[0]

    def finish(self, *outputs: Value) -> dict[str, Any]:
        """As plain data. An output that is a whole value is written in its place from the start."""
        for space, value in enumerate(outputs, TABLES + self.num_inputs + 1):
            if 4 * value.width == value.storage.size:
                value.storage.space = space
            else:
                self.emit(Code.COPY, Value.new(value.width, space), value)
        scratch = self._lay_out()
        return {
            "outputs": [value.width for value in outputs],
            # An odd number of lines, or a column of the rows would crowd one set of the cache.
            "scratch_bytes": LINE * (scratch // LINE | 1),
            "instructions": [_encoded(instruction) for instruction in self.instructions],
        }

    def _lay_out(self) -> int:
        """Put each storage in the first gap among those still needed. Returns the bytes of a row."""
        used = [
            [value.storage for value in instruction.operands if value.storage.space == SCRATCH]
            for instruction in self.instructions
        ]
        last_use = {storage: index for index, storages in enumerate(used) for storage in storages}
        live: list[Storage] = []
        most = 0
        for index, storages in enumerate(used):
            for storage in storages:
                if storage not in live:
                    storage.offset = _first_gap(live, storage.size)
                    live.append(storage)
                    most = max(most, _end(storage))
            live = [storage for storage in live if last_use[storage] > index]
        return most


def _end(storage: Storage) -> int:
    return storage.offset + storage.size + -storage.size % LINE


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
    return [code, width, size, *places, *[0, 0] * (_OPERANDS - len(operands))]
