"""The one decoder: token ids to hidden states, and hidden states to logits."""

from mercury_engines.models import gemma, layers
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.ops import Ops, Shapes, T


def decode(
    ops: Ops[T], config: DecoderConfig, tokens: T, conditioning: Conditioning[T] | None
) -> T:
    """`[tokens]` to `[tokens, hidden]`. DiffusionGemma, and no other family, takes `conditioning`."""
    x = (
        gemma.embed(ops, config, tokens, conditioning)
        if conditioning
        else ops.embed("embed", tokens)
    )
    update = None
    for index in range(config.num_layers):
        if conditioning:
            x = gemma.layer(ops, config, f"layers.{index}", index, x, conditioning.on_canvas)
        else:
            x, update = layers.layer(ops, config, f"layers.{index}", index, x, update)
    return ops.add_norm("norm", x, update)[1]


def head(ops: Ops[T], config: DecoderConfig, hidden: T) -> T:
    logits = ops.linear("head", hidden)
    if cap := config.logit_cap:
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap)
    return logits


def decoder_shapes(config: DecoderConfig) -> Shapes:
    """Every weight that `decode` and `head` read."""
    table = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {"embed.weight": table}
    if config.family.gemma:
        shapes |= gemma.conditioning_shapes(config)
    for index in range(config.num_layers):
        shapes |= (gemma if config.family.gemma else layers).layer_shapes(
            config, f"layers.{index}", index
        )
    return shapes | {"norm.weight": (config.hidden_size,), "head.weight": table}
