"""The `autoregressive` method, sped up by speculative decoding. At `high`, drafts never change the answer."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.drafters.base import Draft, Drafter, drafts_for
from mercury_engines.hooks import HIGH, Decision, SequenceView
from mercury_engines.methods import pace
from mercury_engines.methods.method import Method, Needs, StepResult
from mercury_engines.runner.work import StepWork
from mercury_engines.sample.constraints import allowed_next
from mercury_engines.sample.inputs import SamplerInput, draft_rows
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sample.table import SampledRow
from mercury_engines.sampling import LOW, STEP_WINDOW, clamp_rung
from mercury_engines.state.sequence import SequenceState

# Not even a step cap forces a draft that a logits processor put this far behind.
_BANNED_GAP = -60.0
_REPEAT_WINDOW = 256  # A loop is looked for in this many of the answer's newest tokens.


class SpeculativeDecoding(Method):
    """Drafts a block and verifies it in one forward pass.

    At `high`, a draft token is accepted only if it equals the model's own sample at its position, so there is
    no rejection sampling. Lower rungs also accept drafts that are merely likely.
    """

    _prices_drafts = True

    def __init__(self, drafter: Drafter, banned: int | None = None) -> None:
        self.drafter, self._banned = drafter, banned
        self.has_ladder = drafter.has_ladder
        self.block_size = 1 + drafter.block_size
        self._passes = 1 + drafter.full_passes

    def start(self, sequence: SequenceState) -> None:
        pace.check_settings(sequence.sampling, "autoregressive", self.drafter.settings, STEP_WINDOW)
        sequence.rung = self._usable(sequence.sampling.quality or HIGH)

    def needs(self, sequence: SequenceState) -> Needs:
        """Drafts are verified only where they pay, so they need no room set aside."""
        length = len(sequence.tokens)
        return Needs(max(0, sequence.num_uncached - 1), length, length - 1, 2)

    def view(self, sequence: SequenceState) -> SequenceView:
        return sequence.view(self._max_width(sequence), self._prices_drafts and self.block_size > 1)

    def release(self, sequence: SequenceState) -> None:
        self.drafter.release(sequence)

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[StepWork]:
        usable = [d if d.rung == HIGH else replace(d, rung=self._usable(d.rung)) for d in decisions]
        return list(map(self._work, sequences, drafts_for(self.drafter, sequences, usable), usable))

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        sequence = work.sequence
        if work.rung is None:
            sequence.last_hidden = hidden[0]
            return StepResult([], len(work.span.tokens))
        known = work.logit_rows[0]
        drafts, forced = work.span.tokens[known + 1 :], self._num_forced(sequence)
        tolerance, exact = pace.TOLERANCES.get(work.rung), work.exact_drafts
        tokens: list[int] = []
        for draft in [*drafts, None]:
            position = len(sequence.tokens) + len(tokens)
            (sample,) = sampled.take(1, allowed_next(sequence))
            leniency = 0.0 if len(tokens) < forced else tolerance if len(tokens) >= exact else None
            tokens.append(_next_token(sequence, tokens, sample, draft, leniency))
            if sampled.logprobs:
                sequence.logprobs[position] = sampled.logprobs[-1].of(tokens[-1])
            if sequence.constraint:
                sequence.constraint.accept(tokens[-1])
            if tokens[-1] != draft or sequence.stops_at(tokens[-1]):
                break
        sequence.last_hidden = hidden[len(tokens) - 1]
        # The newest token has not been through the model yet, so it starts the next span.
        return StepResult(tokens, known + len(tokens), drafts[len(tokens) :])

    def _usable(self, rung: str) -> str:
        return clamp_rung(rung, floor=LOW) if self.has_ladder else HIGH

    def _work(self, sequence: SequenceState, draft: Draft, decision: Decision) -> StepWork:
        drafts = draft.tokens
        tokens, adapter = sequence.uncached + drafts, sequence.request.adapter
        span = Span.causal(tokens, sequence.pages, sequence.num_cached, adapter)
        rules, processors = draft_rows(sequence, drafts)
        inputs = SamplerInput(
            rules,
            self._banned,
            drafts=[*drafts, 0] if drafts and decision.rung != HIGH else (),
            logprobs=sequence.sampling.logprobs,
            processors=processors,
        )
        passes, num_drafts = (self._passes, len(drafts)) if decision.width else (1, None)
        rows = range(sequence.num_uncached - 1, len(span.tokens))
        return StepWork(
            sequence, span, rows, decision.rung, passes, num_drafts, inputs, draft.num_exact
        )

    def _block_size(self, sequence: SequenceState) -> int:
        limit = self.drafter.block_size
        return min(limit, sequence.sampling.block_size or limit)

    def _max_width(self, sequence: SequenceState) -> int:
        if sequence.last_hidden is None:
            return 0
        width = max(self._block_size(sequence), self._num_forced(sequence))
        return min(width, sequence.num_remaining - 1)

    def _num_forced(self, sequence: SequenceState) -> int:
        """How many drafts must be accepted, right or wrong, to end this 32-token window within a step cap."""
        return 0


def _next_token(
    sequence: SequenceState,
    written: Sequence[int],
    sample: SampledRow,
    draft: int | None,
    leniency: float | None,
) -> int:
    """Returns the model's sample, or the draft if it is at least `leniency` times as likely as the best."""
    if leniency is None or draft is None or draft == sample.token:
        return sample.token
    is_possible = sample.draft_gap > (_BANNED_GAP if sequence.sampling.alters_logits else -math.inf)
    is_likely = math.exp(sample.draft_gap) >= leniency and sample.draft_is_candidate
    if not is_possible or (leniency and (not is_likely or _repeats(sequence, [*written, draft]))):
        return sample.token
    # Leniency never applies if either token is a stop token, or one that only `high` may write.
    if any(sequence.stops_at(t) or sequence.is_strict(written, t) for t in (sample.token, draft)):
        return sample.token
    return draft


def _repeats(sequence: SequenceState, written: Sequence[int]) -> bool:
    """Whether the answer would end in three tokens that it already holds. Drafters favour such loops."""
    start = max(sequence.prompt_length, len(sequence.tokens) - _REPEAT_WINDOW)
    answer = [*sequence.tokens[start:], *written]
    return any(answer[at : at + 3] == answer[-3:] for at in range(len(answer) - 3))
