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

MOST_CAPTURED_ROWS = 2048
"""Beyond this, launching is a small share of a pass."""
_FEWEST_SPANS = 64


class PassShape(NamedTuple):
    tokens: int
    spans: int
    queries: int
    """In the longest span."""
    pages: int
    """Cached pages of the span that has most. An empty prefix is one masked page."""

    @classmethod
    def of(cls, spans: Sequence[Span], page_size: int) -> "PassShape":
        lengths = [len(span.tokens) for span in spans]
        cached = max(span.num_cached for span in spans)
        return cls(sum(lengths), len(spans), max(lengths), max(1, -(-cached // page_size)))

    def fits(self, most: "PassShape") -> bool:
        return all(size <= limit for size, limit in zip(self, most, strict=True))

    def bucketed(self) -> "PassShape":
        return PassShape(*map(bucket, self))


def bucket(size: int) -> int:
    """The next power of two, or from 32 up also half way to it: at most a third is then padding."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if 32 < size <= power * 3 // 4 else power


def padded_rows(tokens: int) -> int:
    """The rows of the CUDA graph that serves so many tokens. A pass that is not captured needs none."""
    if tokens > MOST_CAPTURED_ROWS:
        return tokens
    power = 1 << (tokens - 1).bit_length()
    step = min(power, max(16, min(64, power // 8)))
    return -(-tokens // step) * step


def pack_ragged(
    spans: Sequence[Span], rows: int, page_size: int, has_windows: bool
) -> dict[str, NDArray[np.int64]]:
    """For the Triton kernels: the spans end to end, their pages too. Spare spans are empty."""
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
    spare_spans = [0] * (max(_FEWEST_SPANS, 1 << (len(spans) - 1).bit_length()) - len(spans))
    lists = {name: values + spare_rows for name, values in by_token.items()} | {
        "length": [len(span.tokens) for span in spans] + spare_spans,
        "cached": [span.num_cached for span in spans] + spare_spans,
        "page_table": pages or [0],
    }
    return {name: np.fromiter(values, np.int64, len(values)) for name, values in lists.items()}


def pack(spans: Sequence[Span], shape: PassShape, page_size: int) -> dict[str, NDArray[np.int64]]:
    """For TensorRT and flash-attn, which take a padded row for each span.

    Padding is zero: spare spans are empty and read row 0, and no real row reads a spare one.
    """
    by_token = {
        name: np.zeros(shape.tokens, np.int64)
        for name in ("tokens", "positions", "until", "span", "unpad")
    }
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
    by_span = {"cached": cached, "page_table": page_table}
    return by_token | by_span | {"pad": pad}


class Rotation(NamedTuple):
    """As in `layout.View`, in fp32 on the device."""

    cos: Tensor
    sin: Tensor
    query_gain: Tensor | None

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
