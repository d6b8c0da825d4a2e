"""Learns how often each kind of draft token is accepted, so that drafts from any source can be compared."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

_PRIOR_WEIGHT, _MAX_WEIGHT = 8.0, 200.0  # In draft tokens.


@dataclass
class Proposal:
    """Draft tokens, each with the kind that it is counted under and its chance of being accepted."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[Hashable] = field(default_factory=list)
    survivals: list[float] = field(default_factory=list)
    """For each token, the probability that it and all before it are accepted."""
    first_scored: int = 0
    """The tokens before this one came from another proposal, which already counts them."""

    @property
    def survival(self) -> float:
        return self.survivals[-1] if self.survivals else 1.0

    def add(self, token: int, kind: Hashable, chance: float) -> None:
        self.survivals.append(self.survival * chance)
        self.tokens.append(token)
        self.kinds.append(kind)

    def cut(self, price: Callable[[int], float] = lambda index: 0, each: float = 0.0) -> "Proposal":
        """Returns a copy that ends where a survival falls below its price, or a chance below `each`."""
        count, before = 0, 1.0
        while count < len(self.tokens) and self.survivals[count] >= max(
            price(count), each * before
        ):
            count, before = count + 1, self.survivals[count]
        return Proposal(self.tokens[:count], self.kinds[:count], self.survivals[:count])

    def gain(self, price: Callable[[int], float]) -> float:
        """Returns the expected tokens gained, if verifying the draft token at an index costs `price` tokens."""
        return sum(survival - price(index) for index, survival in enumerate(self.survivals))


class AcceptanceRates:
    """A running acceptance rate for each kind of draft token, which starts from the source's own guess."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        return self._rates.setdefault(kind, (prior, _PRIOR_WEIGHT))[0]

    def observe(self, proposal: Proposal, written: Sequence[int]) -> None:
        """`written` is what the model wrote instead. Drafts after the first miss were never tested."""
        for at, (token, actual) in enumerate(zip(proposal.tokens, written, strict=False)):
            if at >= proposal.first_scored:
                rate, weight = self._rates[kind := proposal.kinds[at]]
                weight = min(weight + 1, _MAX_WEIGHT)
                self._rates[kind] = rate + ((token == actual) - rate) / weight, weight
            if token != actual:
                return
