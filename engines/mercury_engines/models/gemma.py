"""DiffusionGemma's text model. Finished text and the canvas share a forward pass, with a flag on each row."""

from typing import Generic, NamedTuple

from mercury_engines.models import layers
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.ops import Ops, Shapes, T

_NORMS = ("attended", "mlp", "dense", "router", "experts", "mixed", "summed")


class Conditioning(NamedTuple, Generic[T]):
    """The self-conditioning input, through which a denoising step sees the previous step's prediction."""

    added: T
    """`[tokens, hidden]`: the previous step's expected embedding, or zeros."""
    on_canvas: T
    """`[tokens]`: 1 for a position that is being denoised, 0 for finished text."""


def embed(ops: Ops[T], config: DecoderConfig, tokens: T, conditioning: Conditioning[T]) -> T:
    """Maps ids `[tokens]` to `[tokens, hidden]`, with self-conditioning added to the canvas rows."""
    hidden = config.hidden_size
    x = ops.scale(ops.embed("embed", tokens), hidden**0.5)
    signal = ops.norm("conditioning.norm", ops.scale(conditioning.added, hidden**0.5))
    conditioned = ops.add(x, layers.mlp(ops, "conditioning", config.mlp_size, signal, gelu=True))
    return ops.select(conditioning.on_canvas, ops.unit_norm(conditioned, hidden), x)


def layer(ops: Ops[T], config: DecoderConfig, name: str, index: int, x: T, on_canvas: T) -> T:
    """Runs a layer on `[tokens, hidden]`. Each branch is normed on both sides; an MLP runs beside the MoE."""
    assert config.moe is not None

    def norm(which: str, rows: T) -> T:
        return ops.norm(f"{name}.{which}_norm", rows)

    attended = layers.attention(ops, config, name, index, norm("attention", x))
    x = ops.add(x, norm("attended", attended))
    dense = layers.mlp(ops, name, config.mlp_size, norm("mlp", x), gelu=True)
    router_input = ops.scale(norm("router", x), config.hidden_size**-0.5)
    mixed = layers.mixture(ops, name, config.moe, router_input, norm("experts", x), gelu=True)
    x = ops.add(x, norm("summed", ops.add(norm("dense", dense), norm("mixed", mixed))))
    return ops.multiply(x, ops.embed(f"{name}.scalar", on_canvas))


def conditioning_shapes(config: DecoderConfig) -> Shapes:
    hidden = config.hidden_size
    shapes = layers.mlp_shapes("conditioning", hidden, config.mlp_size)
    return shapes | {"conditioning.norm.weight": (hidden,)}


def layer_shapes(config: DecoderConfig, name: str, index: int) -> Shapes:
    assert config.moe is not None
    hidden = config.hidden_size
    return {
        **layers.attention_shapes(config, name, index),
        **{f"{name}.{which}_norm.weight": (hidden,) for which in _NORMS},
        **layers.mlp_shapes(name, hidden, config.mlp_size),
        **layers.mixture_shapes(name, hidden, config.moe),
        f"{name}.router.scale": (config.moe.num_experts,),
        f"{name}.scalar.weight": (2, 1),
    }
