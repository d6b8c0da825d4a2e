"""Drafts with a second, smaller model, which has a KV cache and a prefix cache of its own."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.memory import CPU_LOGIT_ROWS
from mercury_engines.drafters.acceptance import AcceptanceRates, Proposal
from mercury_engines.drafters.pass_times import RETURN_RATE, PassTimes
from mercury_engines.errors import MercuryError
from mercury_engines.hooks import Decision
from mercury_engines.methods.method import StepWork
from mercury_engines.methods.pace import TOLERANCES
from mercury_engines.methods.speculative import Drafter, draft_rows
from mercury_engines.runner.logits import SampledPass
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.state.pages import PageAllocator
from mercury_engines.state.request import Limits
from mercury_engines.state.sequence import SequenceState

PREFILL_TOKENS = 512
"""The most prefill in one step. A longer prompt is drafted for once the draft model has caught up."""
_GUESS_CONFIDENCE = 0.3  # The draft model checks its own denoiser's guesses down to this chance.
_PAYBACK_STEPS = 16  # A prefill must pay for itself within this many steps.
_USUAL_CHANCE = 0.7


@dataclass
class _Shadow:
    """A sequence as the draft model sees it: the target's tokens, and then the drafts so far."""

    state: SequenceState
    num_final: int = 0
    hidden: dict[int, Tensor] = field(default_factory=dict)
    """By position, for the newest rows. The denoiser starts from the one before the last token."""


@dataclass
class DraftWork:
    """One sequence's drafts in one step. The draft model extends `proposal`."""

    sequence: SequenceState
    decision: Decision
    proposal: Proposal
    rival_gain: float = 0.0
    """The tokens that other drafts are expected to gain, which `proposal` must beat."""

    def chance_of(self, confidence: float, rates: AcceptanceRates) -> tuple[Hashable, float]:
        """Returns the kind of a draft model's token, and its chance of being accepted."""
        level, rung = int(10 * min(confidence, 0.999)), self.decision.rung
        kind = "model", level, self.sequence.sampling.temperature > 0, rung
        prior = 0.55 + 0.047 * level if rung in TOLERANCES else 0.33 + 0.07 * level
        return kind, rates.chance(kind, prior)

    @property
    def price(self) -> float:
        return self.decision.price(len(self.proposal.tokens))

    @property
    def room(self) -> int:
        tokens = self.proposal.tokens
        has_ended = tokens and self.sequence.stops_at(tokens[-1])
        return 0 if has_ended else self.decision.width - len(tokens)


