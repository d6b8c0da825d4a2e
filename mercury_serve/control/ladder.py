"""The tokens that a step yields at each rung, and what it computes: assumed or calibrated, then learnt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mercury_engines.denoise.pace import LADDER
from mercury_engines.hooks import HIGH
from mercury_engines.sampling import STEP_WINDOW

_PRIOR_STEPS = 4.0
_MEMORY_STEPS = 400.0
_ASSUMED_SPEED_UPS = {HIGH: 1.0, "medium": 1.1, "low": 1.3, "instant": 1.6}


class Pace(NamedTuple):
    """The tokens generated, positions computed and rows of logits, on average for one sequence in one step."""

    tokens: float
    positions: float
    rows: float


@dataclass(frozen=True)
class Ladder:
    """The rungs that the controller may use, best first, with their paces. `high` is always among them."""

    paces: Mapping[str, Pace]
    calibrated: bool = False
    floor: str = HIGH
    """The lowest rung that a deadline may force on a request that sets no `min_quality`."""

    @classmethod
    def assumed(cls, method: str, block_size: int) -> "Ladder":
        """Guesses a ladder for an uncalibrated model. A few real steps at a rung outweigh the guess."""
        if method == "autoregressive":
            return cls({HIGH: Pace(1, 1, 1)})
        paces = {}
        for rung, speed_up in _ASSUMED_SPEED_UPS.items():
            tokens = speed_up * (2.0 if method == "verify" else 1.0)
            if rung in LADDER and method == "uniform":
                tokens = block_size / LADDER[rung].canvas_steps
            elif rung in LADDER and method != "verify":
                tokens = max(tokens, STEP_WINDOW / (LADDER[rung].step_cap or STEP_WINDOW))
            paces[rung] = Pace(min(tokens, block_size), block_size, block_size)
        return cls(paces)


class PaceTracker:
    """Keeps a running average of each rung's pace."""

    def __init__(self, ladder: Ladder) -> None:
        self.paces = dict(ladder.paces)
        prior_steps = _MEMORY_STEPS / 8 if ladder.calibrated else _PRIOR_STEPS
        self._steps = dict.fromkeys(ladder.paces, prior_steps)

    def observe(
        self, rung: str, steps: float, tokens: float, positions: float, rows: float
    ) -> None:
        """`tokens`, `positions` and `rows` are totals over `steps` steps."""
        before = self._steps[rung]
        self._steps[rung] = min(_MEMORY_STEPS, before + steps)
        totals = zip(self.paces[rung], (tokens, positions, rows), strict=True)
        means = ((before * mean + total) / (before + steps) for mean, total in totals)
        self.paces[rung] = Pace(*means)
