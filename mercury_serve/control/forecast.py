"""Predicts the seconds that work will take, from a replica's step costs, paces and answer lengths."""

import math
from dataclasses import dataclass

from mercury_engines.hooks import HIGH
from mercury_engines.sampling import INSTANT
from mercury_serve.control.cost import CostModel, CostTracker, StepSize
from mercury_serve.control.ladder import Ladder, PaceTracker
from mercury_serve.control.lengths import AnswerLengths

_MIN_TOKENS = 0.05  # Per step. Steps that only edit a block must not predict an endless answer.
# Ever smaller batches are tried, until one meets a TPOT objective.
_SIZE_STEP, _SIZE_STEPS = 0.75, 20


@dataclass(frozen=True)
class ReplicaProfile:
    """What is known of a replica before it serves."""

    cost: CostModel
    ladder: Ladder
    max_sequences: int
    chunk_size: int
    draft: "ReplicaProfile | None" = None
    """The draft model's own profile, if it may write alone as the rung `instant`."""

    @property
    def rungs(self) -> tuple[str, ...]:
        return (*self.ladder.paces, INSTANT) if self.draft else tuple(self.ladder.paces)


class Forecast:
    """Holds the three estimates that are learnt while serving, and combines them into times."""

    def __init__(self, profile: ReplicaProfile) -> None:
        self.profile = profile
        self.costs = CostTracker(profile.cost)
        self.rungs = PaceTracker(profile.ladder)
        self.lengths = AnswerLengths()

    def step_seconds(self, rung: str, sequences: float, keys: float) -> float:
        """Returns the time of a step with no prefill, if the whole batch ran at `rung`."""
        _, positions, rows = self.rungs.paces(sequences)[rung]
        size = StepSize(sequences, sequences * positions, sequences * rows, keys)
        return self.costs.model.step_seconds(size)

    def token_seconds(self, rung: str, sequences: float, keys: float) -> float:
        """Returns the time per token for each sequence of such a batch, so a wide rung can show as slow."""
        tokens = max(_MIN_TOKENS, self.rungs.paces(sequences)[rung].tokens)
        return self.step_seconds(rung, sequences, keys) / tokens

    def prefill_seconds(self, tokens: float, shared_step: float = 0.0) -> float:
        """Returns the time to prefill `tokens`, if each chunk shares a step of `shared_step` seconds."""
        chunks = math.ceil(tokens / self.profile.chunk_size)
        return tokens * self.costs.model.seconds_per_position + chunks * shared_step

    def work(
        self,
        uncached: float,
        context: float,
        new_tokens: float,
        rung: str = HIGH,
        tpot: float = math.inf,
    ) -> float:
        """Returns the seconds of the replica's time that a request uses, as its share of a full batch.

        `new_tokens` is the length at `high`. The objective `tpot` may make a full batch smaller.
        """
        new_tokens *= self.profile.ladder.lengths.get(rung, 1.0)
        keys, size = context + new_tokens / 2, self.profile.max_sequences
        if tpot < math.inf:
            sizes = [max(1, round(size * _SIZE_STEP**n)) for n in range(_SIZE_STEPS)]
            size = next((n for n in sizes if self.token_seconds(rung, n, n * keys) <= tpot), size)
        per_token = self.token_seconds(rung, size, size * keys)
        return self.prefill_seconds(uncached) + new_tokens * per_token / size
