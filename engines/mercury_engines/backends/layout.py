"""Turns spans into the arrays that a pass reads.

Linear layers see all tokens packed together. Attention sees one padded row per span.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.models.rope import Rope

# Padding that costs about as much as reading the weights again for a pass of its own.
_SPARE_SCORES = 16384
_KEY_COST = 5  # Fetching a key costs about as much as scoring it against this many queries.
_MOST_KEYS = 65536  # Bounds the gathered copy of the cache in one pass.


class Layout(NamedTuple):
    cos: NDArray[np.float32]
    """`[tokens, head_size / 2]`"""
    sin: NDArray[np.float32]
    pad: NDArray[np.int64]
    """`[spans, queries]`: the packed row of each query. Padding repeats a span's last row."""
    unpad: NDArray[np.int64]
    """`[tokens]`: where each packed row lies in the flattened padded rows."""
    page_table: NDArray[np.int64]
    """`[spans, pages]`"""
    mask: NDArray[np.bool_]
    """`[spans, 1, queries, pages * page_size + queries]`: true where a key is seen."""


def lay_out(spans: Sequence[Span], page_size: int, rope: Rope) -> Layout:
    lengths = np.array([len(span.tokens) for span in spans])
    cached = np.array([span.num_cached for span in spans])
    queries = np.arange(lengths.max())
    pad = (lengths.cumsum() - lengths)[:, None] + np.minimum(queries, lengths[:, None] - 1)

    used = -(-cached // page_size)
    page_table = np.zeros((len(spans), max(1, used.max())), np.int64)
    for row, span, count in zip(page_table, spans, used, strict=True):
        row[:count] = span.pages[:count]

    until = np.concatenate([span.visible_until for span in spans])[pad][:, None, :, None]
    boundary = cached[:, None, None, None]
    sees_cached = np.arange(page_table.shape[1] * page_size) < np.minimum(until, boundary)
    mask = np.concatenate([sees_cached, queries < until - boundary], axis=-1)

    cos, sin = rotation(np.concatenate([span.positions for span in spans]), rope)
    return Layout(cos, sin, pad, np.flatnonzero(queries < lengths[:, None]), page_table, mask)


def rotation(
    positions: NDArray[np.int64], rope: Rope
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    # In fp32, rounding included, because that is how the checkpoints were trained.
    angles = positions[..., None].astype(np.float32) * np.array(rope.frequencies, np.float32)
    return np.cos(angles) * np.float32(rope.gain), np.sin(angles) * np.float32(rope.gain)


def group_spans(spans: Sequence[Span]) -> list[list[int]]:
    """Indices of spans to run together: a long prompt must not pad every short block beside it."""
    sizes = [(len(span.tokens), span.num_cached + len(span.tokens)) for span in spans]
    groups: list[list[int]] = []
    for index in sorted(range(len(spans)), key=lambda i: (sizes[i][0] // _KEY_COST, sizes[i][1])):
        if groups and _share_a_pass([sizes[i] for i in (*groups[-1], index)]):
            groups[-1].append(index)
        else:
            groups.append([index])
    return [sorted(group) for group in groups]


def _share_a_pass(sizes: list[tuple[int, int]]) -> bool:
    queries, keys = max(q for q, _ in sizes), max(k for _, k in sizes)
    useful = sum((q + _KEY_COST) * k for q, k in sizes)
    padding = len(sizes) * (queries + _KEY_COST) * keys - useful
    return padding <= _SPARE_SCORES and len(sizes) * keys <= _MOST_KEYS


def run_grouped(
    spans: Sequence[Span], run: Callable[[Sequence[Span]], Sequence[Tensor]]
) -> Sequence[Tensor]:
    """Call `run` on each group of spans, and put its packed results back in the spans' order."""
    groups = group_spans(spans)
    if len(groups) == 1:
        return run(spans)
    pieces: dict[int, tuple[Tensor, ...]] = {}
    for group in groups:
        lengths = [len(spans[index].tokens) for index in group]
        results = [result.split(lengths) for result in run([spans[index] for index in group])]
        pieces.update(zip(group, zip(*results, strict=True), strict=True))
    return [torch.cat(parts) for parts in zip(*(pieces[i] for i in range(len(spans))), strict=True)]
