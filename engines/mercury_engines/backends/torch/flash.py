"""Block attention through flash-attn, which accepts no mask and only one set of keys per call.

The cached keys and the new keys therefore get separate calls, whose results are merged by their log-sum-exps.
"""

from collections.abc import Mapping, Sequence

import torch
from flash_attn import flash_attn_with_kvcache
from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.graph_runner import GraphCall
from mercury_engines.backends.cuda.packing import PassShape, pack
from mercury_engines.backends.torch.attention import PassAttention
from mercury_engines.kernels.hadamard import Operand
from mercury_engines.models.config import AttentionConfig


class FlashAttention(PassAttention):
    """Pads each span to the longest, and calls flash-attn in place of our kernel."""

    @staticmethod
    def pack(call: GraphCall, spans: Sequence[Span], page_size: int, windows: bool) -> GraphCall:
        """If every span is one block, the arrays include `first`: the row at which each span starts."""
        shape = PassShape.of(spans, page_size).bucketed()
        arrays = pack(spans, shape, page_size)
        if all(span.visible_until[0] == span.visible_until[-1] for span in spans):
            arrays["first"] = arrays["pad"][:, 0].copy()
        return call._replace(key=(call.key, shape, *arrays), rows=shape.tokens, arrays=arrays)

    def stores_operand(self, cache_layer: int) -> bool:
        return False

    def _attend(
        self, cache_layer: int, q: Tensor, k: Tensor, v: Tensor, operand: Operand
    ) -> Tensor:
        shape, planes = self._config.cache_layers[cache_layer], self._kv_cache.layers[cache_layer]
        return flash_attention(q, k, v, planes, self._packed, shape)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_cache: tuple[Tensor, Tensor],
    packed: Mapping[str, Tensor],
    config: AttentionConfig,
) -> Tensor:
    """Like `paged_attention`, but laid out by `FlashAttention.pack`."""
    pad, unpad, span = packed["pad"], packed["unpad"], packed["span"]
    q, k, v = (x.unflatten(1, (-1, config.head_size)) for x in (q, k, v))
    cached = packed["cached"][span]
    num_new = (packed["until"] - cached).clamp(min=1)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, **index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, `[rows * queries, heads, head_size]`, and each head's log-sum-exp."""
        out, lse = flash_attn_with_kvcache(
            q,
            k,
            v,
            cache_seqlens=lengths.int(),
            softmax_scale=config.scale,
            causal=False,
            return_softmax_lse=True,
            **{name: values.int() for name, values in index.items()},
        )
        return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)

    by_span, keys, values = q[pad], k[pad], v[pad]
    cached_keys, cached_values = (plane.transpose(1, 2) for plane in kv_cache)
    # An empty prefix reads one key and is weighted zero, since an empty row's result is unspecified.
    lengths = packed["cached"].clamp(min=1)
    padded = attend(by_span, cached_keys, cached_values, lengths, block_table=packed["page_table"])
    old, old_lse = (x[unpad] for x in padded)
    if "first" in packed:  # All the queries of a span see the same keys.
        new, new_lse = (x[unpad] for x in attend(by_span, keys, values, num_new[packed["first"]]))
    else:
        new, new_lse = attend(q[:, None], keys, values, num_new, cache_batch_idx=span)
    share = (old_lse - new_lse).sigmoid() * (cached > 0)[:, None]
    return torch.lerp(new.float(), old.float(), share[..., None]).to(q.dtype).flatten(1)
