"""A request's latency objectives, and the measurement by which they are judged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mercury_engines import RequestError

NAMES = ("deadline", "ttft", "tpot")
"""Each is set by a field `NAME_ms` of a request, a key or a model, or by a header `x-NAME-ms`."""


class Objectives(NamedTuple):
    """In seconds. Infinity stands for no objective."""

    deadline: float = math.inf
    """From arrival to the last token."""
    ttft: float = math.inf
    """From arrival to the first token."""
    tpot: float = math.inf
    """The mean time per output token, from the first token to the last."""

    @classmethod
    def of(cls, *milliseconds: float | None) -> "Objectives":
        return cls(*(max(each or math.inf, 1e-3) / 1000 for each in milliseconds))

    @property
    def stated(self) -> dict[str, float]:
        return {name: seconds for name, seconds in self._asdict().items() if seconds < math.inf}

    def verdicts(self, taken: "Objectives") -> dict[str, bool]:
        """Returns whether each stated objective was met by a request that took these times."""
        return {name: getattr(taken, name) <= seconds for name, seconds in self.stated.items()}


def objectives_of(body: object, headers: Mapping[str, str], *defaults: object) -> Objectives:
    """Takes each objective from the body, its header or one of `defaults`, in that order."""
    found = []
    for name in NAMES:
        own, *others = (getattr(each, f"{name}_ms", None) for each in (body, *defaults))
        candidates = own, _milliseconds(headers, f"x-{name}-ms"), *others
        found.append(next(filter(None, candidates), None))
    return Objectives.of(*found)


def _milliseconds(headers: Mapping[str, str], name: str) -> float | None:
    if name not in headers:
        return None
    try:
        value = float(headers[name])
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise RequestError(f"{name} must be a finite number above 0", name)
    return value


def time_per_token(first: float, last: float, tokens: int) -> float:
    return (last - first) / (tokens - 1) if tokens > 1 else 0.0


@dataclass
class Stopwatch:
    """Times the choices of one request, in seconds from its arrival. The slowest choice is the one judged."""

    _first: dict[int, float] = field(default_factory=dict)
    _last: dict[int, float] = field(default_factory=dict)
    _tokens: dict[int, int] = field(default_factory=dict)

    def note(self, choice: int, tokens: int, seconds: float) -> float | None:
        """Records that a choice has `tokens` in all. Returns the seconds since any earlier output."""
        before = self._last.get(choice)
        self._first.setdefault(choice, seconds)
        self._last[choice], self._tokens[choice] = seconds, tokens
        return None if before is None else seconds - before

    def taken(self, seconds: float) -> Objectives:
        """Returns the times of a request that ends now."""
        each = (
            time_per_token(first, self._last[c], self._tokens[c])
            for c, first in self._first.items()
        )
        return Objectives(
            seconds, max(self._first.values(), default=seconds), max(each, default=0.0)
        )
