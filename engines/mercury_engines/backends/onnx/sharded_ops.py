"""Records one tensor-parallel rank's graphs, with TensorRT's collective operator for the all-reduces."""

import torch

from mercury_engines.backends.onnx.ops import OnnxOps
from mercury_engines.backends.parallel.shard import ROW_PARALLEL, VOCAB_PARALLEL, Shard


class ShardedOps(OnnxOps):
    """Does for a graph what `torch.rank` does around eager operations."""

    _model: Shard

    def embed(self, module: str, ids: str) -> str:
        if module not in VOCAB_PARALLEL:
            return super().embed(module, ids)
        graph, vocabulary = self._graph, self._model.vocabulary
        ids = graph.node("Sub", ids, graph.integers(vocabulary.start))
        own = graph.node(
            "Min", graph.node("Max", ids, graph.integers(0)), graph.integers(len(vocabulary) - 1)
        )
        is_own = graph.reshape(graph.node("Equal", own, ids), -1, 1)
        zero = graph.constant(f"zero{self._dtype}", lambda: torch.zeros(1, 1, dtype=self._dtype))
        return self._all_reduce(graph.node("Where", is_own, super().embed(module, own), zero))

    def linear(self, module: str, x: str) -> str:
        y = super().linear(module, x)
        return self._all_reduce(y) if module.rsplit(".", 1)[-1] in ROW_PARALLEL else y

    def _all_reduce(self, x: str) -> str:
        ranks = self._model.size
        return self._graph.node(
            "DistCollective",
            x,
            collective_operation="all_reduce",
            reduce_op="sum",
            root=-1,
            nb_rank=ranks,
        )
