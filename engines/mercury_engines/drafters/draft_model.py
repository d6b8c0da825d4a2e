"""Drafts with a second, smaller model, which has a KV cache and a prefix cache of its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.drafters.acceptance import ModelAcceptance, room_in
from mercury_engines.drafters.base import Draft, Drafter, DraftWork, LoadedModel, drafts_for
from mercury_engines.drafters.denoiser import DenoiserDrafter
from mercury_engines.drafters.pass_times import PassTimes
from mercury_engines.errors import MercuryError
from mercury_engines.hooks import Decision
from mercury_engines.runner.model_runner import ModelRunner
from mercury_engines.runner.work import StepWork
from mercury_engines.sample.inputs import SamplerInput, draft_rows
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.state.request import Limits
from mercury_engines.state.sequence import SequenceState

PREFILL_TOKENS = 512
"""The most prefill in one step. A longer prompt is drafted for once the draft model has caught up."""
_GUESS_CONFIDENCE = 0.3  # The draft model checks its own denoiser's guesses down to this chance.
_PAYBACK_STEPS = 16  # A prefill must pay for itself within this many steps.
_USUAL_CHANCE = 0.7
_SURER_THAN_A_MODEL = 0.75


@dataclass
class _Shadow:
    """A sequence as the draft model sees it: the target's tokens, and then the drafts so far."""

    state: SequenceState
    num_final: int = 0
    hidden: dict[int, Tensor] = field(default_factory=dict)
    """By position, for the newest rows. The denoiser starts from the one before the last token."""


