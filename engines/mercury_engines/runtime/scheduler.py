"""Decides which sequences hold pages, and how many of their tokens a step may prefill."""

import math
from bisect import insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from mercury_engines.denoise.method import Needs
from mercury_engines.runtime.pages import PageAllocator
from mercury_engines.state.sequence import SequenceState

_RANK = attrgetter("rank")
_FULL_CHUNK_KEYS = (
    4096  # After more cached keys than this, a chunk narrows to keep its scores as few.
)
_PAGES_WORTH_A_WAIT = 2
_CALM_STEPS = 256  # After so many with enough memory, a step that was halved doubles again.


@dataclass
class _Step:
    """A step that is being filled."""

    budget: int
    """Prefill tokens that it can still take."""
    room: float
    """And other positions."""
    scores: float = math.inf
    """The most pairs of a query and a cached key in one sequence's chunk."""
    is_narrow: bool = False
    """Prefill then counts against `room` too."""
    positions: int = 0
    prefilled: int = 0
    reserved: dict[SequenceState, int] = field(default_factory=dict)
    """Prefill tokens that are kept out of the budget, for a short prompt's turn."""
    ready: list[SequenceState] = field(default_factory=list)
    chunks: list[tuple[SequenceState, int]] = field(default_factory=list)

    @property
    def has_room(self) -> bool:
        return not self.positions or (self.budget > 0 and self.room > 0)

    def narrow(self, positions: float) -> None:
        self.room, self.is_narrow = min(self.room, positions), True

    def take(self, sequence: SequenceState, needs: Needs, limit: float = math.inf) -> bool:
        """False once it is full, as when canvases have grown. The first sequence always fits.

        The sequence may take the step's prefill up to `limit` tokens.
        """
        self.budget += self.reserved.pop(sequence, 0)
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
        read = min(needs.backlog, budget)
        self.budget -= read
        self.prefilled += read
        self.room -= read * self.is_narrow
        self.positions += needs.width + read
        return True


