"""The interface between the step loop and the back end that runs the model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.errors import MercuryError
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.weights.adapters import Adapter
from mercury_engines.tensors import HostArrays, uploaded


@dataclass(frozen=True)
class Span:
    """The tokens that one sequence contributes to a forward pass.

    Its keys are the `num_cached` stored in `pages`, followed by one for each of its own tokens. It is plain
    data, so that it can be sent to another process.
    """

    tokens: Sequence[int]
    positions: Sequence[int]
    visible_until: Sequence[int]
    """Query i sees the keys before `visible_until[i]`."""
    pages: Sequence[int]
    num_cached: int
    added: Tensor | None = None
    """`[canvas, hidden]`: the self-conditioning input, which marks the span's last tokens as a canvas."""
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
        positions, visible_until = range(num_cached, end), range(num_cached + 1, end + 1)
        return cls(tokens, positions, visible_until, pages, num_cached, adapter=adapter)


class Activations(NamedTuple):
    """The output of a forward pass. It stays on the device, with one row per token in span order."""

    hidden: Tensor
    """`[tokens, hidden]`, after the final norm."""
    kv: Tensor
    """`[tokens, cache_width]`: each layer's keys, then its values. The runtime commits finished rows."""


class CapturableCall(NamedTuple):
    """Work that follows a forward pass, such as the LM head and the sampler, in a form that a GPU can replay.

    It is the call `function(*constants, states, arrays)`, which returns one row for each row of `states`.
    A back end may capture it as a CUDA graph, and replay that for equal constants and shapes. So the function
    must read no value on the host, and take nothing else that varies between calls. It may use the back end's
    networks that take rows, such as `head`, but not those that take spans.
    """

    function: Callable[..., Tensor]
    constants: tuple[Hashable, ...]
    states: Tensor
    """`[rows, ...]`, on the device."""
    arrays: HostArrays
    """The function gets them as tensors. To pad a graph, their last rows may be repeated."""

    def run_eagerly(self) -> Tensor:
        return self.function(*self.constants, self.states, uploaded(self.states, self.arrays))


class Backend(Protocol):
    """Runs a model's forward passes, and owns its KV cache."""

    kv_cache: KVCache

    @property
    def is_alive(self) -> bool:
        """False once the back end can never run again. Any thread may read this."""
        return True

    @property
    def graph_failures(self) -> int:
        """How many shapes run without a CUDA graph, because their capture failed."""
        return 0

    def require_intact(self) -> None:
        """Raises if the weights have changed since they were loaded, and so spoilt what was computed."""
        return

    def close(self) -> None:
        """Ends any processes that the back end started, and frees its CUDA graphs."""
        return

    def forward(self, spans: Sequence[Span]) -> Activations:
        """Runs the decoder. This reads the KV cache, but only `KVCache.commit` writes to it."""

    def head(self, hidden: Tensor) -> Tensor:
        """Turns hidden states, `[rows, hidden]`, into fp32 logits, `[rows, vocab]`."""

    def run(self, call: CapturableCall) -> Tensor:
        """Queues a call on the device, and returns its result there."""
        return call.run_eagerly()

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        """Multiplies `[rows, vocab]` by the embedding table, giving `[rows, hidden]` for self-conditioning."""
        raise MercuryError("this back end cannot run a model that conditions on itself")

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        """Runs a converted model's denoiser over the same KV cache, and returns `[slots, hidden]`."""

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns draft logits, `[slots, draft_vocab + 1]`, and confidence corrections, `[slots, 1]`."""


@runtime_checkable
class DFlashBackend(Backend, Protocol):
    """What a back end adds to run a DFlash drafter. `models/dflash.py` describes the three networks."""

    def denoise_block(self, spans: Sequence[Span]) -> Tensor:
        """Returns `[rows, hidden]`. It reads the KV cache, and keeps nothing."""

    def draft_head(self, states: Tensor) -> Tensor:
        """Returns fp32 logits, `[rows, draft_vocab]`."""

    def sequential_heads(self, states: Tensor, previous: Tensor) -> Mapping[str, Tensor]: ...
