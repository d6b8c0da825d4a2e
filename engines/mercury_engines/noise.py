"""Gumbel noise as a hash of a key and a token id, so that it is the same on every device."""

from functools import cache

import torch
from torch import Tensor

# MurmurHash3's multipliers, as signed integers. 32-bit products vectorise; 64-bit ones do not.
MIX_A, MIX_B = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32


def halves(key: int) -> tuple[int, int]:
    """Splits a signed 64-bit key into two signed 32-bit integers."""
    return key >> 32, key % 2**32 - 2**31


def hash_token_ids(token_ids: Tensor) -> Tensor:
    """Applies the hash's first round, which does not depend on the key, to token ids of any shape."""
    return _mixed(token_ids.int(), MIX_B)


@cache
def hash_vocabulary(size: int, device: torch.device) -> Tensor:
    """Returns `hash_token_ids` of every token id, `[size]`."""
    return hash_token_ids(torch.arange(size, device=device))


def gumbel(spread_ids: Tensor, high: int | Tensor, low: int | Tensor) -> Tensor:
    """Returns `[columns]` of noise for one key's `halves`, or `[rows, columns]` if they are `[rows, 1]`."""
    bits = _mixed(spread_ids ^ high, MIX_A)
    bits = _mixed(bits.add_(low), MIX_B)
    # Large noise comes from values near 0, where floats are densest, so rare tokens keep their probability.
    uniform = bits.float().abs_().mul_(-(2.0**-31)).clamp_(2.0**-24 - 1, -(2.0**-32))
    return uniform.log1p_().neg_().log_().neg_()


def _mixed(bits: Tensor, multiplier: int) -> Tensor:
    product = bits * multiplier
    return product.bitwise_xor_((product >> 16).bitwise_and_(0xFFFF))
