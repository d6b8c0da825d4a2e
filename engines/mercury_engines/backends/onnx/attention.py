"""Attention over a read-only page pool, as ONNX nodes. The inputs are those of `Layout`.

Every tensor is treated as a list of head-sized rows, so that one Gather both pads it and moves its
heads to the front. The index arithmetic is the same in each layer, and is recorded only once.
"""

import torch

from mercury_engines.backends.onnx.writer import ELEMENT_TYPES, GraphWriter
from mercury_engines.models.config import AttentionConfig


class PagedAttention:
    """Joins cached and new keys, and calls the standard Attention operator."""

    def __init__(
        self,
        graph: GraphWriter,
        config: AttentionConfig,
        kind: int,
        dtype: torch.dtype,
        int8_cache: bool,
    ) -> None:
        self._int8_cache = int8_cache
        self._kind = kind
        self._graph = graph
        self._config = config
        self._dtype = dtype

    def rotate(self, x: str, heads: int) -> str:
        graph, size, pairs = self._graph, self._config.head_size, len(self._config.rope.frequencies)
        cos, sin = (
            graph.reshape(
                graph.input(f"{name}.{self._kind}", self._dtype, ("tokens", pairs)), 1, -1, pairs
            )
            for name in ("cos", "sin")
        )
        batch = graph.reshape(x, 1, -1, heads * size)
        rotated = graph.node(
            "RotaryEmbedding", batch, cos, sin, num_heads=heads, rotary_embedding_dim=2 * pairs
        )
        return graph.reshape(rotated, -1, heads * size)

    def attend(self, cache_layer: int, q: str, k: str, v: str) -> str:
        graph, config = self._graph, self._config
        pad = graph.input("pad", torch.int64, ("spans", "queries"))
        pages = graph.input("page_table", torch.int64, ("spans", "pages"))
        mask = graph.input(f"mask.{self._kind}", torch.bool, ("spans", 1, "queries", "keys"))
        if config.rope.query_growth:
            q = graph.node(
                "Mul", q, graph.input(f"query_gain.{self._kind}", self._dtype, ("tokens", 1))
            )

        def gathered(name: str, dtype: torch.dtype, size: int) -> str:
            shape = (f"pool_rows.{self._kind}", "page_size", size)
            kv_cache = graph.input(f"{name}.{cache_layer}", dtype, shape)
            held = graph.node("Gather", kv_cache, self._per_head(pages, config.num_kv_heads))
            rows = graph.reshape(held, 0, 0, -1, size)
            return (
                rows
                if dtype == self._dtype
                else graph.node("Cast", rows, to=ELEMENT_TYPES[self._dtype])
            )

        def cached(name: str) -> str:  # [spans, kv_heads, pages * page_size, head_size]
            if not self._int8_cache:
                return gathered(name, self._dtype, config.head_size)
            scales = gathered(f"{name}_scale", torch.float16, 1)
            return graph.node("Mul", gathered(name, torch.int8, config.head_size), scales)

        def new(x: str) -> str:  # [spans, kv_heads, queries, head_size]
            return self._take(x, self._per_head(pad, config.num_kv_heads))

        query_rows = self._per_head(pad, config.num_heads)
        mixed = self._mix(q, query_rows, (cached("keys"), new(k)), (cached("values"), new(v)), mask)
        return graph.reshape(self._take(mixed, self._packed_rows(pad)), -1, config.query_width)

    def _mix(
        self, q: str, query_rows: str, keys: tuple[str, str], values: tuple[str, str], mask: str
    ) -> str:
        """Head-sized rows in the order `[spans, heads, queries]`."""
        k, v = (self._graph.node("Concat", *parts, axis=2) for parts in (keys, values))
        return self._graph.node(
            "Attention", self._take(q, query_rows), k, v, mask, scale=self._config.scale
        )

    def _take(self, x: str, rows: str) -> str:
        return self._graph.node("Gather", self._graph.reshape(x, -1, self._config.head_size), rows)

    def _per_head(self, index: str, heads: int) -> str:
        """`[spans, n]` to `[spans, heads, n]`, for rows stored with their heads innermost."""
        graph = self._graph
        first = graph.node("Mul", graph.reshape(index, 0, 1, -1), graph.integers(heads))
        return graph.node("Add", first, graph.reshape(graph.integers(*range(heads)), -1, 1))

    def _packed_rows(self, pad: str) -> str:
        """`[tokens, heads]`: where each token's heads lie in the result of `_mix`."""
        graph, heads = self._graph, self._config.num_heads
        queries = graph.node("Shape", pad, start=1)
        unpad = graph.reshape(graph.input("unpad", torch.int64, ("tokens",)), -1, 1)
        # (span * heads + head) * queries + query, given that unpad is span * queries + query.
        ahead = graph.node("Mul", graph.node("Div", unpad, queries), graph.integers(heads - 1))
        ahead = graph.node("Add", ahead, graph.integers(*range(heads)))
        return graph.node("Add", unpad, graph.node("Mul", ahead, queries))


class SplitAttention(PagedAttention):
    """Scores cached and new keys apart, which spares a CPU a second copy of the cache."""

    def _mix(
        self, q: str, query_rows: str, keys: tuple[str, str], values: tuple[str, str], mask: str
    ) -> str:
        graph, config = self._graph, self._config

        def swapped(x: str) -> str:
            return graph.node("Transpose", x, perm=[0, 1, 3, 2])

        # Query heads that share a key head become more queries, so each key is read once.
        group = config.num_heads // config.num_kv_heads
        q = self._take(q, graph.reshape(query_rows, 0, config.num_kv_heads, -1))
        q = graph.node("Mul", q, graph.scalar(config.scale, self._dtype))
        bias = graph.node("Where", mask, *(graph.scalar(v, self._dtype) for v in (0.0, -torch.inf)))
        bias = graph.node("Tile", bias, graph.integers(1, 1, group, 1))

        # The kernel repacks its right operand, so the long cached keys go on the left.
        on_cached = swapped(graph.node("MatMul", keys[0], swapped(q)))
        scores = graph.node("Concat", on_cached, graph.node("MatMul", q, swapped(keys[1])), axis=3)
        weights = graph.node("Softmax", graph.node("Add", scores, bias), axis=3)

        queries = graph.node("Shape", mask, start=2, end=3)
        num_cached = graph.node("Sub", graph.node("Shape", mask, start=3), queries)
        parts = graph.nodes(
            "Split", [weights, graph.node("Concat", num_cached, queries, axis=0)], 2, axis=3
        )
        return graph.node(
            "Add", *(graph.node("MatMul", w, v) for w, v in zip(parts, values, strict=True))
        )
