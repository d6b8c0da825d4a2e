"""Credit decoding (arXiv 2510.06133): a token that stays a mask's favourite over several steps gains on it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mercury_engines.tensors import HostArrays, power_of_two

Credits = Mapping[int, float]
"""One position's credit for each token that has been its favourite."""

DEFAULT_THRESHOLD = 0.9
_WEIGHT, _EXPONENT, _DECAY = 0.7, 0.2, 0.8
_MIN_WIDTH = 8


def pack_credits(rows: Sequence[Credits | None]) -> HostArrays:
    """Returns `credits`, `[rows, 2, n]`: tokens and their credit, and last whether the row takes any."""
    if all(row is None for row in rows):
        return {}
    width = power_of_two(max(_MIN_WIDTH, *(len(row or ()) + 1 for row in rows)))
    table = np.zeros((len(rows), 2, width), np.float32)
    for padded, row in zip(table, rows, strict=True):
        padded[:, : len(row or ())] = np.array(list((row or {}).items())).reshape(-1, 2).T
        padded[1, -1] = row is not None
    return {"credits": table}


def credited(logits: Tensor, credits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `[rows, vocab]` logits with credit, and each row's favourite and the credit that it gained."""
    ids, amounts = credits.unbind(dim=1)
    probability, favourite = logits.softmax(dim=1).max(dim=1)
    gain = probability.pow(_EXPONENT) * amounts[:, -1]
    credit = torch.zeros_like(logits).scatter_add_(1, ids[:, :-1].long(), amounts[:, :-1])
    credit.scatter_add_(1, favourite[:, None], gain[:, None])
    return logits + _WEIGHT * credit.log1p_(), favourite.float(), gain


def after_step(credits: Credits, favourite: int, gain: float) -> Credits:
    gained = {**credits, favourite: credits.get(favourite, 0.0) + gain}
    return {token: _DECAY * amount for token, amount in gained.items()}
