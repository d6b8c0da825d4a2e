"""Which masked positions a step fills."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from mercury_engines.denoise.sampler import Rule
from mercury_engines.denoise.sampler_output import SampledRow

_OUTLINE_STRIDE = 4


class Proposal(NamedTuple):
    token: int
    confidence: float
    rank: float
    """Higher is filled sooner."""


def measures_for(order: str) -> tuple[str, ...]:
    return ("confidence", order) if order in ("entropy", "margin") else ("confidence",)


def propose(order: str, pick: SampledRow, rule: Rule) -> Proposal:
    match order:
        case "entropy":
            rank = -pick.entropy
        case "margin":
            rank = pick.margin
        case "random":
            rank = random.Random(rule.key).random()
        case _:
            rank = pick.confidence
    return Proposal(pick.token, pick.confidence, rank)


def choose(
    order: str,
    offers: Mapping[int, Proposal],
    masked: Collection[int],
    quota: int,
    is_sure: Callable[[float], bool],
) -> list[int]:
    """The first `quota` of the offered positions in `order`, and others that pass the threshold."""

    def sure(offset: int) -> bool:
        return is_sure(offers[offset].confidence)

    if order == "left_to_right":
        ranked = sorted(offers)
        return ranked[:quota] + list(takewhile(sure, ranked[quota:]))
    ranked = sorted(offers, key=lambda offset: -offers[offset].rank)
    if order == "plan_first" and (outline := _outline(ranked, masked)):
        ranked = outline + [offset for offset in ranked if offset not in outline]
        return ranked[:quota] + list(filter(sure, outline[quota:]))
    return ranked[:quota] + list(filter(sure, ranked[quota:]))


def _outline(ranked: Sequence[int], masked: Collection[int]) -> list[int]:
    """The best position of each stretch that is still wholly masked."""
    best: dict[int, int] = {}
    for offset in ranked:
        first = offset - offset % _OUTLINE_STRIDE
        if all(other in masked for other in range(first, first + _OUTLINE_STRIDE)):
            best.setdefault(first, offset)
    return list(best.values())
