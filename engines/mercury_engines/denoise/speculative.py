"""Draft a block, then keep what the model agrees with: at `high`, its own answer in fewer passes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.denoise import pace
from mercury_engines.denoise.constraints import allowed_next
from mercury_engines.denoise.logits_processors import processor_for
from mercury_engines.denoise.method import Advance, Needs, Work, context_span
from mercury_engines.denoise.sampler import GREEDY, Rule
from mercury_engines.denoise.sampler_output import SampledRow, SamplerInput, SamplerOutput
from mercury_engines.hooks import HIGH, Decision
from mercury_engines.sampling import CUSTOM, STEP_WINDOW
from mercury_engines.state.sequence import SequenceState

_STEERED_AWAY = -60.0  # Not even a step cap forces a draft that a bias has put this far behind.


class Drafter(Protocol):
    block_size: int
    """How many drafts it is made for. It can stretch to one more."""
    full_passes: int
    """Passes of the full model that drafting takes."""
    settings: Sequence[str]

    def draft(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[list[int]]:
        """Each sequence's drafts. At rung `custom` none is a stop token, since they may be forced."""


class SpeculativeDecoding:
    """Without a drafter every width is 0, and this is plain autoregressive decoding."""

    def __init__(self, drafter: Drafter | None, banned: int | None = None) -> None:
        self._drafter = drafter
        self._banned = banned
        self.block_size = 1 + (drafter.block_size if drafter else 0)
        self._passes = 1 + (drafter.full_passes if drafter else 0)

    def start(self, sequence: SequenceState) -> None:
        name, settings = (
            ("verify", self._drafter.settings)
            if self._drafter
            else ("autoregressive", ["block_size"])
        )
        pace.check_settings(sequence.sampling, name, settings, self._fewest_steps(sequence))
        # A preset's cap could be kept only by forcing drafts through, so it has none here.
        sequence.rung = (
            pace.rung_of(replace(sequence.sampling, preset=None)) if self._drafter else HIGH
        )

    def needs(self, sequence: SequenceState) -> Needs:
        kept_back = 2 if self._is_resuming(sequence) else 1
        # Below `high` the width changes the answer, so it must not depend on the pages to spare.
        drafts = (
            0
            if sequence.rung == HIGH
            else min(self._block_size(sequence) + 1, sequence.num_remaining - 1)
        )
        return Needs(
            max(0, sequence.num_uncached - kept_back),
            len(sequence.tokens) + drafts,
            len(sequence.tokens) - kept_back,
            self._block_size(sequence) + 2,
        )

    def max_width(self, sequence: SequenceState, rung: str) -> int:
        if sequence.last_hidden is None or self._drafter is None:
            return 0
        stretches = rung in pace.LADDER and sequence.sampling.block_size is None
        width = self._block_size(sequence) + (pace.LADDER[rung].extra_drafts if stretches else 0)
        return min(max(width, self._num_forced(sequence)), sequence.num_remaining - 1)

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[Work]:
        if self._drafter is None:
            return [self._work(sequence, [], Decision(0)) for sequence in sequences]
        decisions = [
            d if s.rung == HIGH else replace(d, width=self.max_width(s, d.rung), min_confidence=0.0)
            for s, d in zip(sequences, decisions, strict=True)
        ]
        blocks = self._drafter.draft(sequences, decisions)
        return [self._work(*parts) for parts in zip(sequences, blocks, decisions, strict=True)]

    def update(self, work: Work, hidden: Tensor, picks: SamplerOutput) -> Advance:
        sequence = work.sequence
        if work.rung is None:
            sequence.last_hidden = hidden[0].clone()
            return Advance([], len(work.span.tokens))
        known = work.read[0]
        drafts, forced = work.span.tokens[known + 1 :], self._num_forced(sequence)
        rung = pace.LADDER.get(work.rung)
        tokens: list[int] = []
        for draft in [*drafts, None]:
            position = len(sequence.tokens) + len(tokens)
            (pick,) = picks.take(1, allowed_next(sequence))
            if (tokens or sequence.num_generated) and _may_stop(sequence, tokens, pick, rung):
                tokens.append(int(pick.stop))
            else:
                leniency = 0.0 if len(tokens) < forced else rung.tolerance if rung else None
                tokens.append(_next(sequence, tokens, pick, draft, leniency))
            if picks.odds:
                sequence.logprobs[position] = picks.odds[-1].of(tokens[-1])
            if sequence.constraint:
                sequence.constraint.accept(tokens[-1])
            if tokens[-1] != draft or sequence.stops_at(tokens[-1]):
                break
        sequence.last_hidden = hidden[len(tokens) - 1].clone()
        # The newest token has not been through the model yet: it leads the next span.
        return Advance(tokens, known + len(tokens), drafts[len(tokens) :])

    def _work(self, sequence: SequenceState, drafts: list[int], decision: Decision) -> Work:
        known, end = sequence.num_uncached - 1, len(sequence.tokens)
        if self._is_resuming(sequence) and known:
            # Recover the state that the next block is drafted from, so that it is the same block.
            span = context_span(sequence, end - 1)
            return Work(sequence, span, [known - 1], ask=SamplerInput([GREEDY], self._banned))
        tokens, adapter = sequence.uncached + drafts, sequence.request.adapter
        span = Span.causal(tokens, sequence.pages, sequence.num_cached, adapter)
        rules = [Rule.at(sequence.sampling, sequence.seed, end + i) for i in range(len(drafts) + 1)]
        tried, rung = decision.width > 0, pace.LADDER.get(decision.rung)
        stops = sequence.stops if rung and rung.stop_tolerance else ()
        return Work(
            sequence,
            span,
            range(known, len(span.tokens)),
            decision.rung,
            self._passes if tried else 1,
            len(drafts) if tried else None,
            SamplerInput(
                rules,
                self._banned,
                drafts=() if decision.rung == HIGH else [*drafts, 0],
                stops=stops,
                logprobs=sequence.sampling.logprobs,
                # A row is read only if all the drafts before it were kept.
                processors=[
                    row
                    for i in range(len(rules))
                    for row in processor_for(sequence, end, drafts[:i], [end + i])
                ],
            ),
        )

    def _is_resuming(self, sequence: SequenceState) -> bool:
        return (
            self._drafter is not None
            and sequence.last_hidden is None
            and sequence.num_generated > 0
        )

    def _block_size(self, sequence: SequenceState) -> int:
        most = self._drafter.block_size if self._drafter else 0
        return min(most, sequence.sampling.block_size or most)

    def _fewest_steps(self, sequence: SequenceState) -> int:
        return -(-STEP_WINDOW // (1 + self._block_size(sequence))) * self._passes + self._passes - 1

    def _num_forced(self, sequence: SequenceState) -> int:
        """Drafts that must be kept, right or wrong, for the next 32 tokens to come within the cap."""
        cap = (
            pace.step_cap(sequence.sampling, self._fewest_steps(sequence))
            if sequence.rung == CUSTOM
            else None
        )
        if cap is None:
            return 0
        done = sequence.num_generated
        due = min((done // STEP_WINDOW + 1) * STEP_WINDOW, done + sequence.num_remaining)
        rounds = (-(-cap * due // STEP_WINDOW) - sequence.steps_by_quality.total()) // self._passes
        return min(-(-(due - done) // max(1, rounds)) - 1, self._block_size(sequence) + 1)


def _next(
    sequence: SequenceState,
    written: Sequence[int],
    pick: SampledRow,
    draft: int | None,
    leniency: float | None,
) -> int:
    """The model's own draw, or the draft if it is at least `leniency` times as likely as the best."""
    if leniency is None or draft is None or draft == pick.token:
        return pick.token
    # No draft may end an answer, and none overrules the model when it does.
    if any(sequence.stops_at(t) or sequence.is_strict(written, t) for t in (pick.token, draft)):
        return pick.token
    is_possible = pick.draft_gap > (_STEERED_AWAY if sequence.sampling.steers else -math.inf)
    is_likely = math.exp(pick.draft_gap) >= leniency and pick.draft_is_candidate
    return draft if is_possible and (leniency == 0 or is_likely) else pick.token


def _may_stop(
    sequence: SequenceState, written: Sequence[int], pick: SampledRow, rung: pace.Rung | None
) -> bool:
    if rung is None or rung.stop_tolerance is None or not sequence.stops:
        return False
    is_likely = math.exp(pick.stop_gap) >= rung.stop_tolerance
    return is_likely and not sequence.is_strict(written, pick.token)
