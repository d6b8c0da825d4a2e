"""Turns a replica's costs, paces and answer lengths into seconds."""

import math
from dataclasses import dataclass

from mercury_engines.hooks import HIGH
from mercury_serve.control.cost import CostModel, CostTracker, StepSize
from mercury_serve.control.ladder import Ladder, PaceTracker
from mercury_serve.control.lengths import Lengths

_LEAST_TOKENS = 0.05  # A step. Blocks that were only being edited must not predict for ever.


@dataclass(frozen=True)
class Profile:
    """What is known of a replica before it serves."""

    cost: CostModel
    ladder: Ladder
    max_sequences: int
    chunk_size: int


class Forecast:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.costs = CostTracker(profile.cost)
        self.rungs = PaceTracker(profile.ladder)
        self.lengths = Lengths()

    def step_seconds(self, rung: str, sequences: float, keys: float) -> float:
        """A step with no prefill, if the whole batch were at `rung`."""
        _, positions, rows = self.rungs.paces[rung]
        return self.costs.model.step_seconds(
            StepSize(sequences, sequences * positions, sequences * rows, keys)
        )

    def token_seconds(self, rung: str, sequences: float, keys: float) -> float:
        """For each sequence of that batch. So a rung whose width would slow everyone shows as slow."""
        return self.step_seconds(rung, sequences, keys) / max(
            _LEAST_TOKENS, self.rungs.paces[rung].tokens
        )

    def prefill_seconds(self, tokens: float, beside: float = 0.0) -> float:
        """`beside` is the time of the step that each chunk shares."""
        chunks = math.ceil(tokens / self.profile.chunk_size)
        return tokens * self.costs.model.seconds_per_position + chunks * beside

    def work(self, uncached: float, context: float, new_tokens: float, rung: str = HIGH) -> float:
        """A request's share of the replica's time, in a full batch."""
        slots = self.profile.max_sequences
        keys = slots * (context + new_tokens / 2)
        return (
            self.prefill_seconds(uncached)
            + new_tokens * self.token_seconds(rung, slots, keys) / slots
        )
