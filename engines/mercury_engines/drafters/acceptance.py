"""Learns how often each kind of draft token is accepted, so that drafts from any source can be compared."""

from collections.abc import Hashable, Sequence

from mercury_engines.drafters.base import Draft, DraftWork
from mercury_engines.drafters.pass_times import RETURN_RATE
from mercury_engines.hooks import HIGH
from mercury_engines.state.sequence import SequenceState

# In draft tokens.
_PRIOR_WEIGHT, _MAX_WEIGHT, _AVERAGED = 8.0, 200.0, 50


class AcceptanceRates:
    """A running acceptance rate for each kind of draft token, which starts from the source's own guess."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, float]] = {}
        self._offered: dict[SequenceState, tuple[int, Sequence[Draft]]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        return self._rates.setdefault(kind, (prior, _PRIOR_WEIGHT))[0]

    def offer(self, sequence: SequenceState, drafts: Sequence[Draft]) -> None:
        """Keeps drafts of the sequence's next tokens for `learn`, whether or not they will be verified."""
        self._offered[sequence] = len(sequence.tokens), drafts

    def learn(self, sequence: SequenceState) -> None:
        """Scores the last offer against what was written instead. Drafts after a miss were never tested."""
        start, drafts = self._offered.pop(sequence, (0, ()))
        for draft in drafts:
            written = sequence.tokens[start:]
            for token, kind, actual in zip(draft.tokens, draft.kinds, written, strict=False):
                if kind is not None:
                    rate, weight = self._rates[kind]
                    weight = min(weight + 1, _MAX_WEIGHT)
                    self._rates[kind] = rate + ((token == actual) - rate) / weight, weight
                if token != actual:
                    break

    def release(self, sequence: SequenceState) -> None:
        self._offered.pop(sequence, None)


class ModelAcceptance(AcceptanceRates):
    """The rates of a network's draft tokens, by its confidence in them."""

    def __init__(self, usual: float) -> None:
        super().__init__()
        self._usual = usual
        self.average = usual
        """The average chance of its draft tokens, which predicts that of the next."""

    def begin(self, works: Sequence[DraftWork]) -> None:
        """Learns from the last step, and follows the drafts that this one is about to extend."""
        self.average += RETURN_RATE * max(0.0, self._usual - self.average)
        for sequence, _, draft in works:
            self.learn(sequence)
            self.offer(sequence, [draft])

    def extend(self, work: DraftWork, token: int, confidence: float) -> bool:
        """Adds a token to the work's draft, if it is likely enough to pay for its position."""
        sequence, decision, draft = work
        level = int(10 * min(confidence, 0.999))
        kind = level, sequence.sampling.temperature > 0, decision.rung
        prior = 0.33 + 0.07 * level if decision.rung == HIGH else 0.55 + 0.047 * level
        chance = self.chance(kind, prior)
        self.average += (chance - self.average) / _AVERAGED
        if draft.survival * chance < decision.price(len(draft.tokens)):
            return False
        draft.add(token, chance, kind)
        return True


def room_in(work: DraftWork) -> int:
    """Returns how many more tokens the work's draft may take."""
    tokens = work.draft.tokens
    has_ended = tokens and work.sequence.stops_at(tokens[-1])
    return 0 if has_ended else work.decision.width - len(tokens)