class DraftModel:
    """Runs only when its tokens are expected to be worth its time, so a full batch pays nothing for it."""

    continues_drafts = True

    def __init__(
        self, backend: Backend, limits: Limits, denoiser: Drafter | None, target: Limits
    ) -> None:
        self.backend, self.limits, self.denoiser, self._target = backend, limits, denoiser, target
        num_pages = backend.kv_cache.num_pages
        self.allocator = PageAllocator(num_pages, backend.kv_cache.page_size, num_pages // 4)
        self._shadows: dict[SequenceState, _Shadow] = {}
        self._chance = _USUAL_CHANCE
        """The average chance of its draft tokens, which predicts that of the next."""
        self._pass_times, self._prefill_token_times = PassTimes(), PassTimes()

    def extend(self, works: Sequence[DraftWork], rates: AcceptanceRates) -> None:
        self._chance += RETURN_RATE * max(0.0, _USUAL_CHANCE - self._chance)
        self._pass_times.drift()
        self._prefill_token_times.drift()
        active = self._catch_up(self._worth_a_pass(works))
        while active:
            active = self._worth_a_pass(self._draft(active, rates))

    def release(self, sequence: SequenceState) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.allocator.release(shadow.state.pages)

    def release_all(self) -> None:
        for sequence in list(self._shadows):
            self.release(sequence)

    def head(self, hidden: Tensor) -> Tensor:
        """Returns `[rows, vocab]` logits over the target's vocabulary, which may be padded differently."""
        logits = self.backend.head(hidden)
        padding = self._target.vocab_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, padding), value=-math.inf) if padding else logits

    def _gain(self, work: DraftWork) -> float:
        return work.proposal.survival * self._chance - work.price

    def _worth_a_pass(self, works: Sequence[DraftWork]) -> list[DraftWork]:
        """Returns those that gain from another draft token, if together they gain more than it costs."""
        wanting = [work for work in works if work.room > 0 and self._gain(work) > 0]
        seconds = self._pass_times.expected(len(wanting))
        cost = seconds * works[0].decision.tokens_per_second if works else 0.0
        return wanting if sum(map(self._gain, wanting)) > cost else []

    def _catch_up(self, works: Sequence[DraftWork]) -> list[DraftWork]:
        """Rolls back rejected drafts and prefills what is missing. Returns the works that are then ready."""
        ready, chunks, budget = [], [], PREFILL_TOKENS
        for work in works:
            sequence = work.sequence
            end = len(sequence.tokens) + work.decision.width
            if end >= self.limits.max_model_len:
                continue
            state = self._synchronised(sequence, work.proposal.tokens)
            backlog = len(sequence.tokens) - 1 - state.num_cached
            cost = backlog * self._prefill_token_times.expected() * work.decision.tokens_per_second
            if cost > self._gain(work) * min(_PAYBACK_STEPS, sequence.num_remaining):
                continue
            if not self.allocator.grow(state.pages, end):
                self.release(sequence)
            elif backlog <= self.allocator.page_size:
                ready.append(work)
            elif size := min(backlog, budget):
                chunks.append((state, state.uncached[:size]))
                ready += [work] * (size == backlog)
                budget -= size
        if chunks:
            started = time.perf_counter()
            kv = self.backend.forward([self._span(*chunk) for chunk in chunks]).kv
            self._commit([(state, len(tokens), len(tokens)) for state, tokens in chunks], kv)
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
        self.allocator.publish(state.pages, final, shadow.num_final, state.num_cached, state.grid)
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
        state.pages = self.allocator.take_prefix(state.tokens, len(state.tokens) - 1, state.grid)
        state.num_cached = len(state.pages) * self.allocator.page_size
        return _Shadow(state, state.num_cached)

    def _draft(self, works: Sequence[DraftWork], rates: AcceptanceRates) -> list[DraftWork]:
        """Runs one forward pass, which drafts at least a token each. Returns the works that may go on."""
        started = time.perf_counter()
        shadows = [self._shadows[work.sequence] for work in works]
        guesses = self._guesses(works, shadows)
        batch = list(map(self._step_work, works, (shadow.state for shadow in shadows), guesses))
        activations = self.backend.forward([each.span for each in batch])
        outputs = SampledPass(self.backend, self.head, batch, activations).results(CPU_LOGIT_ROWS)
        open_works, kept = [], []
        for work, shadow, own, output in zip(works, shadows, guesses, outputs, strict=True):
            state, known = shadow.state, shadow.state.num_uncached
            if output is None:
                kept.append((state, 0, known + len(own)))
                continue
            states, sampled = output
            for at, guess in enumerate([*own, None]):
                shadow.hidden[len(state.tokens) - 1] = states[at]
                token = self._next_token(work, sampled, rates)
                if token is not None:
                    state.tokens.append(token)
                if token is None or token != guess or not work.room:
                    break
            open_works += [work] * (token is not None)
            kept.append((state, known + at, known + len(own)))
        self._commit(kept, activations.kv)
        self._pass_times.record(time.perf_counter() - started, len(works))
        return open_works

    def _guesses(self, works: Sequence[DraftWork], shadows: Sequence[_Shadow]) -> list[list[int]]:
        """Returns what the draft model's own denoiser expects it to write, for it to verify in one pass."""
        if self.denoiser is None:
            return [[] for _ in works]
        decisions = []
        for work, shadow in zip(works, shadows, strict=True):
            state = shadow.state
            state.last_hidden = shadow.hidden.get(state.num_cached - 1)
            # Any token that it has indexed may become a hint, and must then have an embedding.
            newest = max(state.tokens[min(state.ngrams.length, len(state.tokens) - 1) :])
            known = state.num_uncached == 1 and newest < self.limits.vocab_size
            width = min(work.room - 1, self.denoiser.block_size)
            can_guess = known and state.last_hidden is not None
            decisions.append(Decision(width if can_guess else 0, _GUESS_CONFIDENCE))
        return self.denoiser.draft([shadow.state for shadow in shadows], decisions)

    def _next_token(
        self, work: DraftWork, sampled: SamplerOutput, rates: AcceptanceRates
    ) -> int | None:
        """Takes the next sample, and adds its token if it is likely enough to pay."""
        constraint, proposal = work.sequence.constraint, work.proposal
        try:
            (sample,) = sampled.take(
                1, constraint.mask_after(proposal.tokens) if constraint else None
            )
        except MercuryError:  # The constraint allows no token after these drafts.
            return None
        kind, chance = work.chance_of(sample.confidence, rates)
        self._chance += (chance - self._chance) / 50
        if proposal.survival * chance < work.price:
            return None
        proposal.add(sample.token, kind, chance)
        return sample.token

    def _span(self, state: SequenceState, tokens: Sequence[int]) -> Span:
        known = [min(token, self.limits.vocab_size - 1) for token in tokens]
        return Span.causal(known, state.pages, state.num_cached)

    def _step_work(self, work: DraftWork, state: SequenceState, guesses: list[int]) -> StepWork:
        """Lays out a pass that checks `guesses`. Each row is sampled as the target will sample it."""
        span, drafts = self._span(state, state.uncached + guesses), work.proposal.tokens
        rules, processors = draft_rows(work.sequence, drafts + guesses, len(drafts))
        inputs = SamplerInput(rules, None, True, ["confidence"], processors=processors)
        rows = range(state.num_uncached - 1, len(span.tokens))
        return StepWork(state, span, rows, sampler_input=inputs)

    def _commit(self, parts: Sequence[tuple[SequenceState, int, int]], kv: Tensor) -> None:
        """Each part is a sequence, how many of its rows of `kv` to keep, and how many it has."""
        size, first, slots, rows = self.allocator.page_size, 0, list[int](), list[int]()
        for state, count, length in parts:
            keys = range(state.num_cached, state.num_cached + count)
            slots += (state.pages[key // size] * size + key % size for key in keys)
            rows += range(first, first + count)
            state.num_cached, first = keys.stop, first + length
        self.backend.kv_cache.commit(kv, slots, rows)
