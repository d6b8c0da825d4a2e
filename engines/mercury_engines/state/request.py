"""The inputs and outputs of the step loop. They are plain data, and this module does not import torch."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.hooks import HIGH, Constraint
from mercury_engines.sampling import Sampling

if TYPE_CHECKING:
    from mercury_engines.models.weights.adapters import Adapter

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class ResumeRecord:
    """Together with its request, all that is needed to continue a sequence exactly, on any replica."""

    model_fingerprint: str
    prompt_length: int
    tokens: tuple[int, ...]
    """The tokens of the answer's finished blocks."""
    seed: int
    steps_by_quality: Mapping[str, int] = field(default_factory=dict)
    characters_sent: int = 0
    """Only the service uses this field, since the engine never sees text."""


class Score(NamedTuple):
    """A token's logprob at some position, and its rank there, from 1."""

    token: int
    logprob: float
    rank: int


@dataclass(frozen=True)
class Probe:
    """Asks for the logprobs of given tokens instead of an answer."""

    reads: Sequence[tuple[int, Sequence[int]]]
    """In order of position: a position, and the tokens to score there.

    A causal method reads inside the prompt, or just after it. A diffusion method reads the canvas's slots.
    """
    top: int = 0
    """How many of the likeliest tokens to score too."""
    canvas: Sequence[int | None] = ()
    """For a diffusion method, what follows the prompt. None is an open slot, and the last token also pads."""


@dataclass(frozen=True)
class EngineRequest:
    """One generation, as it is submitted to the step loop."""

    id: str
    prompt: Sequence[int]
    sampling: Sampling
    priority: int = 0
    """Lower values are scheduled first."""
    make_constraint: Callable[[], Constraint | None] | None = None
    """It is called on every start, so that a resumed sequence can replay its tokens into a new constraint."""
    resume: ResumeRecord | None = None
    due: float = 0.0
    """Orders requests of the same priority, lowest first. Ties go in order of arrival."""
    background: bool = False
    """A background request gets only the batch slots, pages and step capacity that other requests leave."""
    adapter: "Adapter | None" = None
    """The adapter that `sampling` names, if the caller has already loaded it."""
    cache_salt: str = ""
    """Requests share prefix cache entries only if they have the same salt."""
    tenant: str = ""
    """No tenant can keep another from starting by filling the batch or the KV cache."""
    is_strict: Callable[[Sequence[int], int], bool] | None = None
    """Takes the answer so far and a candidate token, and returns whether only rung `high` may write it."""
    probe: Probe | None = None


class Logprob(NamedTuple):
    """One token's logprob, from the unprocessed logits of the forward pass that wrote the token."""

    value: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens at that position, best first, as pairs of token id and logprob."""


@dataclass(frozen=True)
class StepOutput:
    """What one step produced for one request."""

    request_id: str
    tokens: list[int]
    """The tokens that became final in this step, including any stop token."""
    finish_reason: FinishReason | None
    steps_by_quality: Mapping[str, int]
    """The forward passes so far that could yield tokens, by rung. Prefill chunks are not counted."""
    cached_prompt_tokens: int
    unsettled: Sequence[int] = ()
    """Provisional tokens that follow `tokens`, for display only. Any of them may still change."""
    error: MercuryError | None = None
    """Set if this request failed. It has then left the loop, and other requests are unaffected."""
    logprobs: Sequence[Logprob] = ()
    """One for each of `tokens`, if the request asked for logprobs."""
    rung: str = HIGH
    """The rung of this step, to which `tokens` are counted."""
    readings: Sequence[Sequence[Score]] = ()
    """In a probe's last output, for each read: the scores of its tokens, and then of the likeliest."""
    masks: Collection[int] = ()
    """The indices in `unsettled` of the positions that are still masks."""


@dataclass(frozen=True)
class Limits:
    """The vocabulary, context length and special tokens against which requests are validated."""

    vocab_size: int
    max_model_len: int
    stop_token_ids: frozenset[int]
    mask_token_id: int | None = None

    def check(
        self, prompt: Sequence[int], max_new_tokens: int | None, param: str = "prompt"
    ) -> int:
        """Rejects a prompt that cannot be served. Otherwise returns the maximum length of its answer."""
        if len(prompt) == 0:
            raise RequestError("the prompt is empty", param)
        room = self.max_model_len - len(prompt)
        if room < (max_new_tokens or 1):
            raise RequestError(
                # Clients start their fallbacks when they read the first words, which are OpenAI's.
                f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has "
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