class DraftModelDrafter(Drafter):
    """Runs only when its tokens are expected to be worth its time, so a full batch pays nothing for it."""

    def __init__(self, model: LoadedModel, own_drafter: Drafter | None, target: Limits) -> None:
        """`own_drafter` drafts for the draft model in its turn."""
        self._backend, self._limits, self._allocator = model.backend, model.limits, model.allocator
        self._own_drafter, self._target = own_drafter, target
        self._runner = ModelRunner(model.backend, target.vocab_size)
        self._shadows: dict[SequenceState, _Shadow] = {}
        self._acceptance = ModelAcceptance(_USUAL_CHANCE)
        self._pass_times, self._prefill_token_times = PassTimes(), PassTimes()

    @classmethod
    def for_model(cls, loaded: LoadedModel) -> Drafter | None:
        small = loaded.draft_model
        return cls(small, DenoiserDrafter.for_model(small), loaded.limits) if small else None

    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        """Goes on from where the other drafts become less sure than its own."""
        works = [work._replace(draft=_sure_start(work.draft)) for work in works]
        self._acceptance.begin(works)
        self._pass_times.drift()
        self._prefill_token_times.drift()
        active = self._catch_up(self._worth_a_pass(works))
        while active:
            active = self._worth_a_pass(self._extend(active))
        return [work.draft for work in works]

    def release(self, sequence: SequenceState) -> None:
        self._acceptance.release(sequence)
        self._drop_shadow(sequence)

    def free_pages(self) -> None:
        for sequence in list(self._shadows):
            self._drop_shadow(sequence)

    def _drop_shadow(self, sequence: SequenceState) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._allocator.release(shadow.state.pages)

    def _gain(self, work: DraftWork) -> float:
        price = work.decision.price(len(work.draft.tokens))
        return work.draft.survival * self._acceptance.average - price

    def _worth_a_pass(self, works: Sequence[DraftWork]) -> list[DraftWork]:
        """Returns those that gain from another draft token, if together they gain more than it costs."""
        wanting = [work for work in works if room_in(work) > 0 and self._gain(work) > 0]
        seconds = self._pass_times.expected(len(wanting))
        cost = seconds * works[0].decision.tokens_per_second if works else 0.0
        return wanting if sum(map(self._gain, wanting)) > cost else []

    def _catch_up(self, works: Sequence[DraftWork]) -> list[DraftWork]:
        """Rolls back rejected drafts and prefills what is missing. Returns the works that are then ready."""
        ready, chunks, budget = [], {}, PREFILL_TOKENS
        for work in works:
            sequence = work.sequence
            end = len(sequence.tokens) + work.decision.width
            if end >= self._limits.max_model_len:
                continue
            state = self._synchronised(sequence, work.draft.tokens)
            backlog = len(sequence.tokens) - 1 - state.num_cached
            cost = backlog * self._prefill_token_times.expected() * work.decision.tokens_per_second
            if cost > self._gain(work) * min(_PAYBACK_STEPS, sequence.num_remaining):
                continue
            if not self._allocator.grow(state.pages, end):
                self._drop_shadow(sequence)
            elif backlog <= self._allocator.page_size:
                ready.append(work)
            elif size := min(backlog, budget):
                chunks[state] = self._span(state, state.uncached[:size])
                budget -= size
                if size == backlog:
                    ready.append(work)
        if chunks:
            started, spans = time.perf_counter(), list(chunks.values())
            kv = self._backend.forward(spans).kv
            self._runner.commit(spans, kv, [range(len(span.tokens)) for span in spans])
            for state, span in chunks.items():
                state.num_cached += len(span.tokens)
            seconds = time.perf_counter() - started
            self._prefill_token_times.record(seconds / (PREFILL_TOKENS - budget))
        return ready

    def _synchronised(self, sequence: SequenceState, drafts: Sequence[int]) -> SequenceState:
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = self._shadows[sequence] = self._new_shadow(sequence)
        state, final = shadow.state, sequence.tokens
        same, limit = shadow.num_final, min(state.num_cached, len(final) - 1)
        while same < limit and state.tokens[same] == final[same]:
            same += 1
        state.tokens[shadow.num_final :] = [*final[shadow.num_final :], *drafts]
        state.num_cached = min(same, limit)
        state.ngrams.rewind(state.tokens, same)
        # Only final tokens are published, since a page of drafts may yet be overwritten.
        self._allocator.publish(state.pages, final, shadow.num_final, state.num_cached, state.grid)
        shadow.num_final = state.num_cached
        shadow.hidden = {at: row for at, row in shadow.hidden.items() if at == same - 1}
        return state

    def _new_shadow(self, sequence: SequenceState) -> _Shadow:
        sampling = replace(sequence.sampling, seed=sequence.seed, prediction=None)
        request = replace(
            sequence.request, sampling=sampling, make_constraint=None, resume=None, adapter=None
        )
        state = SequenceState(request, self._target, "", 0)
        state.tokens, state.grid = list(sequence.tokens), replace(sequence.grid, adapter="")
        state.pages = self._allocator.take_prefix(state.tokens, len(state.tokens) - 1, state.grid)
        state.num_cached = len(state.pages) * self._allocator.page_size
        return _Shadow(state, state.num_cached)

    def _extend(self, works: Sequence[DraftWork]) -> list[DraftWork]:
        """Runs one forward pass, which drafts at least a token each. Returns the works that may go on."""
        started = time.perf_counter()
        shadows = [self._shadows[work.sequence] for work in works]
        guesses = self._guesses(works, shadows)
        batch = list(map(self._step_work, works, (shadow.state for shadow in shadows), guesses))
        forward, open_works, kept = self._runner.forward(batch), [], list[range]()
        for work, shadow, own, output in zip(
            works, shadows, guesses, forward.results(), strict=True
        ):
            state, known = shadow.state, shadow.state.num_uncached
            if output is None:
                kept.append(range(0))
                continue
            states, sampled = output
            for at, guess in enumerate([*own, None]):
                shadow.hidden[len(state.tokens) - 1] = states[at]
                token = self._next_token(work, sampled)
                if token is not None:
                    state.tokens.append(token)
                if token is None or token != guess or not room_in(work):
                    break
            if token is not None:
                open_works.append(work)
            kept.append(range(known + at))
            state.num_cached += known + at
        self._runner.commit((each.span for each in batch), forward.kv, kept)
        self._pass_times.record(time.perf_counter() - started, len(works))
        return open_works

    def _guesses(self, works: Sequence[DraftWork], shadows: Sequence[_Shadow]) -> list[list[int]]:
        """Returns what the draft model's own drafter expects it to write, for it to verify in one pass."""
        if self._own_drafter is None:
            return [[] for _ in works]
        decisions = []
        for work, shadow in zip(works, shadows, strict=True):
            state = shadow.state
            state.last_hidden = shadow.hidden.get(state.num_cached - 1)
            # Any token that it has indexed may become a hint, and must then have an embedding.
            newest = max(state.tokens[min(state.ngrams.length, len(state.tokens) - 1) :])
            known = state.num_uncached == 1 and newest < self._limits.vocab_size
            width = min(room_in(work) - 1, self._own_drafter.block_size)
            can_guess = known and state.last_hidden is not None
            decisions.append(Decision(width if can_guess else 0, _GUESS_CONFIDENCE))
        states = [shadow.state for shadow in shadows]
        return [draft.tokens for draft in drafts_for(self._own_drafter, states, decisions)]

    def _next_token(self, work: DraftWork, sampled: SamplerOutput) -> int | None:
        """Takes the next sample, and adds its token if it is likely enough to pay."""
        constraint = work.sequence.constraint
        try:
            allowed = constraint.mask_after(work.draft.tokens) if constraint else None
            (sample,) = sampled.take(1, allowed)
        except MercuryError:  # The constraint allows no token after these drafts.
            return None
        pays = self._acceptance.extend(work, sample.token, sample.confidence)
        return sample.token if pays else None

    def _span(self, state: SequenceState, tokens: Sequence[int]) -> Span:
        known = [min(token, self._limits.vocab_size - 1) for token in tokens]
        return Span.causal(known, state.pages, state.num_cached)

    def _step_work(self, work: DraftWork, state: SequenceState, guesses: list[int]) -> StepWork:
        """Lays out a pass that checks `guesses`. Each row is sampled as the target will sample it."""
        span, drafts = self._span(state, state.uncached + guesses), work.draft.tokens
        rules, processors = draft_rows(work.sequence, drafts + guesses, len(drafts))
        inputs = SamplerInput(rules, None, True, ["confidence"], processors=processors)
        rows = range(state.num_uncached - 1, len(span.tokens))
        return StepWork(state, span, rows, sampler_input=inputs)


def _sure_start(draft: Draft) -> Draft:
    steps = pairwise([1.0, *draft.survivals])
    are_sure = (survival >= _SURER_THAN_A_MODEL * before for before, survival in steps)
    return draft.exact_start(sum(takewhile(bool, are_sure)))
