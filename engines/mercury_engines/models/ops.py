"""The operations in which the networks are written. Torch runs them, and the exporters record them."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from mercury_engines.models.config import MoeConfig

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]


class Ops(Protocol[T]):
    """What a back end implements to run the networks. `T` is its tensor type, or its handle for a graph value.

    Activations are `[tokens, features]`, with the tokens of all sequences packed together, and ids are
    `[tokens]`. `module` is the name of a set of weights.
    """

    def embed(self, module: str, ids: T) -> T: ...

    def linear(self, module: str, x: T) -> T: ...

    def norm(self, module: str, x: T) -> T:
        """Applies RMS norm to each group of features that is as long as the module's weight."""

    def unit_norm(self, x: T, size: int) -> T:
        """Applies RMS norm, without a weight, to each group of `size` features."""

    def add(self, a: T, b: T) -> T: ...

    def multiply(self, a: T, b: T) -> T: ...

    def scale(self, x: T, factor: float) -> T: ...

    def select(self, flags: T, where_set: T, otherwise: T) -> T:
        """Takes each row from `where_set` or `otherwise`, according to `[tokens]` flags of 1 or 0."""

    def dot(self, a: T, b: T) -> T:
        """Returns the inner product of each pair of rows, `[tokens, 1]`."""

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]: ...

    def concat(self, parts: Sequence[T]) -> T: ...

    def silu(self, x: T) -> T: ...

    def gelu(self, x: T) -> T:
        """Uses the tanh approximation."""

    def tanh(self, x: T) -> T: ...

    def attend(self, cache_layer: int, q: T, k: T, v: T) -> T:
        """Applies RoPE to `q` and `k`, then attends to the KV cache of `cache_layer` and to the new keys.

        `q` and the result are `[tokens, heads * head_size]`; `k` and `v` are `[tokens, kv_heads * head_size]`.
        """

    def store(self, cache_layer: int, k: T, v: T) -> None:
        """Applies RoPE to `k`, and records it and `v` for the KV cache, as `attend` does, without attending."""

    def route(self, module: str, x: T, moe: MoeConfig) -> tuple[T, T]:
        """Returns each row's experts and their weights, both `[tokens, top_k]`. It always computes in fp32."""

    def mix(self, x: T, experts: T, weights: T, run: "RunExpert[T]") -> T:
        """Returns the weighted sum of each row's experts, `[tokens, hidden]`. Only chosen ones are run."""

    # The rest are composed of the operations above. A back end with fused kernels overrides them.
    # `into` names a module whose `linear` will take the result unchanged, so that a kernel may prepare for it.

    def add_norm(self, module: str, x: T, update: T | None, into: str = "") -> tuple[T, T]:
        """Returns the residual stream `x + update` and its norm, both `[tokens, hidden]`."""
        total = x if update is None else self.add(x, update)
        return total, self.norm(module, total)

    def gate(self, gate_up: T, size: int, gelu: bool, into: str = "") -> T:
        """Applies SwiGLU or GeGLU, from `[tokens, 2 * size]` with the gate first to `[tokens, size]`."""
        gate, up = self.split(gate_up, (size, size))
        return self.multiply(self.gelu(gate) if gelu else self.silu(gate), up)

    def attend_layer(self, layer: str, cache_layer: int, q: T, k: T, v: T, is_normed: bool) -> T:
        """Does `attend` into the layer's `out`, after its norms of each query and key head if it has them."""
        if is_normed:
            q, k = self.norm(f"{layer}.q_norm", q), self.norm(f"{layer}.k_norm", k)
        return self.attend(cache_layer, q, k, v)


RunExpert = Callable[[Ops[T], T], T]
"""Computes one expert, given an `Ops` whose `linear` uses that expert's weights, and its rows."""
