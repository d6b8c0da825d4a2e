"""Runs a model's programs: each call of the contract is one call into the kernels, without the GIL."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.layout import query_gain, rotation
from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.backends.native.export import PROGRAMS_FILE, TABLES_FILE, WEIGHTS_FILE
from mercury_engines.backends.native.kv_cache import NativeKVCache, require_within
from mercury_engines.backends.native.library import Kernels
from mercury_engines.backends.native.program import LINE
from mercury_engines.files import read_json
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.model import Model


class _Program(NamedTuple):
    instructions: NDArray[np.int64]
    scratch_bytes: int
    outputs: Sequence[int]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "_Program":
        instructions = np.array(stored["instructions"], np.int64)
        return cls(instructions, stored["scratch_bytes"], stored["outputs"])


class _Layout(NamedTuple):
    described: NDArray[np.int64]
    """As `kernels.h` declares it."""
    arrays: Sequence[NDArray[Any]]
    """What it points to, which must live as long."""


class NativeBackend(Backend):
    kv_cache: NativeKVCache

    def __init__(
        self, model: Model, num_pages: int, folder: Path, threads: int, kernels: Kernels
    ) -> None:
        self._config, self._attention = model.config, model.config.attention[0]
        self.kv_cache = NativeKVCache(kernels, model.config.layer_heads, num_pages)
        self._programs = {
            name: _Program.of(stored) for name, stored in read_json(folder / PROGRAMS_FILE).items()
        }
        self._weights = _read_whole(folder / WEIGHTS_FILE)
        self._tables = np.memmap(folder / TABLES_FILE, mode="r")
        self._constants = [self._weights.ctypes.data, 0, self._tables.ctypes.data, 0]
        self._functions = kernels.functions
        self._thread_pool = kernels.functions.mercury_open(threads)
        if not self._thread_pool:
            raise MemoryError
        # At exit, the engine's thread may be in the middle of a pass.
        weakref.finalize(self, kernels.functions.mercury_close, self._thread_pool).atexit = False

    def forward(self, spans: Sequence[Span]) -> Activations:
        tokens = np.array([token for span in spans for token in span.tokens], np.int64)
        return Activations(*self._run("decoder", [tokens], self._lay_out(spans)))

    def head(self, hidden: Tensor) -> Tensor:
        return self._run("head", self._arrays([hidden]))[0]

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        raise NotImplementedError  # Only DiffusionGemma asks, and it does not run here.

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        return self._run("denoiser", self._arrays(block), self._lay_out(spans))[0]

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        logits, correction = self._run("readout", self._arrays(slot))
        return logits, correction

    def _arrays(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """A matrix of hidden states, and then vectors of ids."""
        hidden, *ids = (tensor.numpy() for tensor in tensors)
        rows = np.ascontiguousarray(hidden, np.float32).reshape(
            len(hidden), self._config.hidden_size
        )
        return [rows, *(np.asarray(each, np.int64).reshape(len(rows)) for each in ids)]

    def _run(
        self, name: str, inputs: Sequence[NDArray[Any]], layout: _Layout | None = None
    ) -> list[Tensor]:
        program, rows = self._programs[name], len(inputs[0])
        if layout and len(layout.arrays[-1]) != rows:
            raise ValueError("the spans and the block differ in length")
        scratch = _aligned(rows * program.scratch_bytes)
        outputs = [np.empty((rows, width), np.float32) for width in program.outputs]
        spaces = [scratch.ctypes.data, program.scratch_bytes, *self._constants]
        for array in (*inputs, *outputs):
            spaces += array.ctypes.data, array.strides[0]
        described = np.array(spaces, np.int64)
        if rows and not self._functions.mercury_run(
            self._thread_pool,
            program.instructions.ctypes.data,
            len(program.instructions),
            described.ctypes.data,
            rows,
            self._config.norm_eps,
            layout and layout.described.ctypes.data,
        ):
            raise MemoryError
        return [torch.from_numpy(output) for output in outputs]

    def _lay_out(self, spans: Sequence[Span]) -> _Layout:
        sizes: list[int] = []
        pages: list[int] = []
        visible_until: list[int] = []
        positions: list[int] = []
        for span in spans:
            sizes += len(positions), len(span.tokens), span.num_cached, len(pages)
            used = -(-span.num_cached // PAGE_SIZE)
            pages += span.pages[:used]
            visible_until += span.visible_until
            positions += span.positions
            # The kernels check no index.
            if not (
                0 <= used <= len(span.pages)
                and len(span.tokens) == len(span.positions) == len(span.visible_until)
            ):
                raise ValueError("a span lacks pages or positions")
        require_within(pages, self.kv_cache.num_pages)
        attention, places = self._attention, np.array(positions, np.int64)
        gain = np.full((len(places), 1), attention.scale, np.float32)
        if (growth := query_gain(places, attention.rope)) is not None:
            gain *= growth
        integers = [np.array(values, np.int64) for values in (sizes, pages, visible_until)]
        arrays: list[NDArray[Any]] = [*integers, *rotation(places, attention.rope), gain]
        counts = len(spans), attention.num_heads, len(attention.rope.frequencies)
        addresses = [self.kv_cache.address, *(array.ctypes.data for array in arrays)]
        return _Layout(np.array([*addresses, *counts], np.int64), arrays)


def _aligned(size: int) -> NDArray[np.uint8]:
    raw = np.empty(size + LINE, np.uint8)
    return raw[-raw.ctypes.data % LINE :][:size]


def _read_whole(path: Path) -> NDArray[np.uint8]:
    """Not mapped: numpy asks for huge pages, in which a pass streams the weights faster."""
    data = _aligned(path.stat().st_size)
    with path.open("rb") as file:
        file.readinto(data.data)
    return data
