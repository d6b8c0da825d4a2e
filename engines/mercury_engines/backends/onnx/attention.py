"""Records attention over a read-only paged KV cache as ONNX nodes. The graph inputs are those of `Layout`.

Every tensor is treated as a list of head-sized rows, so that one Gather both pads it and moves its heads to
the front. The index arithmetic is the same in each layer, so it is recorded only once.
"""

from dataclasses import dataclass

import torch

from mercury_engines.backends.onnx.writer import GraphWriter
from mercury_engines.models.config import AttentionConfig


@dataclass
class PagedAttention:
    """Concatenates the cached and the new keys, and calls the standard Attention operator."""

    graph: GraphWriter
    config: AttentionConfig
    kind: int
    """The index of `config` in `DecoderConfig.attention_kinds`."""
    dtype: torch.dtype
    int8_cache: bool

    def rotate(self, x: str, heads: int) -> str:
        """Applies RoPE to `[tokens, heads * head_size]`."""
        graph, size, pairs = self.graph, self.config.head_size, len(self.config.rope.frequencies)
        names = f"cos.{self.kind}", f"sin.{self.kind}"
        tables = (graph.input(name, self.dtype, ("tokens", pairs)) for name in names)
        cos, sin = (graph.reshape(table, 1, -1, pairs) for table in tables)
        batch = graph.reshape(x, 1, -1, heads * size)
        rotated = graph.node(
            "RotaryEmbedding", batch, cos, sin, num_heads=heads, rotary_embedding_dim=2 * pairs
        )
        return graph.reshape(rotated, -1, heads * size)

    def attend(self, cache_layer: int, q: str, k: str, v: str) -> str:
        """Takes and returns the shapes of `Ops.attend`, but `q` and `k` must already be rotated."""
        graph, config = self.graph, self.config
        pad = graph.input("pad", torch.int64, ("spans", "queries"))
        pages = graph.input("page_table", torch.int64, ("spans", "pages"))
        mask = graph.input(f"mask.{self.kind}", torch.bool, ("spans", 1, "queries", "keys"))
        if config.rope.query_growth:
            gain = graph.input(f"query_gain.{self.kind}", self.dtype, ("tokens", 1))
            q = graph.node("Mul", q, gain)

        def gathered(name: str, dtype: torch.dtype, size: int) -> str:
            shape = (f"pool_rows.{self.kind}", "page_size", size)
            kv_cache = graph.input(f"{name}.{cache_layer}", dtype, shape)
            paged = graph.node("Gather", kv_cache, self._per_head(pages, config.num_kv_heads))
            rows = graph.reshape(paged, 0, 0, -1, size)
            return rows if dtype == self.dtype else graph.cast(rows, self.dtype)

        def cached(name: str) -> str:  # [spans, kv_heads, pages * page_size, head_size]
            if not self.int8_cache:
                return gathered(name, self.dtype, config.head_size)
            scales = gathered(f"{name}_scale", torch.float16, 1)
            return graph.node("Mul", gathered(name, torch.int8, config.head_size), scales)

        def new(x: str) -> str:  # [spans, kv_heads, queries, head_size]
            return self._take(x, self._per_head(pad, config.num_kv_heads))

        query_rows = self._per_head(pad, config.num_heads)
        keys, values = (cached("keys"), new(k)), (cached("values"), new(v))
        attended = self._attend_padded(q, query_rows, keys, values, mask)
        return graph.reshape(self._take(attended, self._packed_rows(pad)), -1, config.query_width)

    def _attend_padded(
        self, q: str, query_rows: str, keys: tuple[str, str], values: tuple[str, str], mask: str
    ) -> str:
        """Takes pairs of cached and new keys and values. Returns `[spans, heads, queries, head_size]`."""
        k, v = (self.graph.node("Concat", *parts, axis=2) for parts in (keys, values))
        q = self._take(q, query_rows)
        return self.graph.node("Attention", q, k, v, mask, scale=self.config.scale)

    def _take(self, x: str, rows: str) -> str:
        return self.graph.node("Gather", self.graph.reshape(x, -1, self.config.head_size), rows)

    def _per_head(self, index: str, heads: int) -> str:
        """Expands indices `[spans, n]` to `[spans, heads, n]`, for rows stored with their heads innermost."""
        graph = self.graph
        first = graph.node("Mul", graph.reshape(index, 0, 1, -1), graph.integers(heads))
        return graph.node("Add", first, graph.reshape(graph.integers(*range(heads)), -1, 1))

    def _packed_rows(self, pad: str) -> str:
        """Returns `[tokens, heads]`: the row of each token's heads in the result of `_attend_padded`."""
        graph, heads = self.graph, self.config.num_heads
        queries = graph.node("Shape", pad, start=1)
        unpad = graph.reshape(graph.input("unpad", torch.int64, ("tokens",)), -1, 1)
        # (span * heads + head) * queries + query, given that unpad is span * queries + query.
        offset = graph.node("Mul", graph.node("Div", unpad, queries), graph.integers(heads - 1))
        offset = graph.node("Add", offset, graph.integers(*range(heads)))
        return graph.node("Add", unpad, graph.node("Mul", offset, queries))


class SplitAttention(PagedAttention):
    """Scores the cached and the new keys separately, which saves a CPU a second copy of the KV cache."""

    def _attend_padded(
        self, q: str, query_rows: str, keys: tuple[str, str], values: tuple[str, str], mask: str
    ) -> str:
        graph, config = self.graph, self.config

        def transposed(x: str) -> str:
            return graph.node("Transpose", x, perm=[0, 1, 3, 2])

        # Query heads that share a key head become more queries, so each key is read once.
        group = config.num_heads // config.num_kv_heads
        q = self._take(q, graph.reshape(query_rows, 0, config.num_kv_heads, -1))
        q = graph.node("Mul", q, graph.scalar(config.scale, self.dtype))
        bias = graph.node("Where", mask, *(graph.scalar(v, self.dtype) for v in (0.0, -torch.inf)))
        bias = graph.node("Tile", bias, graph.integers(1, 1, group, 1))

        # The kernel repacks its right operand, so the long cached keys go on the left.
        on_cached = transposed(graph.node("MatMul", keys[0], transposed(q)))
        on_new = graph.node("MatMul", q, transposed(keys[1]))
        scores = graph.node("Concat", on_cached, on_new, axis=3)
        weights = graph.node("Softmax", graph.node("Add", scores, bias), axis=3)

        queries = graph.node("Shape", mask, start=2, end=3)
        num_cached = graph.node("Sub", graph.node("Shape", mask, start=3), queries)
        sizes = graph.node("Concat", num_cached, queries, axis=0)
        parts = zip(graph.nodes("Split", [weights, sizes], 2, axis=3), values, strict=True)
        return graph.node("Add", *(graph.node("MatMul", w, v) for w, v in parts))
