"""The `verify` method: speculative decoding with the model's own drafter, whose drafts are repeatable.

They depend on nothing but the sequence. So a lower rung gives the same answer after a resume, and a request can
cap its steps.
"""

from collections.abc import Sequence
from dataclasses import replace

from mercury_engines.drafters.base import Draft
from mercury_engines.hooks import HIGH, Decision
from mercury_engines.methods import pace
from mercury_engines.methods.method import Needs
from mercury_engines.methods.speculative import SpeculativeDecoding
from mercury_engines.runner.work import StepWork, context_span
from mercury_engines.sample.draw import GREEDY
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sampling import CUSTOM, STEP_WINDOW
from mercury_engines.state.sequence import SequenceState


class Verify(SpeculativeDecoding):
    """Below `high` the width changes the answer, so there it depends on neither the load nor the free pages."""

    _prices_drafts = False

    def start(self, sequence: SequenceState) -> None:
        fewest = self._fewest_steps(sequence)
        pace.check_settings(sequence.sampling, "verify", self.drafter.settings, fewest)
        # A preset's step cap could be met only by forcing drafts through, so it is ignored here.
        sequence.rung = self._usable(pace.rung_of(replace(sequence.sampling, preset=None)))

    def needs(self, sequence: SequenceState) -> Needs:
        kept_back = 2 if _is_resuming(sequence) else 1
        length, block_size = len(sequence.tokens), self._block_size(sequence)
        drafts = 0 if sequence.rung == HIGH else min(block_size + 1, sequence.num_remaining - 1)
        backlog = max(0, sequence.num_uncached - kept_back)
        return Needs(backlog, length + drafts, length - kept_back, 2 + block_size)

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[StepWork]:
        fixed = [
            decision if s.rung == HIGH else Decision(self._max_width(s), rung=decision.rung)
            for s, decision in zip(sequences, decisions, strict=True)
        ]
        return super().open_blocks(sequences, fixed)

    def _work(self, sequence: SequenceState, draft: Draft, decision: Decision) -> StepWork:
        known = sequence.num_uncached - 1
        if not (_is_resuming(sequence) and known):
            return super()._work(sequence, draft, decision)
        # Recompute the hidden state that drafting starts from, so that a resume drafts the same block.
        span = context_span(sequence, len(sequence.tokens) - 1)
        inputs = SamplerInput([GREEDY], self._banned)
        return StepWork(sequence, span, [known - 1], sampler_input=inputs)

    def _fewest_steps(self, sequence: SequenceState) -> int:
        return -(-STEP_WINDOW // (1 + self._block_size(sequence))) * self._passes + self._passes - 1

    def _num_forced(self, sequence: SequenceState) -> int:
        if sequence.rung != CUSTOM:
            return 0
        cap = pace.step_cap(sequence.sampling, self._fewest_steps(sequence))
        if cap is None:
            return 0
        done = sequence.num_generated
        due = min((done // STEP_WINDOW + 1) * STEP_WINDOW, done + sequence.num_remaining)
        rounds = (-(-cap * due // STEP_WINDOW) - sequence.steps_by_quality.total()) // self._passes
        return min(-(-(due - done) // max(1, rounds)) - 1, self._block_size(sequence) + 1)


def _is_resuming(sequence: SequenceState) -> bool:
    return sequence.last_hidden is None and sequence.num_generated > 0
