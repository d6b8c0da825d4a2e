"""What goes into the step loop and what comes out: plain data, free of torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.hooks import Constraint
from mercury_engines.sampling import Sampling

if TYPE_CHECKING:
    from mercury_engines.models.adapters import Adapter

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class ResumeRecord:
    """With its request, all that is needed to continue a sequence exactly, here or elsewhere."""

    model_fingerprint: str
    prompt_length: int
    tokens: tuple[int, ...]
    """The answer's finished blocks."""
    seed: int
    steps_by_quality: Mapping[str, int] = field(default_factory=dict)
    characters_sent: int = 0
    """Kept for the service, since the engine knows no text."""


@dataclass(frozen=True)
class EngineRequest:
    id: str
    prompt: Sequence[int]
    sampling: Sampling
    priority: int = 0
    """Lower is sooner."""
    make_constraint: Callable[[], Constraint | None] | None = None
    """Called on every start, so that a resumed sequence can replay its tokens into a fresh one."""
    resume: ResumeRecord | None = None
    due: float = 0.0
    """Orders requests of one priority, lower first. Equal ones go in order of arrival."""
    background: bool = False
    """It gets only what all others leave: of slots, of pages, and of each step."""
    adapter: "Adapter | None" = None
    """The one that `sampling` names, if it is loaded already."""
    cache_salt: str = ""
    """Cached prefixes are shared only among requests that have the same."""
    is_strict: Callable[[Sequence[int], int], bool] | None = None
    """Given an answer's tokens and one more: whether no rule looser than `high` may write that one."""


class Logprob(NamedTuple):
    """Of one token, by the model's unaltered logits in the pass that wrote it."""

    value: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens there, best first."""


@dataclass(frozen=True)
class StepOutput:
    """What one step did for one request."""

    request_id: str
    tokens: list[int]
    """New final tokens, the stop id included."""
    finish_reason: FinishReason | None
    steps_by_quality: Mapping[str, int]
    """Passes so far that could yield tokens, by rung. Prefill chunks are not counted."""
    cached_prompt_tokens: int
    unsettled: Sequence[int] = ()
    """Guesses at what follows, for display. They may all change."""
    error: MercuryError | None = None
    """Set if this request failed. It has then left the loop, and the others go on."""
    logprobs: Sequence[Logprob] = ()
    """One for each of `tokens`, if the request asked."""


@dataclass(frozen=True)
class Limits:
    """What a loaded model can take."""

    vocab_size: int
    max_model_len: int
    stop_token_ids: frozenset[int]
    mask_token_id: int | None = None

    def check(
        self, prompt: Sequence[int], max_new_tokens: int | None, param: str = "prompt"
    ) -> int:
        """Refuse a prompt that cannot be served; otherwise return the most tokens it may get."""
        if len(prompt) == 0:
            raise RequestError("the prompt is empty", param)
        room = self.max_model_len - len(prompt)
        if room < (max_new_tokens or 1):
            raise RequestError(
                f"this model's context holds {self.max_model_len} tokens, but the prompt has "
                f"{len(prompt)} and the answer needs room for {max_new_tokens or 1}",
                param,
                "context_length_exceeded",
            )
        self.check_ids(prompt, param)
        if self.mask_token_id in prompt:
            raise RequestError(
                f"token id {self.mask_token_id} is the model's mask, which a prompt cannot hold",
                param,
            )
        return max_new_tokens or room

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not isinstance(token, int) or not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{param}: token id {token!r} is not an integer from 0 to {self.vocab_size - 1}",
                    param,
                )
