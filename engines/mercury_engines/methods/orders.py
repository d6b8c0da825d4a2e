"""The fill orders, which choose the masked positions that a step fills in."""

import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from mercury_engines.sample.draw import RowSampling
from mercury_engines.sample.table import SampledRow

_OUTLINE_STRIDE = 4  # `plan_first` starts by filling in one position of each segment of this size.


class Proposal(NamedTuple):
    """The token that was sampled for one position, which the step may or may not write."""

    token: int
    confidence: float
    rank: float
    """Positions with a higher rank are filled in first."""
    gap: float = 0.0
    """If the position holds a token already, its logit minus the best one."""


def measures_for(order: str) -> tuple[str, ...]:
    return ("confidence", order) if order in ("entropy", "margin") else ("confidence",)


def propose(order: str, sample: SampledRow, rule: RowSampling) -> Proposal:
    match order:
        case "entropy":
            rank = -sample.entropy
        case "margin":
            rank = sample.margin
        case "random":
            rank = random.Random(rule.key).random()
        case _:
            rank = sample.confidence
    gap = sample.draft_gap if sample.draft_is_candidate else -math.inf
    return Proposal(sample.token, sample.confidence, rank, gap)


def choose(
    order: str,
    proposals: Mapping[int, Proposal],
    masked: Collection[int],
    quota: int,
    is_sure: Callable[[float], bool],
) -> list[int]:
    """Returns the first `quota` offsets in `order`, and then others that pass the confidence threshold."""

    def sure(offset: int) -> bool:
        return is_sure(proposals[offset].confidence)

    if order == "left_to_right":
        ranked = sorted(proposals)
        return ranked[:quota] + list(takewhile(sure, ranked[quota:]))
    if order == "left_first":
        ranked = sorted(proposals)
        return ranked[:quota] + list(filter(sure, ranked[quota:]))
    ranked = sorted(proposals, key=lambda offset: -proposals[offset].rank)
    if order == "plan_first" and (outline := _outline(ranked, masked)):
        ranked = outline + [offset for offset in ranked if offset not in outline]
        return ranked[:quota] + list(filter(sure, outline[quota:]))
    return ranked[:quota] + list(filter(sure, ranked[quota:]))


def by_factor(proposals: Mapping[int, Proposal], factor: float) -> list[int]:
    """The factor rule of Fast-dLLM (arXiv 2505.22618): each further token must be surer than the last."""
    ranked = sorted(proposals, key=lambda offset: -proposals[offset].confidence)
    count = 1
    while count < len(ranked) and proposals[ranked[count]].confidence >= 1 - factor / (count + 2):
        count += 1
    # As in its authors' code, a single mask is not left over.
    return ranked[: count + (count == len(ranked) - 1)]


def _outline(ranked: Sequence[int], masked: Collection[int]) -> list[int]:
    """Returns the best position of each segment that is still entirely masked."""
    best: dict[int, int] = {}
    for offset in ranked:
        first = offset - offset % _OUTLINE_STRIDE
        if all(other in masked for other in range(first, first + _OUTLINE_STRIDE)):
            best.setdefault(first, offset)
    return list(best.values())
