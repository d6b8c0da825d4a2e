"""One request's state while the loop holds it."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from mercury_engines.denoise.ngrams import NgramIndex
from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.runtime.request import FinishReason, Limits, Request, ResumeRecord, Update


class SequenceState:
    """Invariant: `pages` hold the keys and values of `tokens[:num_cached]`, and at least one token
    is not cached, since a pass needs a position from which to predict."""

    def __init__(
        self, request: Request, limits: Limits, model_fingerprint: str, arrival: int
    ) -> None:
        self.request = request
        self.sampling = request.sampling
        self.rank = (request.priority, arrival)
        """Lower ranks are admitted first and preempted last."""
        self._limits = limits
        self.max_length = len(request.prompt) + limits.check(
            request.prompt, self.sampling.max_new_tokens
        )
        self._start = request.resume or ResumeRecord(
            model_fingerprint=model_fingerprint,
            prompt_length=len(request.prompt),
            tokens=(),
            seed=secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed,
        )
        self.seed = self._start.seed
        self.tokens = [*request.prompt, *self._start.tokens]
        self.steps_by_quality = Counter(self._start.steps_by_quality)
        self.finish_reason: FinishReason | None = None
        self._check_resume(model_fingerprint)

        self.pages: list[int] = []
        self.num_cached = 0
        self.cached_prompt_tokens: int | None = None
        """How much of the prompt the prefix cache supplied when the request first ran."""
        self.last_hidden: Tensor | None = None
        """The hidden state from which the newest token was drawn."""
        self.ngrams = NgramIndex()
        self.constraint = request.make_constraint() if request.make_constraint else None
        if self.constraint:
            for token in self._start.tokens:
                self.constraint.accept(token)

    @property
    def uncached(self) -> list[int]:
        return self.tokens[self.num_cached :]

    @property
    def num_uncached(self) -> int:
        return len(self.tokens) - self.num_cached

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_remaining(self) -> int:
        return self.max_length - len(self.tokens)

    def stops_at(self, token: int) -> bool:
        return token in self._limits.stop_token_ids and not self.sampling.ignore_eos

    def append(self, tokens: list[int]) -> list[int]:
        """Add final tokens, up to a stop id or the length limit, and return those that were added."""
        for count, token in enumerate(tokens, 1):
            self.tokens.append(token)
            if self.stops_at(token) or not self.num_remaining:
                self.finish_reason = "stop" if self.stops_at(token) else "length"
                return tokens[:count]
        return tokens

    def update(
        self, tokens: list[int], unsettled: Sequence[int] = (), error: MercuryError | None = None
    ) -> Update:
        steps, cached = dict(self.steps_by_quality), self.cached_prompt_tokens or 0
        return Update(self.request.id, tokens, self.finish_reason, steps, cached, unsettled, error)

    def record(self) -> ResumeRecord:
        answer = tuple(self.tokens[len(self.request.prompt) :])
        return replace(self._start, tokens=answer, steps_by_quality=dict(self.steps_by_quality))

    def restarted(self) -> "SequenceState":
        """This sequence as it would be resumed from its record, holding no memory on the device."""
        request = replace(self.request, resume=self.record())
        fresh = SequenceState(request, self._limits, self._start.model_fingerprint, self.rank[1])
        fresh.cached_prompt_tokens = self.cached_prompt_tokens
        return fresh

    def _check_resume(self, model_fingerprint: str) -> None:
        record = self._start
        if record.model_fingerprint != model_fingerprint:
            raise RequestError("the resume record was made by another model", "resume")
        if record.prompt_length != len(self.request.prompt):
            raise RequestError("the resume record was made for another prompt", "resume")
        if self.num_remaining < 1 or any(map(self.stops_at, record.tokens)):
            raise RequestError("the resume record's answer has already ended", "resume")
        if record.tokens:
            self._limits.check(self.tokens, None, "resume")
