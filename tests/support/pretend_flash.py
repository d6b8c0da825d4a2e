"""flash-attn 2's `flash_attn_with_kvcache` as its documentation and its argument checks describe it."""

import sys

import torch

from tests.support.pretend_gpu import install


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, softmax_scale, causal, return_softmax_lse,
    cache_batch_idx=None, block_table=None,
):  # fmt: skip
    assert return_softmax_lse
    assert not causal
    assert q.dtype == k_cache.dtype == v_cache.dtype != torch.float32
    assert all(x.dim() == 4 and x.stride(-1) == 1 for x in (q, k_cache, v_cache))
    for index in (cache_seqlens, cache_batch_idx, block_table):
        assert index is None or (index.dtype, len(index), index.is_contiguous()) == (
            torch.int32,
            len(q),
            True,
        )
    if block_table is not None:
        assert cache_batch_idx is None
        assert k_cache.shape[1] % 256 == 0
        k_cache, v_cache = (x[block_table].flatten(1, 2) for x in (k_cache, v_cache))
    elif cache_batch_idx is not None:
        k_cache, v_cache = k_cache[cache_batch_idx], v_cache[cache_batch_idx]
    group = q.shape[2] // k_cache.shape[2]
    k, v = (x.float().repeat_interleave(group, dim=2) for x in (k_cache, v_cache))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * softmax_scale
    scores = scores.where(torch.arange(k.shape[1]) < cache_seqlens[:, None, None, None], -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(dim=-1), v).to(q.dtype), scores.logsumexp(
        dim=-1
    )


def pretend_flash(patch, function=flash_attn_with_kvcache):
    install(patch, "flash_attn", flash_attn_with_kvcache=function)
    sys.modules.pop("mercury_engines.backends.torch.flash", None)
