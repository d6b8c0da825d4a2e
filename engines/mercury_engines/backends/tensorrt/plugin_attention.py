"""Records attention as one node, which `plugin.py` implements. Its inputs are from `pack_ragged`."""

from dataclasses import dataclass

import torch

from mercury_engines.backends.onnx.attention import PagedAttention
from mercury_engines.backends.tensorrt.plugin import (
    MAX_SPANS,
    NAMESPACE,
    OPERATOR,
    programs_for,
    workspace,
)


@dataclass
class PluginAttention(PagedAttention):
    """Pads nothing, and copies no key."""

    capability: int = 0

    def attend(self, cache_layer: int, q: str, k: str, v: str) -> str:
        graph, config = self.graph, self.config
        if config.rope.query_growth:
            q = graph.node(
                "Mul", q, graph.input(f"query_gain.{self.kind}", self.dtype, ("tokens", 1))
            )
        pool = (f"pool_rows.{self.kind}", "page_size", config.head_size)
        indices: dict[str, int | str] = {
            "length": MAX_SPANS,
            "cached": MAX_SPANS,
            "page_table": "listed",
            "until": "tokens",
        }
        return graph.node(
            OPERATOR, q, k, v,
            *(graph.input(f"{name}.{cache_layer}", self.dtype, pool) for name in ("keys", "values")),
            *(graph.input(name, *kind) for name, kind in workspace(config).items()),
            *(graph.input(name, torch.int64, (size,)) for name, size in indices.items()),
            plugin_namespace=NAMESPACE,
            aot=1,
            scale=config.scale,
            kv_heads=config.num_kv_heads,
            group=config.num_heads // config.num_kv_heads,
            head_size=config.head_size,
            programs=programs_for(config),
            capability=self.capability,
        )  # fmt: skip
