"""The decoder, written once against `Ops`: torch runs it and the ONNX builder records it."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from mercury_engines.models.config import DecoderConfig

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]


class Ops(Protocol[T]):
    """Operations on packed rows, `[tokens, features]`. `module` names a set of weights."""

    def embed(self, module: str, ids: T) -> T: ...

    def linear(self, module: str, x: T) -> T: ...

    def norm(self, module: str, x: T) -> T:
        """RMS norm over each run of features as long as the module's weight."""

    def add(self, a: T, b: T) -> T: ...

    def dot(self, a: T, b: T) -> T:
        """Row-by-row inner product, `[tokens, 1]`."""

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]: ...

    def concat(self, parts: Sequence[T]) -> T: ...

    def swiglu(self, gate: T, up: T) -> T: ...

    def attend(self, cache_layer: int, q: T, k: T, v: T) -> T:
        """Rotate q and k, then attend to the cached keys of `cache_layer` and to the new ones."""


def decode(ops: Ops[T], config: DecoderConfig, tokens: T) -> T:
    """Token ids `[tokens]` to final hidden states `[tokens, hidden]`."""
    x = ops.embed("embed", tokens)
    for index in range(config.num_layers):
        x = layer(ops, config, f"layers.{index}", index, x)
    return ops.norm("norm", x)


def layer(ops: Ops[T], config: DecoderConfig, name: str, cache_layer: int, x: T) -> T:
    qkv = ops.linear(f"{name}.qkv", ops.norm(f"{name}.attention_norm", x))
    q, k, v = ops.split(qkv, (config.query_width, config.kv_width, config.kv_width))
    if config.qk_norm:
        q, k = ops.norm(f"{name}.q_norm", q), ops.norm(f"{name}.k_norm", k)
    x = ops.add(x, ops.linear(f"{name}.out", ops.attend(cache_layer, q, k, v)))
    return ops.add(x, mlp(ops, name, config.mlp_size, ops.norm(f"{name}.mlp_norm", x)))


def mlp(ops: Ops[T], name: str, size: int, x: T) -> T:
    gate, up = ops.split(ops.linear(f"{name}.gate_up", x), (size, size))
    return ops.linear(f"{name}.down", ops.swiglu(gate, up))


def decoder_shapes(config: DecoderConfig) -> Shapes:
    """Every weight that `decode` and the head read, in the order of use."""
    table = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {"embed.weight": table}
    for index in range(config.num_layers):
        shapes |= layer_shapes(config, f"layers.{index}")
    return shapes | {"norm.weight": (config.hidden_size,), "head.weight": table}


def layer_shapes(config: DecoderConfig, name: str) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {f"{name}.{norm}.weight": (hidden,) for norm in ("attention_norm", "mlp_norm")}
    if config.qk_norm:
        shapes |= {f"{name}.{norm}.weight": (config.head_size,) for norm in ("q_norm", "k_norm")}
    for module, outputs, inputs, has_bias in (
        ("qkv", config.query_width + 2 * config.kv_width, hidden, config.qkv_bias),
        ("out", hidden, config.query_width, config.out_bias),
        ("gate_up", 2 * config.mlp_size, hidden, config.mlp_bias),
        ("down", hidden, config.mlp_size, config.mlp_bias),
    ):
        shapes[f"{name}.{module}.weight"] = (outputs, inputs)
        if has_bias:
            shapes[f"{name}.{module}.bias"] = (outputs,)
    return shapes
