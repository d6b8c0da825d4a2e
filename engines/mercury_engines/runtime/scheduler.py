"""Decides which sequences hold KV cache pages, and how many of their tokens each step prefills."""

import math
from bisect import insort
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from mercury_engines.hooks import StepPolicy
from mercury_engines.methods.method import MethodOf, Needs
from mercury_engines.runtime.fair_share import giving_way, left_out
from mercury_engines.state.pages import PageAllocator
from mercury_engines.state.sequence import SequenceState

_RANK = attrgetter("rank")
# Beyond this many cached keys, prefill chunks shrink so that their attention scores do not grow.
_FULL_CHUNK_KEYS = 4096
# A request waits if a running one is about to prefill at least this many pages of their shared prefix.
_PAGES_WORTH_A_WAIT = 2
# After this many steps with enough memory, a step limit that was halved doubles again.
_RECOVERY_STEPS = 256


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits of a step."""

    max_sequences: int
    chunk_size: int
    max_positions: float = math.inf
    """The most positions in a forward pass, besides prefill."""
    max_span: int | None = None
    """The most positions of one sequence that the back end takes."""
    materialises_scores: bool = False
    """Attention needs memory for every pair of a query and a key."""
    max_adapters: int = 0


class Scheduled(NamedTuple):
    """The sequences that decode in a step, and the prefill chunks with their sizes."""

    ready: list[SequenceState]
    chunks: list[tuple[SequenceState, int]]


@dataclass
class _Step:
    """The budgets and contents of the step that is being scheduled."""

    budget: int
    """How many more prefill tokens the step can take."""
    room: float
    """How many more positions it can take besides prefill."""
    scores: float = math.inf
    """The maximum number of attention scores (queries times cached keys) in one sequence's chunk."""
    is_narrow: bool = False
    """If true, prefill also counts against `room`. This is set for background requests."""
    busy: Collection[SequenceState] = ()
    positions: int = 0
    prefilled: int = 0
    reserved: dict[SequenceState, int] = field(default_factory=dict)
    """Prefill tokens that are held back from `budget` until each of these short prompts is taken."""
    ready: list[SequenceState] = field(default_factory=list)
    chunks: list[tuple[SequenceState, int]] = field(default_factory=list)

    @property
    def has_room(self) -> bool:
        return not self.positions or (self.budget > 0 and self.room > 0)

    def narrow(self, positions: float) -> None:
        self.room, self.is_narrow = min(self.room, positions), True

    def take(self, sequence: SequenceState, needs: Needs, limit: float = math.inf) -> bool:
        """Adds a sequence, which may bring the step's total prefill up to `limit` tokens.

        Returns False if the step is full, as it can be after canvases have grown. The first sequence always
        fits.
        """
        self.budget += self.reserved.pop(sequence, 0)
        if sequence in self.busy:
            return True
        if self.positions and needs.width > self.room:
            return False
        self.room -= needs.width
        share = self.room if self.positions else max(self.room, needs.width)
        budget = int(min(self.budget, share)) if self.is_narrow else self.budget
        budget = int(min(budget, max(1, self.scores / max(1, sequence.num_cached))))
        budget = int(min(budget, max(0, limit - self.prefilled)))
        if needs.backlog <= budget:
            self.ready.append(sequence)
        elif budget:
            self.chunks.append((sequence, budget))
        prefill = min(needs.backlog, budget)
        self.budget -= prefill
        self.prefilled += prefill
        if self.is_narrow:
            self.room -= prefill
        self.positions += needs.width + prefill
        return True


