"""The pre-norm transformer layer that every family but DiffusionGemma uses, and its parts.

Activations are `[tokens, hidden]`. `name` is the prefix of a layer's weights, and `index` is the decoder layer
whose attention config and KV cache it uses.
"""

from mercury_engines.models.config import DecoderConfig, MoeConfig
from mercury_engines.models.ops import Ops, Shapes, T


def layer(
    ops: Ops[T], config: DecoderConfig, name: str, index: int, x: T, update: T | None = None
) -> tuple[T, T]:
    """Takes and returns the residual stream as `x` and `update`, so that the next norm can fuse their sum."""
    moe = _moe_of(config, index)
    x, normed = ops.add_norm(f"{name}.attention_norm", x, update, into=f"{name}.qkv")
    attended, into = attention(ops, config, name, index, normed), f"{name}.shared" if moe else name
    x, normed = ops.add_norm(f"{name}.mlp_norm", x, attended, into=f"{into}.gate_up")
    if moe is None:
        return x, mlp(ops, name, config.mlp_size, normed)
    if moe.shared_size:
        x = ops.add(x, mlp(ops, f"{name}.shared", moe.shared_size, normed))
    return x, mixture(ops, name, moe, normed, normed)


def attention(ops: Ops[T], config: DecoderConfig, name: str, index: int, normed: T) -> T:
    shape = config.attention[index]
    widths = (shape.query_width, shape.kv_width, shape.kv_width)
    if shape.values_from_keys:
        q, k = ops.split(ops.linear(f"{name}.qk", normed), widths[:2])
        v = k
    else:
        q, k, v = ops.split(ops.linear(f"{name}.qkv", normed), widths)
    if config.family.gemma:
        v = ops.unit_norm(v, shape.head_size)
    return ops.linear(f"{name}.out", ops.attend_layer(name, index, q, k, v, config.qk_norm))


def mlp(ops: Ops[T], name: str, size: int, x: T, gelu: bool = False) -> T:
    gated = ops.gate(ops.linear(f"{name}.gate_up", x), size, gelu, into=f"{name}.down")
    return ops.linear(f"{name}.down", gated)


def mixture(ops: Ops[T], name: str, moe: MoeConfig, router_in: T, x: T, gelu: bool = False) -> T:
    experts, weights = ops.route(f"{name}.router", router_in, moe)

    def run_expert(expert_ops: Ops[T], rows: T) -> T:
        return mlp(expert_ops, f"{name}.experts", moe.expert_size, rows, gelu)

    return ops.mix(x, experts, weights, run_expert)


def layer_shapes(config: DecoderConfig, name: str, index: int) -> Shapes:
    hidden, moe = config.hidden_size, _moe_of(config, index)
    shapes = attention_shapes(config, name, index) | {f"{name}.mlp_norm.weight": (hidden,)}
    if moe is None:
        return shapes | mlp_shapes(name, hidden, config.mlp_size, config.mlp_bias)
    if moe.shared_size:
        shapes |= mlp_shapes(f"{name}.shared", hidden, moe.shared_size)
    return shapes | mixture_shapes(name, hidden, moe)


def attention_shapes(config: DecoderConfig, name: str, index: int) -> Shapes:
    hidden, shape = config.hidden_size, config.attention[index]
    shapes: Shapes = {f"{name}.attention_norm.weight": (hidden,)}
    if config.qk_norm:
        shapes |= {f"{name}.{norm}.weight": (shape.head_size,) for norm in ("q_norm", "k_norm")}
    fused, kv_parts = ("qk", 1) if shape.values_from_keys else ("qkv", 2)
    outputs = shape.query_width + kv_parts * shape.kv_width
    shapes |= _linear_shapes(f"{name}.{fused}", outputs, hidden, config.qkv_bias)
    return shapes | _linear_shapes(f"{name}.out", hidden, shape.query_width, config.out_bias)


def mlp_shapes(name: str, hidden: int, size: int, bias: bool = False) -> Shapes:
    gate_up = _linear_shapes(f"{name}.gate_up", 2 * size, hidden, bias)
    return gate_up | _linear_shapes(f"{name}.down", hidden, size, bias)


def mixture_shapes(name: str, hidden: int, moe: MoeConfig) -> Shapes:
    one_expert = mlp_shapes(f"{name}.experts", hidden, moe.expert_size)
    stacked = {weight: (moe.num_experts, *shape) for weight, shape in one_expert.items()}
    return _linear_shapes(f"{name}.router", moe.num_experts, hidden, moe.sigmoid) | stacked


def _linear_shapes(module: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    shapes: Shapes = {f"{module}.weight": (outputs, inputs)}
    return shapes | {f"{module}.bias": (outputs,)} if bias else shapes


def _moe_of(config: DecoderConfig, index: int) -> MoeConfig | None:
    return config.moe if config.moe and index >= config.moe.first_layer else None
