"""Attention on a GPU, through the Triton kernel or flash-attn."""

from collections.abc import Mapping

from torch import Tensor

from mercury_engines.backends.cuda.packing import Rotation
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.kernels.attention import paged_attention
from mercury_engines.kernels.hadamard import NO_OPERAND, Operand
from mercury_engines.kernels.launch import Target
from mercury_engines.kernels.rows import HeadNorms, rotate
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.weights.packed import MAX_HADAMARD_BLOCK


class PassAttention:
    """Applies the rotary embedding, records the new keys and values, and attends, for one forward pass."""

    def __init__(
        self,
        config: DecoderConfig,
        kv_cache: KVCache,
        target: Target,
        packed: Mapping[str, Tensor],
        single_blocks: bool | None,
    ) -> None:
        """`packed` holds the packed spans, and a `kv` output if the new keys and values are needed.

        `single_blocks` is passed to flash-attn. None selects the Triton kernel instead.
        """
        self._config, self._kv_cache, self._target = config, kv_cache, target
        self._packed, self._single_blocks = packed, single_blocks
        self._rotations = {
            kind: Rotation.at(packed["positions"], kind.rope) for kind in config.attention_kinds
        }
        widths = [2 * shape.kv_width for shape in config.cache_layers]
        self._kv = packed["kv"].split(widths, dim=1) if "kv" in packed else None

    def stores_operand(self, cache_layer: int) -> bool:
        """Whether the layer's attention can also store its result for a quantised matmul."""
        head_size = self._config.cache_layers[cache_layer].head_size
        return self._single_blocks is None and head_size % MAX_HADAMARD_BLOCK == 0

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
        shape, planes = self._config.cache_layers[cache_layer], self._kv_cache.layers[cache_layer]
        kv = self._kv[cache_layer] if self._kv else k.new_empty((len(k), 2 * shape.kv_width))
        rotation = self._rotations[shape]
        if not q.shape[1]:  # The kernel needs queries, so the keys stand in.
            return rotate(k, k, v, kv, rotation, shape.head_size, norms, self._target)[:, :0]
        q = rotate(q, k, v, kv, rotation, shape.head_size, norms, self._target)
        k, v = kv.chunk(2, dim=1)
        if self._single_blocks is not None:
            from mercury_engines.backends.torch.flash import flash_attention

            return flash_attention(q, k, v, planes, self._packed, shape, self._single_blocks)
        scales = self._kv_cache.scales[cache_layer] if self._kv_cache.scales else None
        # In a drafter's block, a token's position is also its index among the keys.
        packed = dict(self._packed)
        if shape.is_causal:
            packed["until"] = packed["positions"] + 1
        if shape.window_from_query:
            packed["block_start"] = packed["positions"]
        return paged_attention(q, k, v, planes, packed, shape, self._target, scales, operand)
