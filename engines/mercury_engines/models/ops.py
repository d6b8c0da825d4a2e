"""The operations that networks are written against: torch runs them and the ONNX builder records them."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from mercury_engines.models.config import MoeConfig

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]


class Ops(Protocol[T]):
    """Operations on packed rows, `[tokens, features]`. `module` names a set of weights."""

    def embed(self, module: str, ids: T) -> T: ...

    def linear(self, module: str, x: T) -> T: ...

    def norm(self, module: str, x: T) -> T:
        """RMS norm over each run of features as long as the module's weight."""

    def unit_norm(self, x: T, size: int) -> T:
        """RMS norm, without a weight, over each run of `size` features."""

    def add(self, a: T, b: T) -> T: ...

    def multiply(self, a: T, b: T) -> T: ...

    def scale(self, x: T, factor: float) -> T: ...

    def select(self, flags: T, where_set: T, otherwise: T) -> T:
        """Row by row, by `[tokens]` flags of 0 or 1."""

    def dot(self, a: T, b: T) -> T:
        """Row-by-row inner product, `[tokens, 1]`."""

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]: ...

    def concat(self, parts: Sequence[T]) -> T: ...

    def silu(self, x: T) -> T: ...

    def gelu(self, x: T) -> T:
        """The tanh approximation."""

    def tanh(self, x: T) -> T: ...

    def attend(self, cache_layer: int, q: T, k: T, v: T) -> T:
        """Rotate q and k, then attend to the cached keys of `cache_layer` and to the new ones."""

    def route(self, module: str, x: T, moe: MoeConfig) -> tuple[T, T]:
        """Each row's experts and their weights, `[tokens, top_k]`. Always computed in fp32."""

    def mix(self, x: T, experts: T, weights: T, run: "Callable[[Ops[T], T], T]") -> T:
        """The weighted sum of each row's experts. Only those that were chosen are computed.

        `run` gets one expert's rows, and operations whose `linear` takes that expert's weights.
        """

    # The rest are made of those above. A back end with a fused kernel overrides them.

    def add_norm(self, module: str, x: T, update: T | None) -> tuple[T, T]:
        """The residual stream with `update` added, and its norm."""
        total = x if update is None else self.add(x, update)
        return total, self.norm(module, total)

    def gate(self, gate_up: T, size: int, gelu: bool) -> T:
        """SwiGLU or GeGLU: the activation of the first `size` features, times the rest."""
        gate, up = self.split(gate_up, (size, size))
        return self.multiply(self.gelu(gate) if gelu else self.silu(gate), up)

    def attend_normed(self, layer: str, cache_layer: int, q: T, k: T, v: T) -> T:
        """`attend`, after the layer's norms of each query head and key head."""
        q, k = self.norm(f"{layer}.q_norm", q), self.norm(f"{layer}.k_norm", k)
        return self.attend(cache_layer, q, k, v)
