"""Allocates the KV cache's pages (vLLM's blocks), and indexes the full ones as a prefix cache."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

from mercury_engines.state.grid import CAUSAL, Grid


class PageAllocator:
    """Counts references to pages. Each but page 0 is held, idle (unheld but in the prefix cache) or free."""

    def __init__(self, num_pages: int, page_size: int, resident_pages: int | None = None) -> None:
        """A page takes memory once written, so past `resident_pages`, idle pages are used before free ones."""
        self._resident = num_pages if resident_pages is None else resident_pages
        self.page_size = page_size
        self.capacity = num_pages - 1
        self._free = list(range(num_pages - 1, 0, -1))
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # The next to be evicted comes first.
        # A full page's digest covers every token that its keys and values depend on.
        self._digests: dict[int, bytes] = {}
        self._by_digest: dict[bytes, int] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def num_held(self) -> int:
        return self.capacity - self.num_available

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def take_prefix(
        self, tokens: Sequence[int], limit: int | None = None, grid: Grid = CAUSAL
    ) -> list[int]:
        """Holds and returns the cached pages for the longest prefix of `tokens[:limit]`."""
        pages: list[int] = []
        for index in range(len(tokens[:limit]) // self.page_size):
            page = self._by_digest.get(self._digest(pages, tokens, index, grid))
            if page is None:
                break
            self._hold(page)
            pages.append(page)
        while grid.whole_blocks and len(pages) * self.page_size % grid.size:
            self.release([pages.pop()])
        return pages

    def grow(self, pages: list[int], num_tokens: int) -> bool:
        """Extends `pages` to fit `num_tokens`. If too few are available, returns False and changes nothing."""
        needed = self.pages_for(num_tokens) - len(pages)
        if needed > self.num_available:
            return False
        for _ in range(needed):
            is_cheap = self._free and self._free[-1] <= self._resident
            page = self._free.pop() if is_cheap or not self._idle else self._evict()
            self._resident = max(self._resident, page)
            self._hold(page)
            pages.append(page)
        return True

    def publish(
        self, pages: list[int], tokens: Sequence[int], start: int, end: int, grid: Grid = CAUSAL
    ) -> None:
        """Adds to the prefix cache the pages that were filled by committing `tokens[start:end]`.

        If a page's content is already cached, that copy replaces it in `pages`.
        """
        for index in range(start // self.page_size, end // self.page_size):
            digest = self._digest(pages, tokens, index, grid)
            page = self._by_digest.setdefault(digest, pages[index])
            self._digests[page] = digest
            if page != pages[index]:
                self._hold(page)
                self.release([pages[index]])
                pages[index] = page

    def release(self, pages: Sequence[int]) -> None:
        # The last page goes first, so that a prefix is evicted from its end and its start stays useful.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._digests:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def _hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(page)]
        return page

    def _digest(self, pages: Sequence[int], tokens: Sequence[int], index: int, grid: Grid) -> bytes:
        first = index * self.page_size
        before = self._digests[pages[index - 1]] if index else hashlib.sha256(grid.salt).digest()
        seen = array("q", tokens[first : grid.visible_until(first + self.page_size - 1)])
        return hashlib.sha256(before + seen.tobytes()).digest()
