"""Decides which sequences hold pages, and how many of their tokens a step may prefill."""

from bisect import insort
from operator import attrgetter

from mercury_engines.runtime.pages import PageAllocator
from mercury_engines.runtime.sequence import SequenceState

_RANK = attrgetter("rank")


class Scheduler:
    """Both lists are kept in order of rank."""

    def __init__(self, allocator: PageAllocator, max_sequences: int, chunk_size: int) -> None:
        self.allocator = allocator
        self._max_sequences = max_sequences
        self._chunk_size = chunk_size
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

    def schedule(self) -> list[tuple[SequenceState, int]]:
        """The sequences that take part in this step, each with how many of its uncached tokens."""
        for sequence in list(self.running):
            while sequence in self.running and not self.allocator.grow(
                sequence.pages, len(sequence.tokens)
            ):
                self._preempt(self.running[-1])
        # Admitting only what can start now lets later arrivals find this step's pages in the cache.
        while self.waiting and self._has_room() and self._admit(self.waiting[0]):
            insort(self.running, self.waiting.pop(0), key=_RANK)

        budget, shares = self._chunk_size, []
        for sequence in self.running:
            # A lone uncached token is an ordinary step, and never waits behind a prompt.
            count = 1 if sequence.num_uncached == 1 else min(sequence.num_uncached, budget)
            if sequence.num_uncached > 1:
                budget -= count
            if count:
                shares.append((sequence, count))
        return shares

    def affordable_width(self, sequence: SequenceState, width: int) -> int:
        """Narrow a block to the pages at hand: drafts are never worth a preemption."""
        self.allocator.grow(sequence.pages, len(sequence.tokens) + width)
        return min(width, len(sequence.pages) * self.allocator.page_size - len(sequence.tokens))

    def _has_room(self) -> bool:
        prefill = sum(s.num_uncached for s in self.running if s.num_uncached > 1)
        return len(self.running) < self._max_sequences and prefill < self._chunk_size

    def _admit(self, sequence: SequenceState) -> bool:
        pages = self.allocator.take_prefix(sequence.tokens[:-1])
        num_cached = len(pages) * self.allocator.page_size
        # A spare page for each running sequence, or the newcomer would soon be preempted again.
        needed = self.allocator.pages_for(len(sequence.tokens)) - len(pages) + len(self.running)
        if needed > self.allocator.num_available:
            self.allocator.release(pages)
            return False
        self.allocator.grow(pages, len(sequence.tokens))
        sequence.pages, sequence.num_cached = pages, num_cached
        if sequence.cached_prompt_tokens is None:
            sequence.cached_prompt_tokens = min(num_cached, len(sequence.request.prompt))
        return True

    def _preempt(self, sequence: SequenceState) -> None:
        self.remove(sequence)
        self.add(sequence.restarted())
        self.num_preemptions += 1
