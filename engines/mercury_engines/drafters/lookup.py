"""Drafts that need no forward pass: continuations of the newest tokens in text that was seen before.

Tokens are held as the characters of a string, so a text takes two or four bytes a token and needs no
index: `str.rfind` scans it in microseconds.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from mercury_engines.drafters.acceptance import AcceptanceRates
from mercury_engines.drafters.base import Draft, Drafter, DraftWork
from mercury_engines.drafters.composite import MIN_PRICE
from mercury_engines.hooks import Decision
from mercury_engines.state.sequence import SequenceState

SEPARATOR = chr(0x10FFFF)
"""Ends each text, and is above every token id."""
LEAD_TOKENS = 8
"""This much of its prompt's end precedes a stored answer or a prediction, so that their start can match."""
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 24)
_MAX_OCCURRENCES = 24
_TENANT_TOKENS, _TOTAL_TOKENS = 2**17, 2**22
_PRIOR_BY_MATCH = (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.92)


def as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


class SuffixStore:
    """Each tenant's most recent answers. The tenants that were idle longest are dropped to bound memory.

    Nothing is shared between tenants, since a step count or a timing would reveal what another was told.
    """

    def __init__(self) -> None:
        self._texts: OrderedDict[bytes, str] = OrderedDict()
        self.num_tokens = 0

    def get(self, tenant: bytes) -> str:
        return self._texts.get(tenant, "")

    def add(self, tenant: bytes, tokens: Sequence[int]) -> None:
        before = self._texts.pop(tenant, "")
        self._texts[tenant] = after = (before + as_text(tokens) + SEPARATOR)[-_TENANT_TOKENS:]
        # A caller can make a tenant for every request with `cache_salt`, so each one's key counts too.
        self.num_tokens += len(after) - len(before) + (0 if before else len(tenant))
        while self.num_tokens > _TOTAL_TOKENS:
            key, text = self._texts.popitem(last=False)
            self.num_tokens -= len(text) + len(key)


class LookupDrafter(Drafter):
    """Drafts from a grammar, a prediction, the request's own text and its tenant's past answers.

    No near miss is accepted, since it would copy the words of another answer, or repeat this one's.
    """

    has_ladder = False

    def __init__(self) -> None:
        self._store = SuffixStore()
        self._rates = AcceptanceRates()
        self._texts: dict[SequenceState, tuple[str, str]] = {}
        """Each sequence's prediction, and its own text as of its last draft."""

    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        return [self._draft(work.sequence, work.decision) for work in works]

    def release(self, sequence: SequenceState) -> None:
        self._texts.pop(sequence, None)
        self._rates.release(sequence)
        resumed = sequence.request.resume
        start = sequence.prompt_length + (len(resumed.tokens) if resumed else 0)
        if len(sequence.tokens) > start:
            self._store.add(sequence.grid.salt, sequence.tokens[max(0, start - LEAD_TOKENS) :])

    def forget_answers(self) -> None:
        self._store = SuffixStore()

    def _draft(self, sequence: SequenceState, decision: Decision) -> Draft:
        self._rates.learn(sequence)
        prediction, own = self._texts.get(sequence) or (_prediction_of(sequence), "")
        own += as_text(sequence.tokens[len(own) :])
        self._texts[sequence] = prediction, own
        stored, is_greedy = self._store.get(sequence.grid.salt), not sequence.sampling.temperature
        found = [
            look_up(text, own, (name, is_greedy), self._rates, decision.width, MIN_PRICE)
            for name, text in {"prediction": prediction, "request": own, "store": stored}.items()
        ]
        # Each source's first token is scored even if it is not used, so that a low rate can recover.
        self._rates.offer(sequence, found)
        forced = Draft()
        for token in sequence.constraint.forced()[: decision.width] if sequence.constraint else ():
            forced.add(token)
        offers = (_paying_start(draft, decision) for draft in (forced, *found))
        return max(offers, key=lambda offer: offer.gain(decision.price))


def _prediction_of(sequence: SequenceState) -> str:
    lead, predicted = sequence.request.prompt[-LEAD_TOKENS:], sequence.sampling.prediction
    return as_text([*lead, *predicted]) + SEPARATOR if predicted else ""


def _paying_start(draft: Draft, decision: Decision) -> Draft:
    pays = (survival >= decision.price(index) for index, survival in enumerate(draft.survivals))
    return draft.exact_start(sum(takewhile(bool, pays)))


def look_up(
    text: str, ending: str, source: object, rates: AcceptanceRates, width: int, price: float
) -> Draft:
    """Follows the commonest continuation in `text` of the longest suffix of `ending` that it holds.

    It stops at `width` tokens or, after the first, where their chance of being accepted falls below `price`.
    """
    draft, match = Draft(), 0
    for length in _MATCH_LENGTHS:
        # The last character is left out, because a match there has nothing after it.
        if length > len(ending) or text.rfind(ending[-length:], 0, -1) < 0:
            break
        match = length
    places, end = list[int](), len(text) - 1
    while match and len(places) < _MAX_OCCURRENCES:
        if (start := text.rfind(ending[-match:], 0, end)) < 0:
            break
        places.append(start + match)
        end = start + match - 1
    while places and len(draft.tokens) < width:
        ((follower, votes),) = Counter(text[place] for place in places).most_common(1)
        if follower == SEPARATOR:
            break
        level, share = sum(match >= length for length in _MATCH_LENGTHS) - 1, votes / len(places)
        kind = source, level, min(votes.bit_length(), 4), int(4 * share)
        chance = rates.chance(kind, share * (1 - (1 - _PRIOR_BY_MATCH[level]) / votes**0.5))
        if draft.tokens and draft.survival * chance < price:
            break
        draft.add(ord(follower), chance, kind)
        places = [at + 1 for at in places if text[at] == follower and at + 1 < len(text)]
        match += 1
    return draft
