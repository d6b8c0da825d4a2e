"""Block attention through flash-attn, which takes no mask and one cache at a time.

So cached and new keys are attended apart, and the two results are merged by their softmax totals.
"""

from collections.abc import Mapping

import torch
from flash_attn import flash_attn_with_kvcache
from torch import Tensor

from mercury_engines.models.config import AttentionConfig


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_cache: tuple[Tensor, Tensor],
    packed: Mapping[str, Tensor],
    config: AttentionConfig,
    single_blocks: bool,
) -> Tensor:
    """As `paged_attention`. With `single_blocks`, all the queries of a span see the same keys."""
    pad, unpad, span = packed["pad"], packed["unpad"], packed["span"]
    q, k, v = (x.unflatten(1, (-1, config.head_size)) for x in (q, k, v))
    cached = packed["cached"][span]
    num_new = (packed["until"] - cached).clamp(min=1)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, **index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`[rows * queries, heads, head_size]`, and the logarithms of the softmax totals."""
        mixed, log_totals = flash_attn_with_kvcache(
            q,
            k,
            v,
            cache_seqlens=lengths.int(),
            softmax_scale=config.scale,
            causal=False,
            return_softmax_lse=True,
            **{name: values.int() for name, values in index.items()},
        )
        return mixed.flatten(0, 1), log_totals.transpose(1, 2).flatten(0, 1)

    by_span, keys, values = q[pad], k[pad], v[pad]
    cached_keys, cached_values = (plane.transpose(1, 2) for plane in kv_cache)
    # An empty prefix reads one key and is weighted zero, since an empty row's result is unspecified.
    lengths = packed["cached"].clamp(min=1)
    old, old_total = (
        x[unpad]
        for x in attend(
            by_span, cached_keys, cached_values, lengths, block_table=packed["page_table"]
        )
    )
    if single_blocks:
        new, new_total = (x[unpad] for x in attend(by_span, keys, values, num_new[pad[:, 0]]))
    else:
        new, new_total = attend(q[:, None], keys, values, num_new, cache_batch_idx=span)
    share = (old_total - new_total).sigmoid() * (cached > 0)[:, None]
    return torch.lerp(new.float(), old.float(), share[..., None]).to(q.dtype).flatten(1)
