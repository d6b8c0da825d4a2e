"""The sampler's input. A method prepares it before the forward pass, so a batch can be sampled at once."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from mercury_engines.sample.credit import Credits, pack_credits
from mercury_engines.sample.draw import RowSampling
from mercury_engines.sample.processors import LogitsProcessor, pack_processors, processors_for
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import HostArrays


class SamplerInput(NamedTuple):
    """How to sample some rows of logits, and which statistics to return for them."""

    rules: Sequence[RowSampling]
    """One for each row. `banned` and `tempered` are as in `draw`."""
    banned: int | None = None
    tempered: bool = False
    measures: Collection[str] = ()
    """Which of `confidence`, `entropy` and `margin` are wanted."""
    drafts: Sequence[int] = ()
    """A draft token for each row, if the draft tokens are to be scored."""
    logprobs: int | None = None
    """How many top tokens `SamplerOutput.logprobs` lists, or None if no logprobs are wanted."""
    processors: Sequence[LogitsProcessor | None] = ()
    """A logits processor or None for each row. This may be empty if no row has one."""
    credits: Sequence[Credits | None] = ()
    """Likewise for credit decoding."""
    excluded: Sequence[Sequence[int]] = ()
    """For each row of a draft, the tokens that get no probability. `joined` does not take these."""

    def rows(self, start: int, end: int) -> "SamplerInput":
        return self._replace(
            rules=self.rules[start:end],
            drafts=self.drafts[start:end],
            processors=self.processors[start:end],
            credits=self.credits[start:end],
            excluded=self.excluded[start:end],
        )

    def packed(self) -> HostArrays:
        """Returns what differs from row to row, apart from the rules."""
        arrays = {**pack_processors(self.processors), **pack_credits(self.credits)}
        if self.drafts:
            arrays["drafts"] = np.array(self.drafts)
        if width := max(map(len, self.excluded), default=0):
            arrays["excluded"] = np.array([[*r, *[-1] * (width - len(r))] for r in self.excluded])
        return arrays

    @classmethod
    def joined(cls, parts: Sequence["SamplerInput"]) -> "SamplerInput":
        """Concatenates inputs. A method bans one token for all, and `tempered` affects only the measures."""
        drafts = [token for part in parts for token in part.drafts or [0] * len(part.rules)]
        processors = [row for part in parts for row in part.processors or [None] * len(part.rules)]
        return cls(
            [rule for part in parts for rule in part.rules],
            parts[0].banned,
            any(part.tempered for part in parts),
            {name for part in parts for name in part.measures},
            drafts if any(part.drafts for part in parts) else (),
            max((part.logprobs for part in parts if part.logprobs is not None), default=None),
            processors,
            [row for part in parts for row in part.credits or [None] * len(part.rules)],
        )


def draft_rows(
    sequence: SequenceState, drafts: Sequence[int], first: int = 0
) -> tuple[list[RowSampling], list[LogitsProcessor]]:
    """Returns the rules and processors of the rows that check `drafts[first:]`, and of the row after them.

    A row is used only if all the draft tokens before it were accepted, so it takes them as written.
    """
    end, offsets = len(sequence.tokens), range(first, len(drafts) + 1)
    rules = [RowSampling.at(sequence.sampling, sequence.seed, end + at) for at in offsets]
    return rules, [
        row for at in offsets for row in processors_for(sequence, end, drafts[:at], [end + at])
    ]
