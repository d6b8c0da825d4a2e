"""What a step yields and takes at each rung: assumed or calibrated at first, then learnt."""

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
    """Averages for one sequence in one step."""

    tokens: float
    positions: float
    rows: float


@dataclass(frozen=True)
class Ladder:
    paces: Mapping[str, Pace]
    """The rungs that the controller may use, best first. It always has `high`."""
    calibrated: bool = False
    floor: str = HIGH
    """The lowest rung that time may force on a request that names none."""

    @classmethod
    def assumed(cls, method: str, block_size: int) -> "Ladder":
        """Only a starting point: a few steps at a rung outweigh it."""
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
    def __init__(self, ladder: Ladder) -> None:
        self.paces = dict(ladder.paces)
        self._steps = dict.fromkeys(
            ladder.paces, _MEMORY_STEPS / 8 if ladder.calibrated else _PRIOR_STEPS
        )

    def observe(
        self, rung: str, steps: float, tokens: float, positions: float, rows: float
    ) -> None:
        """The totals of `steps` steps."""
        before = self._steps[rung]
        self._steps[rung] = min(_MEMORY_STEPS, before + steps)
        totals = zip(self.paces[rung], (tokens, positions, rows), strict=True)
        self.paces[rung] = Pace(
            *((before * mean + total) / (before + steps) for mean, total in totals)
        )
