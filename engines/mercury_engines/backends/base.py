"""The contract between the step loop and whatever runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.models.adapters import Adapter
from mercury_engines.models.denoiser import Block, Slot


@dataclass(frozen=True)
class Span:
    """One sequence's share of a pass. Plain data, so that it can be sent to another process.

    Its keys are the `num_cached` held in `pages`, followed by one for each of its own tokens.
    """

    tokens: Sequence[int]
    positions: Sequence[int]
    visible_until: Sequence[int]
    """Query i sees the keys before `visible_until[i]`."""
    pages: Sequence[int]
    num_cached: int
    added: Tensor | None = None
    """`[rows, hidden]` of self-conditioning. It marks the span's last rows as a canvas."""
    adapter: Adapter | None = None

    @classmethod
    def causal(
        cls,
        tokens: Sequence[int],
        pages: Sequence[int],
        num_cached: int,
        adapter: Adapter | None = None,
    ) -> "Span":
        end = num_cached + len(tokens)
        return cls(
            tokens,
            range(num_cached, end),
            range(num_cached + 1, end + 1),
            pages,
            num_cached,
            None,
            adapter,
        )


class Activations(NamedTuple):
    """What a pass leaves on the device, one row per token in the order of the spans."""

    hidden: Tensor
    """`[tokens, hidden]`, after the final norm."""
    kv: Tensor
    """Each layer's keys, then values, side by side. The runtime commits the final rows."""


class Backend(Protocol):
    kv_cache: KVCache

    @property
    def is_alive(self) -> bool:
        """False once it can never run again. Safe to ask from any thread."""
        return True

    def close(self) -> None:
        """End any process that it started."""
        return

    def forward(self, spans: Sequence[Span]) -> Activations: ...

    def head(self, hidden: Tensor) -> Tensor:
        """Chosen rows of hidden states to fp32 logits, `[rows, vocab]`."""

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        """`[rows, vocab]` times the embedding table, for a model that conditions on itself."""

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        """One pass of a converted model's denoiser over the same pool, `[slots, hidden]`."""

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        """The denoiser's logits and confidence correction for single slots."""
