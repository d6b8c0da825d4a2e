"""The state of one request while it is in the step loop."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Protocol

from torch import Tensor

from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.hooks import HIGH, SequenceView
from mercury_engines.sampling import CUSTOM, Sampling
from mercury_engines.state.grid import CAUSAL
from mercury_engines.state.ngrams import NgramIndex
from mercury_engines.state.request import (
    EngineRequest,
    FinishReason,
    Limits,
    Logprob,
    ResumeRecord,
    Score,
    StepOutput,
)


class PendingBlock(Protocol):
    """A decoding method's own state for the block that it is denoising."""

    @property
    def num_pending(self) -> float:
        """How many of the block's tokens have been filled in but are not final yet."""


def _seed_for(sampling: Sampling) -> int:
    """Greedy requests get a fixed seed, so that they repeat even if the method uses noise or random order."""
    if sampling.seed is not None:
        return sampling.seed
    return 0 if sampling.temperature == 0 or sampling.top_k == 1 else secrets.randbits(63)


class SequenceState:
    """A request's tokens and progress. `pages` always hold the final KV cache of `tokens[:num_cached]`."""

    def __init__(
        self, request: EngineRequest, limits: Limits, model_fingerprint: str, arrival: int
    ) -> None:
        self.request = request
        self.sampling = request.sampling
        self.prompt_length = len(request.prompt)
        priority = math.inf if request.background else request.priority
        self.rank: tuple[float, float, int] = (priority, request.due, arrival)
        """Lower ranks are admitted first and preempted last."""
        self._limits = limits
        self.max_length = self.prompt_length + limits.check(
            [*request.prompt, *(self.sampling.suffix or ())], self.sampling.max_new_tokens
        )
        limits.check_ids(self.sampling.logit_bias or (), "logit_bias")
        limits.check_ids(self.sampling.prediction or (), "prediction")
        self._model_fingerprint = model_fingerprint
        model_fingerprint += request.adapter.digest if request.adapter else ""
        self._start = request.resume or ResumeRecord(
            model_fingerprint=model_fingerprint,
            prompt_length=self.prompt_length,
            tokens=(),
            seed=_seed_for(self.sampling),
        )
        self.seed = self._start.seed
        self.tokens = [*request.prompt, *self._start.tokens]
        self.steps_by_quality = Counter(self._start.steps_by_quality)
        self.finish_reason: FinishReason | None = None
        self._check_resume(model_fingerprint)

        self.grid = CAUSAL
        self.rung = HIGH
        """`Method.start` sets both the grid and the rung."""
        self.block: PendingBlock | None = None
        """The open block, if there is one. It is rebuilt after a preemption or a resume."""
        self.pages: list[int] = []
        self.num_cached = 0
        self.cached_prompt_tokens: int | None = None
        """How many prompt tokens the prefix cache supplied when the request was first admitted."""
        self.expected_backlog: int | None = None
        """The tokens left to prefill after a prefix cache hit, as the scheduler first estimated them."""
        self.has_had_way = False
        """Whether another tenant has been made to give way to it, which happens once for each start."""
        self.last_hidden: Tensor | None = None
        """`[hidden]`: the hidden state from which the newest token was sampled."""
        self.logprobs: dict[int, Logprob] = {}
        """The logprobs of tokens that have been written but not yet output, by position."""
        reads = request.probe.reads[:1] if request.probe else ()
        self.readings = [[Score(ids[0], math.nan, 0)] for position, ids in reads if position == 0]
        """The reads of the request's probe that are done. Nothing predicts a prompt's first token."""
        self.constraint = request.make_constraint() if request.make_constraint else None
        if self.constraint:
            for token in self._start.tokens:
                self.constraint.accept(token)

    @cached_property
    def ngrams(self) -> NgramIndex:
        """A denoiser's hints, which come from the prediction too. A request that only waits needs none."""
        index, prompt = NgramIndex(), self.request.prompt
        if predicted := self.sampling.prediction:
            index.extend([*prompt, *predicted])
            index.rewind(prompt, len(prompt))
        return index

    @cached_property
    def prompt_ids(self) -> frozenset[int]:
        return frozenset(self.request.prompt)

    @property
    def uncached(self) -> list[int]:
        return self.tokens[self.num_cached :]

    @property
    def num_uncached(self) -> int:
        return len(self.tokens) - self.num_cached

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def progress(self) -> float:
        """The number of tokens generated, including those filled in so far in the open block."""
        return self.num_generated + (self.block.num_pending if self.block else 0)

    @property
    def num_remaining(self) -> int:
        return self.max_length - len(self.tokens)

    def view(self, max_width: int = 0, prices_drafts: bool = False) -> SequenceView:
        progress = self.num_cached, self.num_generated
        return SequenceView(self.request.id, *progress, max_width, self.rung, prices_drafts)

    def stops_at(self, token: int) -> bool:
        return token in self._limits.stop_token_ids and not self.sampling.ignore_eos

    @property
    def stops(self) -> list[int]:
        return sorted(filter(self.stops_at, self._limits.stop_token_ids))

    @property
    def undraftable(self) -> list[int]:
        """Tokens never to draft: a step cap can force a draft through, and that must not end the answer."""
        return self.stops if self.rung == CUSTOM else []

    def is_strict(self, written: Sequence[int], token: int) -> bool:
        """Whether only rung `high` may write `token` after the answer so far and then `written`."""
        rule = self.request.is_strict
        return rule is not None and rule([*self.tokens[self.prompt_length :], *written], token)

    def ends_with(self, token: int, position: int) -> bool:
        return self.stops_at(token) or position + 1 >= self.max_length

    def until_end(self, tokens: list[int], position: int) -> list[int]:
        """Cuts `tokens`, which start at `position`, after the first stop token or at the length limit."""
        for index, token in enumerate(tokens):
            if self.ends_with(token, position + index):
                return tokens[: index + 1]
        return tokens

    def append(self, tokens: list[int]) -> list[int]:
        """Appends final tokens up to the end of the answer, and returns those that were appended."""
        tokens = self.until_end(tokens, len(self.tokens))
        self.tokens += tokens
        if tokens and self.ends_with(tokens[-1], len(self.tokens) - 1):
            self.finish_reason = "stop" if self.stops_at(tokens[-1]) else "length"
        return tokens

    def output(
        self,
        tokens: list[int],
        unsettled: Sequence[int] = (),
        masks: Collection[int] = (),
        error: MercuryError | None = None,
        rung: str = HIGH,
    ) -> StepOutput:
        steps, cached = dict(self.steps_by_quality), self.cached_prompt_tokens or 0
        wanted, end = self.sampling.logprobs is not None, len(self.tokens)
        logprobs = [self.logprobs.pop(at) for at in range(end - len(tokens), end)] if wanted else ()
        guesses = list(takewhile(lambda token: not self.stops_at(token), unsettled))
        return StepOutput(
            self.request.id,
            tokens,
            self.finish_reason,
            steps,
            cached,
            guesses,
            error,
            logprobs,
            rung,
            self.readings if self.finish_reason else (),
            masks,
        )

    def record(self) -> ResumeRecord:
        answer = tuple(self.tokens[self.prompt_length :])
        return replace(self._start, tokens=answer, steps_by_quality=dict(self.steps_by_quality))

    def restarted(self) -> "SequenceState":
        """Returns this sequence as it would be resumed from its record, holding no device memory."""
        request = replace(self.request, resume=self.record())
        fresh = SequenceState(request, self._limits, self._model_fingerprint, self.rank[2])
        fresh.cached_prompt_tokens = self.cached_prompt_tokens
        fresh.grid, fresh.rung, fresh.rank = self.grid, self.rung, self.rank
        return fresh

    def _check_resume(self, model_fingerprint: str) -> None:
        record = self._start
        if record.model_fingerprint != model_fingerprint:
            raise RequestError("the resume record was made by another model", "resume")
        if record.prompt_length != self.prompt_length:
            raise RequestError("the resume record was made for another prompt", "resume")
        if self.num_remaining < 1 or any(map(self.stops_at, record.tokens)):
            raise RequestError("the resume record's answer has already ended", "resume")
        if record.tokens:
            self._limits.check(self.tokens, None, "resume")
