"""The rung `instant` of a model with a draft model, which then writes the rest of an answer alone."""

import time
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from mercury_engines.drafters.draft_model import DraftModel
from mercury_engines.methods.speculative import SpeculativeDecoding
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.scheduler import Scheduler
from mercury_engines.sampling import INSTANT
from mercury_engines.state.request import EngineRequest, StepOutput
from mercury_engines.state.sequence import SequenceState

# While one loop has only background requests, its time counts this many times, so it gets about 8%.
_BACKGROUND_WEIGHT = 12.0


class DraftLoop(StepLoop):
    """Runs the draft model by itself. It shares the model's prefix cache with speculative decoding."""

    def __init__(self, model: DraftModel, target: StepLoop, max_sequences: int) -> None:
        super().__init__(
            model.backend,
            SpeculativeDecoding(model.denoiser),
            replace(target.limits, max_model_len=model.limits.max_model_len),
            target.model_fingerprint,
            max_sequences=max_sequences,
            chunk_size=target.scheduler.chunk_size,
            resume_fingerprint=target.resume_fingerprint,
        )
        self.model = model
        self.scheduler.allocator = model.allocator

    def _step(self) -> list[StepOutput]:
        # Speculative decoding can do without its pages, and these requests cannot.
        scheduler, allocator = self.scheduler, self.scheduler.allocator
        entering = sum(len(sequence.tokens) for sequence in scheduler.waiting[:1])
        if allocator.num_available < allocator.pages_for(entering) + 2 * len(scheduler.running) + 1:
            self.model.release_all()
        return super()._step()

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.head(hidden)

    def _reported(self, rung: str) -> str:
        return INSTANT


class Cascade(StepLoop):
    """A step loop that can hand a request over to its `draft` loop, which must be set before the first step.

    They take turns by time and not by step, so the small model takes many steps for each of the large one's.
    """

    draft: DraftLoop
    draft_share = 0.5
    """The share of time that the draft model gets while both have work."""
    _owed_to_draft = 0.0  # In seconds.

    @property
    def schedulers(self) -> Sequence[Scheduler]:
        return self.scheduler, self.draft.scheduler

    @property
    def is_alive(self) -> bool:
        return super().is_alive and self.draft.is_alive

    def require_intact(self) -> None:
        super().require_intact()
        self.draft.require_intact()

    def add(self, request: EngineRequest) -> SequenceState:
        sequence = super().add(request)
        is_instant = request.sampling.quality == INSTANT and self.can_hand_over(sequence)
        return self.hand_over(request.id) if is_instant else sequence

    def can_hand_over(self, sequence: SequenceState) -> bool:
        """The draft model has no adapters, and may have a shorter context or fewer padding tokens."""
        limits, predicted = self.draft.model.limits, sequence.sampling.prediction or ()
        is_known = max([*sequence.tokens, *predicted]) < limits.vocab_size
        fits = sequence.max_length <= limits.max_model_len
        return is_known and fits and sequence.request.adapter is None

    def hand_over(self, request_id: str) -> SequenceState:
        """Moves a request to the draft model for good. `can_hand_over` must hold."""
        sequence = self.scheduler.find(request_id)
        assert sequence is not None
        self.scheduler.remove(sequence)
        sampling = replace(sequence.sampling, quality=None, denoising_steps=None)
        moved = self.draft.add(
            replace(sequence.request, sampling=sampling, resume=sequence.record())
        )
        moved.cached_prompt_tokens = sequence.cached_prompt_tokens
        return moved

    def _step(self) -> list[StepOutput]:
        has_both = all(each.running or each.waiting for each in self.schedulers)
        if not has_both:
            self._owed_to_draft = 0.0
        is_drafts_turn = self.draft.busy and self._owed_to_draft >= 0
        scheduler = self.draft.scheduler if is_drafts_turn else self.scheduler
        is_live = not all(s.request.background for s in scheduler.running + scheduler.waiting)
        started = time.perf_counter()
        outputs = self.draft.step() if is_drafts_turn else super()._step()
        seconds = (time.perf_counter() - started) * (1.0 if is_live else _BACKGROUND_WEIGHT)
        self._owed_to_draft += has_both * seconds * (self.draft_share - is_drafts_turn)
        return outputs
