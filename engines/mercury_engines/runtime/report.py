"""Tells the policy what a step cost and yielded."""

import time
from collections.abc import Mapping, Sequence

from mercury_engines.hooks import SequenceStep, StepReport
from mercury_engines.runner.work import StepWork
from mercury_engines.state.request import StepOutput
from mercury_engines.state.sequence import SequenceState


class StepMeter:
    """Measures a step from the moment that its batch has been drafted."""

    def __init__(self, batch: Sequence[StepWork], started: float) -> None:
        self._progress_before = [(work, work.sequence.progress) for work in batch]
        self._started, self._drafted = started, time.perf_counter()

    def report(
        self, outputs: Mapping[SequenceState, StepOutput], device_free_at: float = 0.0
    ) -> StepReport:
        """Covers the sequences that have an output. A pass that was queued counts from `device_free_at`."""
        done = [(work, old) for work, old in self._progress_before if work.sequence in outputs]
        drafting = [work for work, _ in done if work.drafts is not None]
        steps = [_share_of(work, old) for work, old in done]
        return StepReport(
            drafting_sequences=len(drafting),
            drafted=sum(work.drafts or 0 for work in drafting),
            accepted=sum(max(0, len(outputs[work.sequence].tokens) - 1) for work in drafting),
            prefill_tokens=sum(len(work.span.tokens) - len(work.logit_rows) for work, _ in done),
            positions=sum(len(work.span.tokens) for work, _ in done),
            keys=sum(work.span.num_cached for work, _ in done),
            draft_seconds=self._drafted - self._started,
            pass_seconds=time.perf_counter() - max(self._drafted, device_free_at),
            sequences=steps,
        )


def _share_of(work: StepWork, progress_before: float) -> SequenceStep:
    sequence, positions, rows = work.sequence, len(work.span.tokens), len(work.logit_rows)
    tokens = sequence.progress - progress_before
    return SequenceStep(sequence.request.id, work.rung, tokens, positions, rows)
