"""The state of a sliding block, in which a token that was written ahead may wait to be confirmed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from mercury_engines.methods.open_block import OpenBlock
from mercury_engines.methods.orders import Proposal

_EDITING_RATE = 2.0
"""About the tokens that a step yields with editing. A limit that needs more leaves no steps for it."""
_RATE_POWER = 1.5
"""A threshold of `rate ** -1.5` yields about `rate` tokens a step. The next step corrects any error."""


@dataclass
class SlidingBlock(OpenBlock):
    """A token is written ahead unless its row saw exactly the text to its left.

    Once no mask is left of it, the next step has to compute the row before it anyway, for the KV cache. That
    row says what the model would write there from left to right, so editing needs no pass of its own.
    """

    unconfirmed: dict[int, int] = field(default_factory=dict)
    """By offset, how far from the first mask each such token was written."""
    undone: list[int] = field(default_factory=list)
    """Those distances, for the tokens that the last step took back."""
    _num_edits: int = 0

    @property
    def first_mask(self) -> int:
        return min(self.masked, default=len(self.tokens))

    @property
    def causal_until(self) -> int:
        """The offset after the next step's causal rows. The row before the first mask sees tokens past it."""
        first = self.first_mask
        return first - (len(self.masked) < len(self.tokens) - first)

    @property
    def num_pending(self) -> float:
        return super().num_pending - len(self.unconfirmed)

    @property
    def num_final(self) -> int:
        return min([self.first_mask, *self.unconfirmed])

    @property
    def may_close_early(self) -> bool:
        return self.num_checked == self.filled_until

    def to_confirm(self) -> list[int]:
        return list(range(self.num_final, self.first_mask))

    def to_predict(self) -> list[int]:
        return self.to_confirm() + self._candidates()

    def to_replay(self, num_sent: int) -> range:
        """The masks must get the guesses that they had, even wrong ones, to take the same steps again."""
        return range(min(num_sent, self.first_mask))

    def edit(self, offset: int, token: int) -> None:
        """Takes a step that replaces a token, and masks those that were written to follow it."""
        self.undone = [distance for at, distance in self.unconfirmed.items() if at >= offset]
        self.tokens[offset] = token
        self._reopen_from(offset + 1)
        self.unconfirmed.clear()
        self.credits.clear()
        self._num_edits += 1
        self.step += 1

    def advance(
        self,
        proposals: Mapping[int, Proposal],
        always: int | None = None,
        must_wait: Callable[[int], bool] = lambda offset: False,
    ) -> None:
        """Takes a step that confirms the tokens left of the first mask, and fills in masks."""
        first, causal, may_edit = self.first_mask, self.causal_until, self._may_edit()
        eligible, self.undone = {at: proposals[at] for at in self._candidates()}, []
        # A token that only `high` may write need not wait if it will be confirmed as `high` would.
        super().advance(eligible, always, (lambda offset: False) if may_edit else must_wait)
        filled = eligible.keys() - self.masked
        for right in sorted({at + 1 for at in filled if at + 1 < len(self.tokens)} - filled):
            # That token was written ahead and one place too far, and so were any after it.
            if self.tokens[right] == self.tokens[right - 1] and self._steps_left() > 0:
                self._reopen_from(right)
                break
        ahead = self.unconfirmed | {at: at - first for at in filled} if may_edit else {}
        self.unconfirmed = {at: ahead[at] for at in ahead.keys() - self.masked if at > causal}

    def _reopen_from(self, first: int) -> None:
        for offset in range(first, self.filled_until):
            self.reopen(offset)

    def _steps_left(self) -> float:
        return len(self.plan.quotas) - self.step if any(self.plan.quotas) else math.inf

    def _may_edit(self) -> bool:
        """Whether a later step may edit. That masks the rest again, so a limit must have steps to spare."""
        has_steps = len(self.tokens) - self.num_final <= _EDITING_RATE * (self._steps_left() - 2)
        has_edits = self._num_edits < self.plan.max_post_steps
        return self.plan.editing_threshold is not None and has_edits and has_steps

    def _is_sure(self, confidence: float) -> bool:
        """Under a limit, the threshold falls as more masks are left for each step.

        Easy text then saves steps for hard text, and few masks are forced, which a model fills in badly.
        """
        rate = len(self.masked) / max(1, self._steps_left())
        return self.plan.is_sure(confidence) or confidence * rate**_RATE_POWER > 1

    def _choose(self, eligible: Mapping[int, Proposal]) -> list[int]:
        """A model that knows the next word but not its place proposes it twice, so that is not sure."""
        guesses, doubted = self.guesses(eligible), dict(eligible)
        for at, proposal in eligible.items():
            right = None if at + 1 in self.masked else guesses.get(at + 1)
            if proposal.token in (guesses.get(at - 1), right):
                doubted[at] = proposal._replace(confidence=0.0)
        return super()._choose(doubted)

    def _quota(self) -> int:
        """Masks that were filled in ahead of the schedule count towards the later quotas."""
        quotas = self.plan.quotas
        return max(1, len(self.masked) - sum(quotas[self.step + 1 :])) if any(quotas) else 1
