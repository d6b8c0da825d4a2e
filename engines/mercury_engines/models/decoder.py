"""The decoder that all families and back ends share, from token ids to hidden states to logits."""

from mercury_engines.models import dflash, gemma, layers
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.ops import Ops, Shapes, T


def decode(
    ops: Ops[T], config: DecoderConfig, tokens: T, conditioning: Conditioning[T] | None
) -> T:
    """Maps ids `[tokens]` to hidden states `[tokens, hidden]`. Only DiffusionGemma takes `conditioning`."""
    x = (
        gemma.embed(ops, config, tokens, conditioning)
        if conditioning
        else ops.embed("embed", tokens)
    )
    update, wanted, states = None, config.dflash.target_states if config.dflash else (), {}
    for index in range(config.num_layers):
        if index in wanted:
            states[index] = x = x if update is None else ops.add(x, update)
            update = None
        if conditioning:
            x = gemma.layer(ops, config, f"layers.{index}", index, x, conditioning.on_canvas)
        else:
            x, update = layers.layer(ops, config, f"layers.{index}", index, x, update)
    x, hidden = ops.add_norm("norm", x, update)
    if config.dflash:
        states |= {config.num_layers: x, config.num_layers + 1: hidden}
        dflash.store_context(ops, config, config.dflash, [states[index] for index in wanted])
    return hidden


def head(ops: Ops[T], config: DecoderConfig, hidden: T) -> T:
    """Maps hidden states `[rows, hidden]` to logits `[rows, vocab]`."""
    logits = ops.linear("head", hidden)
    if cap := config.logit_cap:
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap)
    return logits


def decoder_shapes(config: DecoderConfig) -> Shapes:
    """Returns the shape of every weight that `decode` and `head` read."""
    table = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {"embed.weight": table}
    if config.family.gemma:
        shapes |= gemma.conditioning_shapes(config)
    layer_shapes = gemma.layer_shapes if config.family.gemma else layers.layer_shapes
    for index in range(config.num_layers):
        shapes |= layer_shapes(config, f"layers.{index}", index)
    return shapes | {"norm.weight": (config.hidden_size,), "head.weight": table}