class Scheduler:
    """Admits, preempts and chunks sequences. `waiting` and `running` are both sorted by rank."""

    def __init__(
        self,
        allocator: PageAllocator,
        method_of: MethodOf,
        config: SchedulerConfig,
    ) -> None:
        self.allocator, self.config = allocator, config
        self._method_of = method_of
        self._step_limit = math.inf
        """After running out of memory, this caps a step's prefill and, separately, its other positions."""
        self._last_positions = self._steps_since_shrink = 0
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.num_preemptions = 0

    def add(self, sequence: SequenceState) -> None:
        insort(self.waiting, sequence, key=_RANK)

    def find(self, request_id: str) -> SequenceState | None:
        return next((s for s in (*self.running, *self.waiting) if s.request.id == request_id), None)

    def remove(self, sequence: SequenceState) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.allocator.release(sequence.pages)
        sequence.pages = []
        self._method_of(sequence).release(sequence)

    def promote(self, sequence: SequenceState) -> None:
        sequence.rank = (-math.inf, *sequence.rank[1:])
        (self.running if sequence in self.running else self.waiting).sort(key=_RANK)

    def num_prefix_cached(self, sequence: SequenceState) -> int:
        """Returns how many of the sequence's tokens the prefix cache would supply now."""
        reusable = self._needs(sequence).reusable
        pages = self.allocator.take_prefix(sequence.tokens, reusable, sequence.grid)
        self.allocator.release(pages)
        return len(pages) * self.allocator.page_size

    def schedule(self, policy: StepPolicy, busy: Collection[SequenceState] = ()) -> Scheduled:
        """Sequences that are `busy` in a pass that is still running take no part."""
        for sequence in list(self.running):
            while sequence in self.running and not self.allocator.grow(
                sequence.pages, self._needs(sequence).reserve
            ):
                self._preempt(self.running[-1])
        # Admitting only what can start now lets later arrivals find this step's pages in the prefix cache.
        while self.waiting and not (first := self.waiting[0]).request.background:
            backlog = sum(self._needs(s).backlog for s in self.running if s.rank < first.rank)
            if backlog >= self.config.chunk_size or self._awaits_prefix(first):
                break
            if not self._start(first):
                break
        if self.waiting and (newcomer := left_out(self.waiting, self.running)):
            self._make_way_for(newcomer)

        self._steps_since_shrink += 1
        if self._steps_since_shrink % _RECOVERY_STEPS == 0:
            self._step_limit *= 2.0  # This is a float, so that it ends up at infinity.
        chunk = int(min(self.config.chunk_size, self._step_limit))
        scores = chunk * _FULL_CHUNK_KEYS if self.config.materialises_scores else math.inf
        step = _Step(chunk, min(self.config.max_positions, self._step_limit), scores, busy=busy)
        step.reserved = self._share_with_short_prompts(chunk // 2)
        step.budget -= sum(step.reserved.values())
        foreground = [s for s in self.running if not s.request.background]
        has_others = len(foreground) < len(self.running) + len(self.waiting)
        if all(self._take(step, s, policy) for s in foreground) and has_others:
            step.narrow(policy.spare_positions(step.positions))
            self._add_background(step)
        self._last_positions = step.positions
        return Scheduled(step.ready, step.chunks)

    def shrink(self) -> bool:
        """Caps steps at half of the last one. If they cannot shrink, lifts the cap and returns False."""
        can_shrink = self._step_limit > 1
        halved = max(1, min(self._step_limit, self._last_positions) // 2)
        self._step_limit = halved if can_shrink else math.inf
        self._steps_since_shrink = 0
        return can_shrink

    def _needs(self, sequence: SequenceState) -> Needs:
        return self._method_of(sequence).needs(sequence)

    def _take(self, step: _Step, sequence: SequenceState, policy: StepPolicy) -> bool:
        needs = self._needs(sequence)
        is_long = needs.backlog and len(sequence.tokens) > self.config.chunk_size
        limit = policy.prefill_limit(sequence.request.id) if is_long else math.inf
        return step.take(sequence, needs, limit)

    def _share_with_short_prompts(self, budget: int) -> dict[SequenceState, int]:
        """Shares `budget` among short prompts during a long prefill, so that their TTFT stays low.

        A prompt qualifies if it is much shorter and its priority is no worse. The shortest go first.
        """
        backlogs = {s: backlog for s in self._prefilling() if (backlog := self._needs(s).backlog)}
        long = next(
            (s for s, backlog in backlogs.items() if backlog > self.config.chunk_size), None
        )
        if long is None:
            return {}
        for sequence in self.waiting:
            if not sequence.request.background:
                if sequence.expected_backlog is None:
                    sequence.expected_backlog = len(sequence.tokens) - self.num_prefix_cached(
                        sequence
                    )
                backlogs[sequence] = sequence.expected_backlog
        has_room, shares, max_backlog = True, {}, min(backlogs[long] - 1, len(long.tokens) // 2)
        for sequence in sorted(backlogs, key=backlogs.__getitem__):
            if not budget or backlogs[sequence] > max_backlog:
                break
            if sequence.request.priority > long.request.priority:
                continue
            if sequence in self.running or (has_room := has_room and self._start(sequence)):
                shares[sequence] = min(budget, backlogs[sequence])
                budget -= shares[sequence]
        return shares

    def _add_background(self, step: _Step) -> None:
        """Admits only the background requests that take part in this step, so that no idle one holds pages."""
        if not all(step.take(s, self._needs(s)) for s in self.running if s.request.background):
            return
        while self.waiting and self.waiting[0].request.background and step.has_room:
            if len(self.running) >= self.config.max_sequences or not self._admit(self.waiting[0]):
                return
            insort(self.running, sequence := self.waiting.pop(0), key=_RANK)
            if not step.take(sequence, self._needs(sequence)):
                return

    def affordable_width(self, sequence: SequenceState, width: int) -> int:
        """Limits `width` to the pages that are available, since draft tokens are never worth a preemption."""
        self.allocator.grow(sequence.pages, len(sequence.tokens) + width)
        return min(width, len(sequence.pages) * self.allocator.page_size - len(sequence.tokens))

    def _prefilling(self) -> list[SequenceState]:
        foreground = (s for s in self.running if not s.request.background)
        return [s for s in foreground if s.num_cached < s.prompt_length]

    def _start(self, sequence: SequenceState) -> bool:
        """Starts a foreground request if there is room for it, preempting background requests if necessary."""
        foreground = [self._needs(s).width for s in self.running if not s.request.background]
        if (
            len(foreground) >= self.config.max_sequences
            or sum(foreground) >= self.config.max_positions
        ):
            return False
        while not (len(self.running) < self.config.max_sequences and self._admit(sequence)):
            if not (self.running and self.running[-1].request.background):
                return False
            self._preempt(self.running[-1])
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        return True

    def _make_way_for(self, newcomer: SequenceState) -> None:
        """Starts a request out of turn, if it is waiting behind a tenant that has more than its share."""
        pages = self.allocator.pages_for(self._needs(newcomer).reserve)
        while last := giving_way(
            newcomer, pages, self.running, len(self.running) >= self.config.max_sequences
        ):
            newcomer.has_had_way = True
            if self._start(newcomer):
                return
            if last in self.running:
                self._preempt(last)
        if newcomer.has_had_way:
            self._start(newcomer)

    def _admit(self, sequence: SequenceState) -> bool:
        _, reserve, reusable, _ = self._needs(sequence)
        if adapter := sequence.request.adapter:
            in_use = {s.request.adapter for s in self.running} - {None}
            if adapter not in in_use and len(in_use) >= self.config.max_adapters:
                return False
        pages = self.allocator.take_prefix(sequence.tokens, reusable, sequence.grid)
        num_cached = len(pages) * self.allocator.page_size
        # Keep a spare page for each running sequence, or the new one would soon be preempted.
        needed = self.allocator.pages_for(reserve) - len(pages) + len(self.running)
        if needed > self.allocator.num_available:
            self.allocator.release(pages)
            return False
        self.allocator.grow(pages, reserve)
        sequence.pages, sequence.num_cached = pages, num_cached
        if sequence.cached_prompt_tokens is None:
            sequence.cached_prompt_tokens = min(num_cached, sequence.prompt_length)
        return True

    def _awaits_prefix(self, sequence: SequenceState) -> bool:
        """Whether a running sequence is about to prefill the next pages of this sequence's prompt."""
        prefilling = self._prefilling()
        if not prefilling:
            return False
        end = self.num_prefix_cached(sequence) + _PAGES_WORTH_A_WAIT * self.allocator.page_size
        return end <= self._needs(sequence).reusable and any(
            other.num_cached < end <= self._needs(other).reusable
            and other.grid.salt == sequence.grid.salt
            and other.tokens[:end] == sequence.tokens[:end]
            for other in prefilling
        )

    def _preempt(self, sequence: SequenceState) -> None:
        self.remove(sequence)
        self.add(sequence.restarted())
        self.num_preemptions += 1