class Scheduler:
    """Both lists are kept in order of rank."""

    def __init__(
        self,
        allocator: PageAllocator,
        needs: Callable[[SequenceState], Needs],
        max_sequences: int,
        chunk_size: int,
        max_positions: int | None = None,
        holds_scores: bool = False,
        max_adapters: int = 0,
    ) -> None:
        self._keys = _FULL_CHUNK_KEYS if holds_scores else math.inf
        self._max_adapters = max_adapters
        self._limit = math.inf
        """On a step's prefill, and on its other positions, since memory ran out."""
        self._last_positions = self._calm_steps = 0
        self._needs = needs
        self.allocator = allocator
        self._max_sequences = max_sequences
        self.chunk_size = chunk_size
        self._max_positions = max_positions or math.inf
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.num_preemptions = 0
        self.spare_positions: Callable[[int], float] = lambda taken: math.inf
        """How many positions background work may add to a step in which the others have `taken` so many."""
        self.prefill_limit: Callable[[str], float] = lambda request_id: math.inf
        """How many tokens a step may prefill if this request, whose prompt is long, is to have a part."""

    def add(self, sequence: SequenceState) -> None:
        insort(self.waiting, sequence, key=_RANK)

    def find(self, request_id: str) -> SequenceState | None:
        return next((s for s in (*self.running, *self.waiting) if s.request.id == request_id), None)

    def remove(self, sequence: SequenceState) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.allocator.release(sequence.pages)
        sequence.pages = []

    def promote(self, sequence: SequenceState) -> None:
        sequence.rank = (-math.inf, *sequence.rank[1:])
        (self.running if sequence in self.running else self.waiting).sort(key=_RANK)

    def num_reusable(self, sequence: SequenceState) -> int:
        """How many tokens the prefix cache would supply now."""
        pages = self.allocator.take_prefix(
            sequence.tokens, self._needs(sequence).reusable, sequence.grid
        )
        self.allocator.release(pages)
        return len(pages) * self.allocator.page_size

    def schedule(self) -> tuple[list[SequenceState], list[tuple[SequenceState, int]]]:
        """The sequences that take a step, and those that only prefill, each with how many tokens."""
        for sequence in list(self.running):
            while sequence in self.running and not self.allocator.grow(
                sequence.pages, self._needs(sequence).reserve
            ):
                self._preempt(self.running[-1])
        # Admitting only what can start now lets later arrivals find this step's pages in the cache.
        while self.waiting and not (first := self.waiting[0]).request.background:
            ahead = (s for s in self.running if s.rank < first.rank)
            if self._backlog(ahead) >= self.chunk_size or self._is_being_read(first):
                break
            if not self._start(first):
                break

        self._calm_steps += 1
        if self._calm_steps % _CALM_STEPS == 0:
            self._limit *= 2.0  # A float, so that it ends at infinity.
        chunk = int(min(self.chunk_size, self._limit))
        step = _Step(chunk, min(self._max_positions, self._limit), chunk * self._keys)
        step.reserved = self._share_with_short_prompts(chunk // 2)
        step.budget -= sum(step.reserved.values())
        live = [s for s in self.running if not s.request.background]
        has_others = len(live) < len(self.running) + len(self.waiting)
        if all(self._take(step, s) for s in live) and has_others:
            self._add_background(step)
        self._last_positions = step.positions
        return step.ready, step.chunks

    def shrink(self) -> bool:
        """Halve the last step. False if it was the smallest there is, which then lifts the limit."""
        can_shrink = self._limit > 1
        self._limit = (
            max(1, min(self._limit, self._last_positions) // 2) if can_shrink else math.inf
        )
        self._calm_steps = 0
        return can_shrink

    def _take(self, step: _Step, sequence: SequenceState) -> bool:
        needs = self._needs(sequence)
        is_long = needs.backlog and len(sequence.tokens) > self.chunk_size
        limit = self.prefill_limit(sequence.request.id) if is_long else math.inf
        return step.take(sequence, needs, limit)

    def _share_with_short_prompts(self, budget: int) -> dict[SequenceState, int]:
        """While a long prompt is read, much shorter ones of its priority get `budget`, shortest first."""
        backlogs = {
            s: backlog
            for s in self.running
            if s.num_cached < s.prompt_length and not s.request.background
            if (backlog := self._needs(s).backlog)
        }
        long = next((s for s, backlog in backlogs.items() if backlog > self.chunk_size), None)
        if long is None:
            return {}
        for sequence in self.waiting:
            if not sequence.request.background:
                if sequence.expected_backlog is None:
                    sequence.expected_backlog = len(sequence.tokens) - self.num_reusable(sequence)
                backlogs[sequence] = sequence.expected_backlog
        has_room, shares, most = True, {}, min(backlogs[long] - 1, len(long.tokens) // 2)
        for sequence in sorted(backlogs, key=backlogs.__getitem__):
            if not budget or backlogs[sequence] > most:
                break
            if sequence.request.priority > long.request.priority:
                continue
            if sequence in self.running or (has_room := has_room and self._start(sequence)):
                shares[sequence] = min(budget, backlogs[sequence])
                budget -= shares[sequence]
        return shares

    def _add_background(self, step: _Step) -> None:
        """Only as many are admitted as take part, so that no idle one holds pages."""
        step.narrow(self.spare_positions(step.positions))
        if not all(step.take(s, self._needs(s)) for s in self.running if s.request.background):
            return
        while self.waiting and self.waiting[0].request.background and step.has_room:
            if len(self.running) >= self._max_sequences or not self._admit(self.waiting[0]):
                return
            insort(self.running, sequence := self.waiting.pop(0), key=_RANK)
            if not step.take(sequence, self._needs(sequence)):
                return

    def affordable_width(self, sequence: SequenceState, width: int) -> int:
        """Narrow a block to the pages at hand: drafts are never worth a preemption."""
        self.allocator.grow(sequence.pages, len(sequence.tokens) + width)
        return min(width, len(sequence.pages) * self.allocator.page_size - len(sequence.tokens))

    def _backlog(self, sequences: Iterable[SequenceState]) -> int:
        return sum(self._needs(sequence).backlog for sequence in sequences)

    def _start(self, sequence: SequenceState) -> bool:
        """Move a live request into the batch, if there is room or background work can make it."""
        live = [self._needs(s).width for s in self.running if not s.request.background]
        if len(live) >= self._max_sequences or sum(live) >= self._max_positions:
            return False
        while not (len(self.running) < self._max_sequences and self._admit(sequence)):
            if not (self.running and self.running[-1].request.background):
                return False
            self._preempt(self.running[-1])
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        return True

    def _admit(self, sequence: SequenceState) -> bool:
        _, reserve, reusable, _ = self._needs(sequence)
        if adapter := sequence.request.adapter:
            in_use = {s.request.adapter for s in self.running} - {None}
            if adapter not in in_use and len(in_use) >= self._max_adapters:
                return False
        pages = self.allocator.take_prefix(sequence.tokens, reusable, sequence.grid)
        num_cached = len(pages) * self.allocator.page_size
        # A spare page for each running sequence, or the newcomer would soon be preempted again.
        needed = self.allocator.pages_for(reserve) - len(pages) + len(self.running)
        if needed > self.allocator.num_available:
            self.allocator.release(pages)
            return False
        self.allocator.grow(pages, reserve)
        sequence.pages, sequence.num_cached = pages, num_cached
        if sequence.cached_prompt_tokens is None:
            sequence.cached_prompt_tokens = min(num_cached, sequence.prompt_length)
        return True

    def _is_being_read(self, sequence: SequenceState) -> bool:
        """Whether a running sequence is about to cache the next pages of this one's prompt."""
        readers = [
            s for s in self.running if s.num_cached < s.prompt_length and not s.request.background
        ]
        if not readers:
            return False
        end = self.num_reusable(sequence) + _PAGES_WORTH_A_WAIT * self.allocator.page_size
        return end <= self._needs(sequence).reusable and any(
            other.num_cached < end <= self._needs(other).reusable
            and other.grid.salt == sequence.grid.salt
            and other.tokens[:end] == sequence.tokens[:end]
            for other in readers
        )

    def _preempt(self, sequence: SequenceState) -> None:
        self.remove(sequence)
        self.add(sequence.restarted())
        self.num_preemptions += 1
