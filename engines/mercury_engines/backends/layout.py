"""Turns spans into the index arrays, masks and rotary embeddings that a forward pass reads.

Linear layers see all tokens packed together. Attention sees one padded row per span.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.models.config import AttentionConfig
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.rope import Rope
from mercury_engines.tensors import to_device_of

# This many padded attention scores cost about as much as reading the weights again in another forward pass.
_MAX_PADDED_SCORES = 16384
_KEY_COST = 5  # Fetching a key costs about as much as scoring it against this many queries.
_MAX_KEYS = 65536  # Bounds the copy of the KV cache that one forward pass gathers.
_MAX_SCORES = 2**21  # Bounds each head's attention scores in one forward pass.
_NEVER = np.iinfo(np.int64).max


class View(NamedTuple):
    """The inputs that differ between kinds of attention layer, such as sliding-window and full."""

    cos: NDArray[np.float32]  # `[tokens, rotary_pairs]`, as is `sin`.
    sin: NDArray[np.float32]
    mask: NDArray[np.bool_]
    """`[spans, 1, queries, pages * page_size + queries]`: true where a query attends to a key."""
    query_gain: NDArray[np.float32] | None  # `[tokens, 1]`


class Layout(NamedTuple):
    """The attention metadata of one forward pass."""

    pad: NDArray[np.int64]
    """`[spans, queries]`: the packed row of each query. Padding repeats a span's last row."""
    unpad: NDArray[np.int64]
    """`[tokens]`: where each packed row lies in the flattened padded rows."""
    page_table: NDArray[np.int64]  # `[spans, pages]`
    views: list[View]  # One for each of `DecoderConfig.attention_kinds`.


def lay_out(spans: Sequence[Span], page_size: int, kinds: Sequence[AttentionConfig]) -> Layout:
    lengths = np.array([len(span.tokens) for span in spans])
    cached = np.array([span.num_cached for span in spans])
    queries = np.arange(lengths.max())
    pad = (lengths.cumsum() - lengths)[:, None] + np.minimum(queries, lengths[:, None] - 1)

    used = -(-cached // page_size)
    page_table = np.zeros((len(spans), max(1, used.max())), np.int64)
    for row, span, count in zip(page_table, spans, used, strict=True):
        row[:count] = span.pages[:count]

    def by_query(values: Iterable[ArrayLike]) -> NDArray[np.int64]:
        padded: NDArray[np.int64] = np.concatenate(list(values))[pad][:, None, :, None]
        return padded

    # These are each mask column's index among its span's keys. Slots past the cached tokens are never visible.
    slots = np.arange(page_table.shape[1] * page_size)
    cached_keys = np.where(slots < cached[:, None], slots, _NEVER)
    keys = np.hstack([cached_keys, cached[:, None] + queries])[:, None, None]
    seen = keys < by_query(span.visible_until for span in spans)
    positions = np.concatenate([span.positions for span in spans])

    own_key = (cached[:, None] + pad - pad[:, :1])[:, None, :, None]
    views = []
    for kind in kinds:
        mask = seen & (keys <= own_key) if kind.is_causal else seen
        if kind.window and kind.window_from_query:
            mask = mask & (keys > own_key - kind.window)
        elif kind.window:  # A query's block is the queries with the same `visible_until`.
            starts = (
                s.num_cached + np.searchsorted(s.visible_until, s.visible_until) for s in spans
            )
            mask = mask & (keys > by_query(starts) - kind.window)
        views.append(View(*rotation(positions, kind.rope), mask, query_gain(positions, kind.rope)))
    return Layout(pad, np.flatnonzero(queries < lengths[:, None]), page_table, views)


def conditioning_of(spans: Sequence[Span], hidden_size: int) -> Conditioning[Tensor]:
    """Packs the spans' self-conditioning, `[tokens, hidden]`, on a GPU if any span has it there."""
    canvases = [torch.zeros(0, hidden_size) if span.added is None else span.added for span in spans]
    like = next((canvas for canvas in canvases if not canvas.is_cpu), canvases[0])
    added, on_canvas = [], []
    for span, canvas in zip(spans, canvases, strict=True):
        num_text = len(span.tokens) - len(canvas)
        added += [like.new_zeros(num_text, hidden_size), to_device_of(like, canvas, like.dtype)]
        on_canvas += [0] * num_text + [1] * len(canvas)
    return Conditioning(torch.cat(added), torch.tensor(on_canvas))


def query_gain(positions: NDArray[np.int64], rope: Rope) -> NDArray[np.float32] | None:
    """Returns the factor by which some models scale queries at far positions: `[tokens]` to `[tokens, 1]`."""
    if rope.query_growth is None:
        return None
    beta, length = rope.query_growth
    return np.asarray(1 + beta * np.log1p(positions[:, None] // length), np.float32)


def rotation(
    positions: NDArray[np.int64], rope: Rope
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns the cosines and sines of the rotary embedding, each `[*positions.shape, rotary_pairs]`."""
    # The angles are rounded to fp32, because that is how the checkpoints were trained.
    angles = positions[..., None].astype(np.float32) * np.array(rope.frequencies, np.float32)
    return np.cos(angles) * np.float32(rope.gain), np.sin(angles) * np.float32(rope.gain)


def group_spans(spans: Sequence[Span]) -> list[list[int]]:
    """Groups the spans' indices into forward passes, so that short blocks are not padded to a long prefill."""
    sizes = [(len(span.tokens), span.num_cached + len(span.tokens)) for span in spans]
    groups: list[list[int]] = []
    for index in sorted(range(len(spans)), key=lambda i: (sizes[i][0] // _KEY_COST, sizes[i][1])):
        if groups and _fit_one_pass([sizes[i] for i in (*groups[-1], index)]):
            groups[-1].append(index)
        else:
            groups.append([index])
    return [sorted(group) for group in groups]


def _fit_one_pass(sizes: list[tuple[int, int]]) -> bool:
    queries, keys = max(q for q, _ in sizes), max(k for _, k in sizes)
    useful = sum((q + _KEY_COST) * k for q, k in sizes)
    padding = len(sizes) * (queries + _KEY_COST) * keys - useful
    max_keys = min(_MAX_KEYS, _MAX_SCORES // queries)
    return padding <= _MAX_PADDED_SCORES and len(sizes) * keys <= max_keys


def run_grouped(
    spans: Sequence[Span], run: Callable[[Sequence[Span]], Sequence[Tensor]]
) -> Sequence[Tensor]:
    """Calls `run` on each group of spans, and puts its results, each `[tokens, ...]`, back in span order."""
    groups = group_spans(spans)
    if len(groups) == 1:
        return run(spans)
    pieces: dict[int, tuple[Tensor, ...]] = {}
    for group in groups:
        lengths = [len(spans[index].tokens) for index in group]
        results = [result.split(lengths) for result in run([spans[index] for index in group])]
        pieces.update(zip(group, zip(*results, strict=True), strict=True))
    return [torch.cat(parts) for parts in zip(*(pieces[i] for i in range(len(spans))), strict=True)]
