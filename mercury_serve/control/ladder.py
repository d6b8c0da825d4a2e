"""The tokens that a step yields at each rung, and what it computes: assumed or calibrated, then learnt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mercury_engines.hooks import HIGH
from mercury_engines.methods.pace import LADDER
from mercury_engines.sampling import INSTANT, RUNGS, STEP_WINDOW

_PRIOR_STEPS = 4.0
_MEMORY_STEPS = 400.0
_ASSUMED_SPEED_UPS = {HIGH: 1.0, "medium": 1.1, "low": 1.3, "instant": 1.6}
ASSUMED_QUALITY = {HIGH: 1.0, "medium": 0.95, "low": 0.85, "instant": 0.6}
_LARGEST_CLASS = 6


class Pace(NamedTuple):
    """The tokens generated, positions computed and rows of logits, on average for one sequence in one step."""

    tokens: float
    positions: float
    rows: float


@dataclass(frozen=True)
class Ladder:
    """The rungs that the controller may use, best first, with their paces. `high` is always among them."""

    paces: Mapping[str, Pace]
    """For one request alone."""
    calibrated: bool = False
    floor: str = HIGH
    """The lowest rung that an objective may force on a request that sets no `min_quality`."""
    batch_paces: Mapping[str, Pace] | None = None
    """The paces in a batch of `batch_size`, if they differ, as they do where drafts or masks stop paying."""
    batch_size: int = 16
    lengths: Mapping[str, float] = field(default_factory=dict)
    """How long each rung's answers are, relative to `high`'s."""
    quality: Mapping[str, float] = field(default_factory=lambda: ASSUMED_QUALITY)

    @classmethod
    def assumed(cls, method: str, block_size: int, has_ladder: bool = True) -> "Ladder":
        """Guesses a ladder for an uncalibrated model. A few real steps at a rung outweigh the guess."""
        if not has_ladder:
            return cls({HIGH: Pace(1, 1, 1)})
        paces = {}
        for rung in own_rungs(method):
            tokens = _ASSUMED_SPEED_UPS[rung] * (2.0 if is_speculative(method) else 1.0)
            if rung in LADDER and method == "uniform":
                tokens = block_size / LADDER[rung].canvas_steps
            elif rung in LADDER and not is_speculative(method):
                tokens = max(tokens, STEP_WINDOW / (LADDER[rung].step_cap or STEP_WINDOW))
            width = 4 if method == "autoregressive" else block_size
            paces[rung] = Pace(min(tokens, width), width, width)
        # Under `block`, the width follows the load, so each size of batch must learn its own paces.
        in_batch = {"autoregressive": dict.fromkeys(paces, Pace(1, 1, 1)), "block": paces}
        return cls(paces, batch_paces=in_batch.get(method))

    def size_class(self, sequences: float) -> int:
        """Batches of 1, of 2 or 3, of 4 to 7 and so on each have their own paces."""
        return min(_LARGEST_CLASS, int(max(1, sequences)).bit_length()) if self.batch_paces else 1

    def paces_in(self, size_class: int) -> dict[str, Pace]:
        weight = min(1.0, (size_class - 1) / math.log2(max(2, self.batch_size)))
        paces = {}
        for rung, alone in self.paces.items():
            pairs = zip(alone, (self.batch_paces or self.paces)[rung], strict=True)
            paces[rung] = Pace(*(own + weight * (other - own) for own, other in pairs))
        return paces


def is_speculative(method: str) -> bool:
    return method in ("verify", "autoregressive")


def own_rungs(method: str) -> list[str]:
    """A speculative method has no `instant` of its own: that rung belongs to a draft model, if there is one."""
    return [rung for rung in RUNGS if rung != INSTANT or not is_speculative(method)]


class PaceTracker:
    """Keeps a running average of each rung's pace, for each size of batch."""

    def __init__(self, ladder: Ladder) -> None:
        self._ladder = ladder
        prior_steps = _MEMORY_STEPS / 8 if ladder.calibrated else _PRIOR_STEPS
        classes = range(1, ladder.size_class(2**_LARGEST_CLASS) + 1)
        self._paces = {size: ladder.paces_in(size) for size in classes}
        self._steps = {size: dict.fromkeys(ladder.paces, prior_steps) for size in classes}

    def paces(self, sequences: float = 1) -> Mapping[str, Pace]:
        return self._paces[self._ladder.size_class(sequences)]

    def observe(
        self, sequences: int, rung: str, steps: float, tokens: float, positions: float, rows: float
    ) -> None:
        """`tokens`, `positions` and `rows` are totals over `steps` steps, in a batch of `sequences`."""
        size = self._ladder.size_class(sequences)
        before = self._steps[size][rung]
        self._steps[size][rung] = min(_MEMORY_STEPS, before + steps)
        totals = zip(self._paces[size][rung], (tokens, positions, rows), strict=True)
        means = ((before * mean + total) / (before + steps) for mean, total in totals)
        self._paces[size][rung] = Pace(*means)
