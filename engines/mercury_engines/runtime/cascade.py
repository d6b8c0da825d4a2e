"""The rung `instant` of a model with a draft model, which then writes the rest of an answer alone."""

import time
from dataclasses import replace

from mercury_engines.drafters.base import Drafter
from mercury_engines.hooks import FULL_WIDTH, StepPolicy
from mercury_engines.models.weights.adapters import Adapter
from mercury_engines.runtime.base import Loop
from mercury_engines.sampling import INSTANT
from mercury_engines.state.request import EngineRequest, StepOutput
from mercury_engines.state.sequence import SequenceState

# While one loop has only background requests, its time counts this many times, so it gets about 8%.
_BACKGROUND_WEIGHT = 12.0


class Cascade(Loop):
    """Hands requests over from the target's loop to the draft model's.

    They take turns by time and not by step, so the small model takes many steps for each of the large one's.
    """

    draft: Loop

    def __init__(self, target: Loop, draft: Loop, drafter: Drafter, draft_vocab_size: int) -> None:
        """`drafter` is the target's, which shares the KV cache and the prefix cache of `draft`."""
        self.backend, self.method, self.limits = target.backend, target.method, target.limits
        self.scheduler, self.draft = target.scheduler, draft
        self._target, self._drafter, self._draft_vocab_size = target, drafter, draft_vocab_size
        self._seconds_owed_to_draft = 0.0

    @property
    def is_alive(self) -> bool:
        return self._target.is_alive and self.draft.is_alive

    def adapter(self, name: str) -> Adapter:
        return self._target.adapter(name)

    def add(self, request: EngineRequest) -> SequenceState:
        self.require_unused(request.id)
        sequence = self._target.add(request)
        is_instant = request.sampling.quality == INSTANT and self.can_hand_over(sequence)
        return self.hand_over(sequence) if is_instant else sequence

    def can_hand_over(self, sequence: SequenceState) -> bool:
        """The draft model has no adapters, and may have a shorter context or fewer padding tokens."""
        predicted = sequence.sampling.prediction or ()
        is_known = max([*sequence.tokens, *predicted]) < self._draft_vocab_size
        fits = sequence.max_length <= self.draft.limits.max_model_len
        return is_known and fits and sequence.request.adapter is None

    def hand_over(self, sequence: SequenceState) -> SequenceState:
        """Moves a sequence to the draft model for good. `can_hand_over` must hold."""
        self.scheduler.remove(sequence)
        sampling = replace(sequence.sampling, quality=None, denoising_steps=None)
        request = replace(sequence.request, sampling=sampling, resume=sequence.record())
        moved = self.draft.add(request)
        moved.cached_prompt_tokens = sequence.cached_prompt_tokens
        return moved

    def step(self, policy: StepPolicy = FULL_WIDTH) -> list[StepOutput]:
        plan = policy.plan_cascade()
        for sequence in filter(None, map(self.scheduler.find, plan.hand_overs)):
            self.hand_over(sequence)
        has_both = self._target.busy and self.draft.busy
        if not has_both:
            self._seconds_owed_to_draft = 0.0
        is_drafts_turn = self.draft.busy and self._seconds_owed_to_draft >= 0
        loop, other = (self.draft, self._target) if is_drafts_turn else (self._target, self.draft)
        queued = loop.scheduler.running + loop.scheduler.waiting
        weight = _BACKGROUND_WEIGHT if all(s.request.background for s in queued) else 1.0
        if is_drafts_turn:
            self._make_room_for_draft()
        started = time.perf_counter()
        outputs = loop.step(plan.draft_policy if is_drafts_turn else policy)
        other.backend.require_intact()
        if has_both:
            share = plan.draft_share - 1 if is_drafts_turn else plan.draft_share
            self._seconds_owed_to_draft += weight * share * (time.perf_counter() - started)
        return outputs

    def _make_room_for_draft(self) -> None:
        """Speculative decoding can do without its pages, and the draft model's own requests cannot."""
        scheduler, allocator = self.draft.scheduler, self.draft.scheduler.allocator
        entering = sum(len(sequence.tokens) for sequence in scheduler.waiting[:1])
        if allocator.num_available < allocator.pages_for(entering) + 2 * len(scheduler.running) + 1:
            self._drafter.free_pages()
