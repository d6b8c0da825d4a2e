"""The KV cache's page allocator, and the prefix cache that it keeps."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mercury_engines.state.pages import PageAllocator

PAGES, SIZE = 10, 2
tokens = st.lists(st.integers(0, 1), min_size=1, max_size=7)


class Allocation(RuleBasedStateMachine):
    """Starts, extends and finishes sequences, while a model of the KV cache tracks what each slot holds."""

    def __init__(self):
        super().__init__()
        self.allocator = PageAllocator(PAGES, SIZE, resident_pages=6)
        self.memory = {}
        self.live = []

    def write(self, text, pages, start):
        for position in range(start, len(text)):
            page = pages[position // SIZE]
            assert sum(page in other for _, other in self.live) == 1, "wrote to a shared page"
            # A key depends on all the tokens before it.
            self.memory[page, position % SIZE] = text[: position + 1]
        self.allocator.publish(pages, text, start, len(text))

    @rule(text=tokens)
    def start(self, text):
        pages = self.allocator.take_prefix(text)
        cached = len(pages) * SIZE
        if self.allocator.grow(pages, len(text)):
            self.live.append((text, pages))
            self.write(text, pages, cached)
        else:
            assert len(pages) * SIZE == cached
            self.allocator.release(pages)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0), more=tokens)
    def extend(self, index, more):
        text, pages = self.live[index % len(self.live)]
        if self.allocator.grow(pages, len(text) + len(more)):
            text += more
            self.write(text, pages, len(text) - len(more))

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0))
    def finish(self, index):
        self.allocator.release(self.live.pop(index % len(self.live))[1])

    @invariant()
    def every_sequence_reads_its_own_keys(self):
        for text, pages in self.live:
            for position in range(len(text)):
                assert self.memory[pages[position // SIZE], position % SIZE] == text[: position + 1]

    @invariant()
    def every_page_is_accounted_for(self):
        held = {page for _, pages in self.live for page in pages}
        assert held <= set(range(1, PAGES))
        assert len(held) + self.allocator.num_available == PAGES - 1


TestAllocation = Allocation.TestCase
TestAllocation.settings = settings(max_examples=150, stateful_step_count=40)


def cached(allocator, text):
    pages = []
    assert allocator.grow(pages, len(text))
    allocator.publish(pages, text, 0, len(text))
    allocator.release(pages)


def test_eviction_takes_the_end_of_the_least_recent_prefix():
    allocator = PageAllocator(5, 2)
    cached(allocator, [1, 2, 3, 4])
    cached(allocator, [5, 6, 7, 8])
    assert allocator.grow([], 2)
    assert [len(allocator.take_prefix(text)) for text in ([1, 2, 3, 4], [5, 6, 7, 8])] == [1, 2]


def test_the_same_tokens_after_another_prefix_are_not_reused():
    allocator = PageAllocator(5, 2)
    cached(allocator, [1, 2, 3, 4])
    assert allocator.take_prefix([3, 4]) == []


def test_finished_prompts_stay_within_the_resident_pages_but_running_ones_may_pass_them():
    allocator, pages = PageAllocator(9, 2, resident_pages=4), []
    for first in range(10):
        cached(allocator, [first, 0, 0, 0])
    assert allocator.grow(pages, 8)
    assert sorted(pages) == [1, 2, 3, 4]
    assert allocator.grow(pages, 16)
