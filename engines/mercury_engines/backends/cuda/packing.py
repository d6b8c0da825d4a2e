"""Turns spans into a few small arrays of bucketed shapes, from which the device derives the rest."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.models.rope import Rope
from mercury_engines.tensors import power_of_two

MAX_CAPTURED_ROWS = 2048
"""A larger forward pass gets no CUDA graph, because launches are a small share of its time."""
_MIN_SPANS = 64


class PassShape(NamedTuple):
    """The sizes of a forward pass in which each span is padded to the longest."""

    tokens: int
    spans: int
    queries: int  # The length of the longest span.
    pages: int  # The most cached pages of any span. An empty prefix counts as one masked page.

    @classmethod
    def of(cls, spans: Sequence[Span], page_size: int) -> "PassShape":
        lengths = [len(span.tokens) for span in spans]
        cached = max(span.num_cached for span in spans)
        return cls(sum(lengths), len(spans), max(lengths), max(1, -(-cached // page_size)))

    def fits(self, limits: "PassShape") -> bool:
        return all(size <= limit for size, limit in zip(self, limits, strict=True))

    def bucketed(self) -> "PassShape":
        return PassShape(*map(bucket, self))


def bucket(size: int) -> int:
    """Rounds up to a power of two or, above 32, to half way between two, so at most a third is padding."""
    power = power_of_two(size)
    return power * 3 // 4 if 32 < size <= power * 3 // 4 else power


def padded_rows(tokens: int) -> int:
    """Returns the rows of the CUDA graph that serves `tokens`. A pass too large to capture is not padded."""
    if tokens > MAX_CAPTURED_ROWS:
        return tokens
    power = power_of_two(tokens)
    step = min(power, max(16, min(64, power // 8)))
    return -(-tokens // step) * step


def pack_ragged(
    spans: Sequence[Span], rows: int, page_size: int, has_windows: bool, min_spans: int = _MIN_SPANS
) -> dict[str, NDArray[np.int64]]:
    """Packs the spans and their page tables end to end, for the Triton kernels. Padding spans are empty.

    `tokens`, `positions`, `until` and `block_start` are `[rows]`. `length` and `cached` are `[spans]`.
    """
    tokens: list[int] = []
    positions: list[int] = []
    until: list[int] = []
    pages: list[int] = []
    for span in spans:
        tokens += span.tokens
        positions += span.positions
        until += span.visible_until
        pages += span.pages[: -(-span.num_cached // page_size)]
    by_token = {"tokens": tokens, "positions": positions, "until": until}
    if has_windows:
        by_token["block_start"] = [
            s.num_cached + bisect_left(s.visible_until, end)
            for s in spans
            for end in s.visible_until
        ]
    spare_rows = [0] * (rows - len(tokens))
    spare_spans = [0] * (max(min_spans, power_of_two(len(spans))) - len(spans))
    lists = {name: values + spare_rows for name, values in by_token.items()} | {
        "length": [len(span.tokens) for span in spans] + spare_spans,
        "cached": [span.num_cached for span in spans] + spare_spans,
        "page_table": pages or [0],
    }
    return {name: np.fromiter(values, np.int64, len(values)) for name, values in lists.items()}


def pack(spans: Sequence[Span], shape: PassShape, page_size: int) -> dict[str, NDArray[np.int64]]:
    """Packs the spans for TensorRT and flash-attn, which take a padded row for each span.

    Arrays are `[tokens]`, except `cached`, `[spans]`; `page_table`, `[spans, pages]`; and `pad`,
    `[spans, queries]`. Padding is zero: padding spans are empty and read row 0, and no real row reads a padding
    row.
    """
    names = ("tokens", "positions", "until", "span", "unpad")
    by_token = {name: np.zeros(shape.tokens, np.int64) for name in names}
    first, length, cached = np.zeros((3, shape.spans), np.int64)
    page_table = np.zeros((shape.spans, shape.pages), np.int64)
    start = 0
    for index, span in enumerate(spans):
        size, used = len(span.tokens), -(-span.num_cached // page_size)
        rows = slice(start, start + size)
        by_token["tokens"][rows] = span.tokens
        by_token["positions"][rows] = span.positions
        by_token["until"][rows] = span.visible_until
        by_token["span"][rows] = index
        by_token["unpad"][rows] = index * shape.queries + np.arange(size)
        first[index], length[index], cached[index] = start, size, span.num_cached
        page_table[index, :used] = span.pages[:used]
        start += size
    pad = first[:, None] + np.minimum(np.arange(shape.queries), np.maximum(length - 1, 0)[:, None])
    return by_token | {"cached": cached, "page_table": page_table, "pad": pad}


class Rotation(NamedTuple):
    """The rotary embedding of a forward pass, computed on the device in fp32."""

    cos: Tensor  # `[tokens, rotary_pairs]`, as is `sin`.
    sin: Tensor
    query_gain: Tensor | None  # `[tokens, 1]`

    @classmethod
    def at(cls, positions: Tensor, rope: Rope) -> "Rotation":
        angles = positions[:, None] * _frequencies(rope, positions.device)
        gain = None
        if rope.query_growth:
            beta, length = rope.query_growth
            gain = 1 + beta * (positions[:, None] // length).log1p()
        return cls(angles.cos() * rope.gain, angles.sin() * rope.gain, gain)


@cache
def _frequencies(rope: Rope, device: torch.device) -> Tensor:
    return torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
