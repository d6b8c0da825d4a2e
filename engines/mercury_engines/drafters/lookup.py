"""Drafts that need no forward pass: continuations of the newest tokens in text that was seen before.

Tokens are held as the characters of a string, so a text takes two or four bytes a token and needs no
index: `str.rfind` scans it in microseconds.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from mercury_engines.drafters.acceptance import AcceptanceRates, Proposal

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
        self.clear()

    def clear(self) -> None:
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


def look_up(
    text: str, ending: str, source: object, rates: AcceptanceRates, width: int, price: float
) -> Proposal:
    """Follows the commonest continuation in `text` of the longest suffix of `ending` that it holds.

    It stops at `width` tokens or, after the first, where their chance of being accepted falls below `price`.
    """
    proposal, match = Proposal(), 0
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
    while places and len(proposal.tokens) < width:
        ((follower, votes),) = Counter(text[place] for place in places).most_common(1)
        if follower == SEPARATOR:
            break
        level, share = sum(match >= length for length in _MATCH_LENGTHS) - 1, votes / len(places)
        kind = source, level, min(votes.bit_length(), 4), int(4 * share)
        chance = rates.chance(kind, share * (1 - (1 - _PRIOR_BY_MATCH[level]) / votes**0.5))
        if proposal.tokens and proposal.survival * chance < price:
            break
        proposal.add(ord(follower), kind, chance)
        places = [at + 1 for at in places if text[at] == follower and at + 1 < len(text)]
        match += 1
    return proposal
