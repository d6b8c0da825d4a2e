"""Decides which sequences hold pages, and how many of their tokens a step may prefill."""

import math
from bisect import insort
from collections.abc import Callable
from operator import attrgetter

from mercury_engines.denoise.method import Needs
from mercury_engines.runtime.pages import PageAllocator
from mercury_engines.runtime.sequence import SequenceState

_RANK = attrgetter("rank")


class Scheduler:
    """Both lists are kept in order of rank."""

    def __init__(
        self,
        allocator: PageAllocator,
        needs: Callable[[SequenceState], Needs],
        max_sequences: int,
        chunk_size: int,
        max_positions: int | None = None,
    ) -> None:
        self._needs = needs
        self.allocator = allocator
        self._max_sequences = max_sequences
        self._chunk_size = chunk_size
        self._max_positions = max_positions or math.inf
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
        while self.waiting and self._has_room() and self._admit(self.waiting[0]):
            insort(self.running, self.waiting.pop(0), key=_RANK)

        budget, room = self._chunk_size, self._max_positions
        ready: list[SequenceState] = []
        chunks: list[tuple[SequenceState, int]] = []
        for sequence in self.running:
            backlog, _, _, width = self._needs(sequence)
            room -= width
            if room < 0 and (ready or chunks):  # Canvases have grown since these were admitted.
                break
            if backlog <= budget:
                ready.append(sequence)
            elif budget:
                chunks.append((sequence, budget))
            budget = max(0, budget - backlog)
        return ready, chunks

    def affordable_width(self, sequence: SequenceState, width: int) -> int:
        """Narrow a block to the pages at hand: drafts are never worth a preemption."""
        self.allocator.grow(sequence.pages, len(sequence.tokens) + width)
        return min(width, len(sequence.pages) * self.allocator.page_size - len(sequence.tokens))

    def _has_room(self) -> bool:
        running = [self._needs(sequence) for sequence in self.running]
        return (
            len(running) < self._max_sequences
            and sum(needs.backlog for needs in running) < self._chunk_size
            and sum(needs.width for needs in running) < self._max_positions
        )

    def _admit(self, sequence: SequenceState) -> bool:
        _, reserve, reusable, _ = self._needs(sequence)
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

    def _preempt(self, sequence: SequenceState) -> None:
        self.remove(sequence)
        self.add(sequence.restarted())
        self.num_preemptions += 1
