"""What the service drives: one step loop, or two that take turns."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

from mercury_engines.backends.base import Backend
from mercury_engines.errors import RequestError
from mercury_engines.hooks import FULL_WIDTH, StepPolicy
from mercury_engines.methods.method import Method
from mercury_engines.models.weights.adapters import Adapter
from mercury_engines.runtime.scheduler import Scheduler
from mercury_engines.state.request import EngineRequest, Limits, ResumeRecord, StepOutput
from mercury_engines.state.sequence import SequenceState

logger = logging.getLogger(__name__)


class Loop(ABC):
    """Continuous batching for a model. A single thread must add, abort and step."""

    backend: Backend
    method: Method
    limits: Limits
    scheduler: Scheduler
    draft: "Loop | None" = None
    """The loop in which a draft model writes answers alone."""

    @abstractmethod
    def add(self, request: EngineRequest) -> SequenceState: ...

    @abstractmethod
    def step(self, policy: StepPolicy = FULL_WIDTH) -> list[StepOutput]:
        """Runs one forward pass, and returns an output for every request that took part."""

    @abstractmethod
    def adapter(self, name: str) -> Adapter:
        """Returns an adapter, reading it from disk if necessary. Any thread may call this."""

    @property
    @abstractmethod
    def is_alive(self) -> bool:
        """False once no step can ever succeed again. Any thread may read this."""

    def can_hand_over(self, sequence: SequenceState) -> bool:
        """Whether `draft` could write the rest of the sequence's answer."""
        return False

    @property
    def schedulers(self) -> Sequence[Scheduler]:
        return (self.scheduler, self.draft.scheduler) if self.draft else (self.scheduler,)

    @property
    def busy(self) -> bool:
        return any(each.running or each.waiting for each in self.schedulers)

    def scheduler_of(self, request_id: str) -> Scheduler:
        """Returns the scheduler that holds a request, or this loop's own if none does."""
        return next((each for each in self.schedulers if each.find(request_id)), self.scheduler)

    def find(self, request_id: str) -> SequenceState | None:
        return next(filter(None, (each.find(request_id) for each in self.schedulers)), None)

    def require_unused(self, request_id: str) -> None:
        if self.find(request_id):
            raise RequestError(f"request id {request_id!r} is in use", "id")

    def abort(self, request_id: str) -> ResumeRecord | None:
        """Drops a request and frees its pages. Returns its resume record, or None if it had already ended."""
        sequence = self.find(request_id)
        if sequence is None:
            return None
        self.scheduler_of(request_id).remove(sequence)
        return sequence.record()

    def audit(self) -> None:
        """An idle loop holds no pages. A leak would otherwise show only as a KV cache that slowly shrinks."""
        if not self.busy and (held := sum(each.allocator.num_held for each in self.schedulers)):
            logger.error("%d pages of the KV cache are held by no request", held)
