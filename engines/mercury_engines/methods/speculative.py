"""The `verify` method, which is speculative decoding. At `high`, it gives the model's autoregressive answer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.hooks import HIGH, Decision
from mercury_engines.methods import pace
from mercury_engines.methods.method import Needs, StepResult, StepWork, context_span
from mercury_engines.sample.constraints import allowed_next
from mercury_engines.sample.draw import GREEDY, RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sample.processors import LogitsProcessor, processors_for
from mercury_engines.sample.table import SampledRow
from mercury_engines.sampling import CUSTOM, LOW, STEP_WINDOW, clamp_rung
from mercury_engines.state.sequence import SequenceState

# Not even a step cap forces a draft that a logits processor put this far behind.
_BANNED_GAP = -60.0
_REPEAT_WINDOW = 256  # A loop is looked for in this many of the answer's newest tokens.


class Drafter(Protocol):
    """Proposes the draft tokens that speculative decoding verifies."""

    block_size: int
    """The number of draft tokens that it is designed for. It can produce one more."""
    full_passes: int
    """The forward passes of the full model that drafting takes."""
    settings: Sequence[str]  # The method-specific fields of `Sampling` that it honours.
    is_repeatable: bool = True
    """Its drafts depend only on the sequence, and not on timing or on other requests."""
    has_ladder: bool = True
    """Lower rungs may accept some of its drafts although the model would have written another token."""

    def num_exact(self, sequence: SequenceState) -> int:
        """Returns how many of the sequence's drafts, from the first, no rung may accept as near misses."""
        return 0

    def draft(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[list[int]]:
        """Returns each sequence's drafts. At rung `custom` they may be forced, so none is a stop token."""


class SpeculativeDecoding:
    """Drafts a block and verifies it in one forward pass. With no drafter, this is autoregressive decoding.

    At `high`, a draft token is accepted only if it equals the model's own sample at its position, so there is
    no rejection sampling. Lower rungs also accept drafts that are merely likely.
    """

    def __init__(self, drafter: Drafter | None, banned: int | None = None) -> None:
        self.has_ladder = drafter is not None and drafter.has_ladder
        self._is_repeatable = drafter is not None and drafter.is_repeatable
        self._drafter = drafter
        self._banned = banned
        self.block_size = 1 + (drafter.block_size if drafter else 0)
        self._passes = 1 + (drafter.full_passes if drafter else 0)

    def start(self, sequence: SequenceState) -> None:
        name = "verify" if self._is_repeatable else "autoregressive"
        settings = self._drafter.settings if self._drafter else ["block_size"]
        pace.check_settings(sequence.sampling, name, settings, self._fewest_steps(sequence))
        # A preset's step cap could be met only by forcing drafts through, so it is ignored here.
        sampling = replace(sequence.sampling, preset=None)
        asked = pace.rung_of(sampling) if self._is_repeatable else sampling.quality or HIGH
        sequence.rung = self._usable(asked)

    def needs(self, sequence: SequenceState) -> Needs:
        kept_back = 2 if self._is_resuming(sequence) else 1
        length, block_size = len(sequence.tokens), self._block_size(sequence)
        # Below `high` the width changes the answer, so it must not depend on how many pages are free.
        is_fixed = self._has_fixed_width(sequence)
        drafts = min(block_size + 1, sequence.num_remaining - 1) if is_fixed else 0
        backlog = max(0, sequence.num_uncached - kept_back)
        # Other drafts are verified only where they pay, so they need no room set aside.
        width = 2 + (block_size if self._is_repeatable else 0)
        return Needs(backlog, length + drafts, length - kept_back, width)

    def max_width(self, sequence: SequenceState) -> int:
        if sequence.last_hidden is None or self._drafter is None:
            return 0
        width = max(self._block_size(sequence), self._num_forced(sequence))
        return min(width, sequence.num_remaining - 1)

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[StepWork]:
        if self._drafter is None:
            return [self._work(sequence, [], Decision(0)) for sequence in sequences]
        decisions = list(map(self._adjusted, sequences, decisions))
        blocks = self._drafter.draft(sequences, decisions)
        return [self._work(*parts) for parts in zip(sequences, blocks, decisions, strict=True)]

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        sequence = work.sequence
        if work.rung is None:
            sequence.last_hidden = hidden[0]
            return StepResult([], len(work.span.tokens))
        known = work.logit_rows[0]
        drafts, forced = work.span.tokens[known + 1 :], self._num_forced(sequence)
        tolerance = pace.TOLERANCES.get(work.rung)
        exact = self._drafter.num_exact(sequence) if self._drafter and tolerance else 0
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

    def _has_fixed_width(self, sequence: SequenceState) -> bool:
        return self._is_repeatable and sequence.rung != HIGH

    def _adjusted(self, sequence: SequenceState, decision: Decision) -> Decision:
        if self._has_fixed_width(sequence):
            return Decision(self.max_width(sequence), rung=self._usable(decision.rung))
        is_usable = decision.rung == HIGH
        return decision if is_usable else replace(decision, rung=self._usable(decision.rung))

    def _work(self, sequence: SequenceState, drafts: list[int], decision: Decision) -> StepWork:
        known, end = sequence.num_uncached - 1, len(sequence.tokens)
        if self._is_resuming(sequence) and known:
            # Recompute the hidden state that drafting starts from, so that a resume drafts the same block.
            span, inputs = context_span(sequence, end - 1), SamplerInput([GREEDY], self._banned)
            return StepWork(sequence, span, [known - 1], sampler_input=inputs)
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
        rows = range(known, len(span.tokens))
        return StepWork(sequence, span, rows, decision.rung, passes, num_drafts, inputs)

    def _is_resuming(self, sequence: SequenceState) -> bool:
        lost_state = sequence.last_hidden is None and sequence.num_generated > 0
        return lost_state and self._is_repeatable

    def _block_size(self, sequence: SequenceState) -> int:
        limit = self._drafter.block_size if self._drafter else 0
        return min(limit, sequence.sampling.block_size or limit)

    def _fewest_steps(self, sequence: SequenceState) -> int:
        if not self._is_repeatable:
            return STEP_WINDOW
        return -(-STEP_WINDOW // (1 + self._block_size(sequence))) * self._passes + self._passes - 1

    def _num_forced(self, sequence: SequenceState) -> int:
        """How many drafts must be accepted, right or wrong, to end this 32-token window within the cap."""
        if sequence.rung != CUSTOM:
            return 0
        cap = pace.step_cap(sequence.sampling, self._fewest_steps(sequence))
        if cap is None:
            return 0
        done = sequence.num_generated
        due = min((done // STEP_WINDOW + 1) * STEP_WINDOW, done + sequence.num_remaining)
        rounds = (-(-cap * due // STEP_WINDOW) - sequence.steps_by_quality.total()) // self._passes
        return min(-(-(due - done) // max(1, rounds)) - 1, self._block_size(sequence) + 1)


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
