"""Makes a step's logits a chunk at a time, so that their memory does not grow with the batch."""

from collections.abc import Callable, Iterator

from torch import Tensor

LOGIT_ROWS = 64


class LogitReader:
    """Chunks ignore where one sequence's rows end, so small sequences share a read of the head."""

    def __init__(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        self._head = head
        self._hidden = hidden
        self._first = 0
        self._chunk = hidden[:0]

    def rows(self, start: int, end: int) -> Iterator[Tensor]:
        """The logits of `hidden[start:end]`, in pieces. Calls must go through the rows in order."""
        while start < end:
            if start >= self._first + len(self._chunk):
                self._first, self._chunk = (
                    start,
                    self._head(self._hidden[start : start + LOGIT_ROWS]),
                )
            piece = self._chunk[start - self._first : end - self._first]
            start += len(piece)
            yield piece
