"""Attention on a GPU, through our Triton kernel."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.graph_runner import GraphCall
from mercury_engines.backends.cuda.packing import Rotation, pack_ragged, padded_rows
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.kernels.attention import paged_attention
from mercury_engines.kernels.hadamard import NO_OPERAND, Operand
from mercury_engines.kernels.launch import Target
from mercury_engines.kernels.rows import HeadNorms, rotate
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.weights.packed import MAX_HADAMARD_BLOCK
from mercury_engines.tensors import power_of_two

_PAGE_TABLE_BYTES = 2**21  # Only used entries are uploaded, so spare ones cost no time.


class PassAttention:
    """Applies the rotary embedding, records the new keys and values, and attends, for one forward pass."""

    def __init__(
        self, config: DecoderConfig, kv_cache: KVCache, target: Target, packed: Mapping[str, Tensor]
    ) -> None:
        """`packed` holds the packed spans, and a `kv` output if the new keys and values are needed."""
        self._config, self._kv_cache, self._target = config, kv_cache, target
        self._packed = packed
        self._rotations = {
            kind: Rotation.at(packed["positions"], kind.rope) for kind in config.attention_kinds
        }
        widths = [2 * shape.kv_width for shape in config.cache_layers]
        self._kv = packed["kv"].split(widths, dim=1) if "kv" in packed else None

    @staticmethod
    def pack(call: GraphCall, spans: Sequence[Span], page_size: int, windows: bool) -> GraphCall:
        """Completes the call of a pass with its spans. `windows` says whether any layer has one."""
        rows = padded_rows(sum(len(span.tokens) for span in spans))
        arrays = pack_ragged(spans, rows, page_size, windows)
        # Spans that share a prefix may list more pages than the KV cache has.
        capacity = max(_PAGE_TABLE_BYTES, power_of_two(arrays["page_table"].nbytes))
        key = (call.key, rows, len(arrays["length"]), capacity)
        return call._replace(key=key, rows=rows, arrays=arrays, capacity=capacity)

    def stores_operand(self, cache_layer: int) -> bool:
        """Whether the layer's attention can also store its result for a quantised matmul."""
        return self._config.cache_layers[cache_layer].head_size % MAX_HADAMARD_BLOCK == 0

    def __call__(
        self,
        cache_layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: HeadNorms | None = None,
        operand: Operand = NO_OPERAND,
    ) -> Tensor:
        """`q` and the result are `[tokens, query_width]`. `k` and `v` are `[tokens, kv_width]`."""
        shape = self._config.cache_layers[cache_layer]
        kv = self._kv[cache_layer] if self._kv else k.new_empty((len(k), 2 * shape.kv_width))
        rotation = self._rotations[shape]
        if not q.shape[1]:  # The kernel needs queries, so the keys stand in.
            return rotate(k, k, v, kv, rotation, shape.head_size, norms, self._target)[:, :0]
        q = rotate(q, k, v, kv, rotation, shape.head_size, norms, self._target)
        k, v = kv.chunk(2, dim=1)
        return self._attend(cache_layer, q, k, v, operand)

    def _attend(
        self, cache_layer: int, q: Tensor, k: Tensor, v: Tensor, operand: Operand
    ) -> Tensor:
        shape, planes = self._config.cache_layers[cache_layer], self._kv_cache.layers[cache_layer]
        scales = self._kv_cache.scales[cache_layer] if self._kv_cache.scales else None
        # In a drafter's block, a token's position is also its index among the keys.
        packed = dict(self._packed)
        if shape.is_causal:
            packed["until"] = packed["positions"] + 1
        if shape.window_from_query:
            packed["block_start"] = packed["positions"]
        return paged_attention(q, k, v, planes, packed, shape, self._target, scales, operand)
