"""Runs a model's exported programs on the native kernels."""

import mmap
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.layout import query_gain, rotation
from mercury_engines.backends.mapped_files import MappedFiles
from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.backends.native.export import PROGRAMS_FILE, TABLES_FILE, WEIGHTS_FILE
from mercury_engines.backends.native.kv_cache import NativeKVCache, require_within
from mercury_engines.backends.native.library import Kernels
from mercury_engines.backends.native.lora import LoraTables
from mercury_engines.backends.native.program import CACHE_LINE
from mercury_engines.files import read_json
from mercury_engines.models.config import AttentionConfig
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.dflash import sequential_outputs
from mercury_engines.models.model import Model
from mercury_engines.options import Variant


class _Program(NamedTuple):
    instructions: NDArray[np.int64]
    scratch_bytes: int
    output_widths: Sequence[int]


class _PassLayout(NamedTuple):
    struct: NDArray[np.int64]
    """The fields of the C struct `Layout` in `kernels.h`."""
    arrays: Sequence[NDArray[Any]]
    """The arrays that the struct points to, held here to keep them alive."""


class NativeBackend(Backend):
    """The native `Backend`. Each of its methods makes one call into the kernels, which releases the GIL."""

    kv_cache: NativeKVCache

    def __init__(
        self,
        model: Model,
        num_pages: int,
        folder: Path,
        threads: int,
        kernels: Kernels,
        variant: Variant,
    ) -> None:
        self._config, self._attention = model.config, model.config.attention[0]
        self.kv_cache = NativeKVCache(
            kernels, model.config.layer_heads, num_pages, variant.int8_cache
        )
        limits = [(layer.window or 0, layer.is_causal) for layer in model.config.cache_layers]
        self._limits = np.array(limits, np.int64)
        self._lora = LoraTables(model.config) if variant.adapters else None
        self._programs = {
            name: _Program(np.array(p["instructions"], np.int64), p["scratch_bytes"], p["outputs"])
            for name, p in read_json(folder / PROGRAMS_FILE).items()
        }
        self._files = MappedFiles([folder / WEIGHTS_FILE, folder / TABLES_FILE])
        self._weights = _mapped(folder / WEIGHTS_FILE)
        self._tables = np.memmap(folder / TABLES_FILE, mode="r")
        self._weight_spaces = [self._weights.ctypes.data, 0, self._tables.ctypes.data, 0]
        self._functions = kernels.functions
        self._thread_pool = kernels.functions.mercury_open(threads)
        if not self._thread_pool:
            raise MemoryError
        # The pool is not closed at exit, when the engine thread may be in the middle of a forward pass.
        weakref.finalize(self, kernels.functions.mercury_close, self._thread_pool).atexit = False

    @property
    def is_alive(self) -> bool:
        return self._files.seem_intact

    def require_intact(self) -> None:
        self._files.require_intact()

    def forward(self, spans: Sequence[Span]) -> Activations:
        tokens = np.array([token for span in spans for token in span.tokens], np.int64)
        inputs = [tokens, self._lora.for_rows(spans)] if self._lora else [tokens]
        if self._config.dflash:
            positions = np.concatenate([span.positions for span in spans])
            inputs.append(np.hstack(rotation(positions, self._config.cache_layers[-1].rope)))
        return Activations(*self._run("decoder", inputs, self._lay_out(spans)))

    def head(self, hidden: Tensor) -> Tensor:
        return self._run("head", self._arrays([hidden]))[0]

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        return self._run("denoiser", self._arrays(block), self._lay_out(spans))[0]

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        logits, correction = self._run("readout", self._arrays(slot))
        return logits, correction

    def denoise_block(self, spans: Sequence[Span]) -> Tensor:
        assert self._config.dflash is not None
        layers = self._config.dflash.layers
        tokens = np.array([token for span in spans for token in span.tokens], np.int64)
        layout = self._lay_out(spans, layers.attention[0])
        return self._run("drafter", [tokens], layout, layers.norm_eps)[0]

    def draft_head(self, states: Tensor) -> Tensor:
        return self._run("draft_head", self._arrays([states]))[0]

    def sequential_heads(self, states: Tensor, previous: Tensor) -> Mapping[str, Tensor]:
        assert self._config.dflash is not None
        outputs = self._run("sequential_heads", self._arrays([states, previous]))
        return dict(zip(sequential_outputs(self._config.dflash), outputs, strict=True))

    def _arrays(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Converts hidden states `[rows, hidden]`, followed by id vectors `[rows]`, for the kernels."""
        hidden, *ids = (tensor.numpy() for tensor in tensors)
        shape = len(hidden), self._config.hidden_size
        rows = np.ascontiguousarray(hidden, np.float32).reshape(shape)
        return [rows, *(np.asarray(each, np.int64).reshape(len(rows)) for each in ids)]

    def _run(
        self,
        name: str,
        inputs: Sequence[NDArray[Any]],
        layout: _PassLayout | None = None,
        norm_eps: float = 0.0,
    ) -> list[Tensor]:
        program, rows = self._programs[name], len(inputs[0])
        if layout and len(layout.arrays[-1]) != rows:
            raise ValueError("the spans and the block differ in length")
        scratch = _aligned_bytes(rows * program.scratch_bytes)
        outputs = [np.empty((rows, width), np.float32) for width in program.output_widths]
        spaces = [scratch.ctypes.data, program.scratch_bytes, *self._weight_spaces]
        for array in (*inputs, *outputs):
            spaces += array.ctypes.data, array.strides[0]
        space_structs = np.array(spaces, np.int64)
        if rows and not self._functions.mercury_run(
            self._thread_pool,
            program.instructions.ctypes.data,
            len(program.instructions),
            space_structs.ctypes.data,
            rows,
            norm_eps or self._config.norm_eps,
            layout and layout.struct.ctypes.data,
        ):
            raise MemoryError
        return [torch.from_numpy(output) for output in outputs]

    def _lay_out(
        self, spans: Sequence[Span], attention: AttentionConfig | None = None
    ) -> _PassLayout:
        span_structs: list[int] = []
        pages: list[int] = []
        visible_until: list[int] = []
        positions: list[int] = []
        for span in spans:
            span_structs += len(positions), len(span.tokens), span.num_cached, len(pages)
            used = -(-span.num_cached // PAGE_SIZE)
            pages += span.pages[:used]
            visible_until += span.visible_until
            positions += span.positions
            # The kernels do no bounds checks of their own.
            if not (
                0 <= used <= len(span.pages)
                and len(span.tokens) == len(span.positions) == len(span.visible_until)
            ):
                raise ValueError("a span lacks pages or positions")
        require_within(pages, self.kv_cache.num_pages)
        attention, position_ids = attention or self._attention, np.array(positions, np.int64)
        gain = np.full((len(position_ids), 1), attention.scale, np.float32)
        if (growth := query_gain(position_ids, attention.rope)) is not None:
            gain *= growth
        integers = [np.array(values, np.int64) for values in (span_structs, pages, visible_until)]
        arrays: list[NDArray[Any]] = [*integers, *rotation(position_ids, attention.rope), gain]
        counts = len(spans), attention.num_heads, len(attention.rope.frequencies)
        addresses = [self.kv_cache.address, *(array.ctypes.data for array in arrays)]
        struct = np.array([*addresses, *counts, self._limits.ctypes.data], np.int64)
        return _PassLayout(struct, arrays)


def _aligned_bytes(size: int) -> NDArray[np.uint8]:
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size]


def _mapped(path: Path) -> NDArray[np.uint8]:
    """Maps a file, so that the replicas on a machine share it, and reads it into memory."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with suppress(OSError):  # Weights stream faster from huge pages, but not every kernel has them.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)
    data[:: mmap.PAGESIZE].max()  # The first request should not wait for the disk.
    return data
