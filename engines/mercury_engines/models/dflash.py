"""The networks of a DFlash drafter (arXiv 2602.06036), and the two heads that DSpark adds (arXiv 2607.05147).

The drafter's keys and values for finished text are a function of the target's hidden states. The target's
forward pass therefore computes them, as further layers of its own KV cache, and they are shared, evicted and
rolled back with its pages.
"""

from collections.abc import Sequence

from mercury_engines.models import layers
from mercury_engines.models.config import DecoderConfig, DFlashConfig
from mercury_engines.models.ops import Ops, Shapes, T


def store_context(
    ops: Ops[T], target: DecoderConfig, config: DFlashConfig, states: Sequence[T]
) -> None:
    """Records each drafter layer's keys and values, from the target's states, each `[tokens, hidden]`.

    These two norms take the target's epsilon. Their inputs are large enough for it to make no difference.
    """
    context = ops.norm("drafter.hidden_norm", ops.linear("drafter.fc", ops.concat(states)))
    for index, shape in enumerate(config.layers.attention):
        name = f"drafter.layers.{index}"
        k, v = ops.split(ops.linear(f"{name}.kv", context), (shape.kv_width, shape.kv_width))
        ops.store(target.num_layers + index, ops.norm(f"{name}.k_norm", k), v)


def denoise_block(ops: Ops[T], target: DecoderConfig, config: DFlashConfig, tokens: T) -> T:
    """Maps each block's newest token and masks, `[rows]`, to states, `[rows, hidden]`."""
    x, update = ops.embed("drafter.embed" if config.has_embedding else "embed", tokens), None
    for index, shape in enumerate(config.layers.attention):
        name = f"drafter.layers.{index}"
        x, normed = ops.add_norm(f"{name}.attention_norm", x, update)
        k, v = ops.split(ops.linear(f"{name}.kv", normed), (shape.kv_width, shape.kv_width))
        q = ops.linear(f"{name}.q", normed)
        attended = ops.attend_layer(name, target.num_layers + index, q, k, v, is_normed=True)
        update = ops.linear(f"{name}.out", attended)
        x, normed = ops.add_norm(f"{name}.mlp_norm", x, update, into=f"{name}.gate_up")
        update = layers.mlp(ops, name, config.layers.mlp_size, normed)
    return ops.add_norm("drafter.norm", x, update)[1]


def draft_head(ops: Ops[T], config: DFlashConfig, states: T) -> T:
    """Maps `[rows, hidden]` to logits `[rows, draft_vocab]`."""
    return ops.linear("drafter.head" if config.has_head else "head", states)


def sequential_heads(ops: Ops[T], config: DFlashConfig, states: T, previous: T) -> dict[str, T]:
    """Returns those of DSpark's outputs that the drafter has, given the token before each row, `[rows]`.

    `bias` is added to the row's logits, and `confidence`, `[rows, 1]`, is the log-odds of its acceptance.
    """
    outputs, features = {}, [states]
    if config.markov_rank:
        latent = ops.embed("drafter.markov_embed", previous)
        outputs["bias"] = ops.linear("drafter.markov_head", latent)
        if config.confidence_reads_markov:
            features.append(latent)
    if config.has_confidence:
        outputs["confidence"] = ops.linear("drafter.confidence", ops.concat(features))
    return outputs


def sequential_outputs(config: DFlashConfig) -> list[str]:
    heads = {"bias": config.markov_rank, "confidence": config.has_confidence}
    return [name for name, is_there in heads.items() if is_there]


def dflash_shapes(config: DFlashConfig) -> Shapes:
    own, rank = config.layers, config.markov_rank
    hidden = own.hidden_size
    shapes: Shapes = {
        "fc.weight": (hidden, len(config.target_states) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    for index, shape in enumerate(own.attention):
        name = f"layers.{index}"
        for key, (outputs, *inputs) in layers.layer_shapes(own, name, index).items():
            if ".qkv." in key:  # Finished text needs no queries, so they are a matmul of their own.
                shapes[key.replace("qkv", "q")] = (shape.query_width, *inputs)
                key, outputs = key.replace("qkv", "kv"), 2 * shape.kv_width
            shapes[key] = (outputs, *inputs)
    if config.has_embedding:
        shapes["embed.weight"] = (own.vocab_size, hidden)
    if config.has_head:
        shapes["head.weight"] = (config.vocab_size, hidden)
    if rank:
        shapes["markov_embed.weight"] = (own.vocab_size, rank)
        shapes["markov_head.weight"] = (config.vocab_size, rank)
    if config.has_confidence:
        shapes["confidence.weight"] = (
            1,
            hidden + rank if config.confidence_reads_markov else hidden,
        )
        shapes["confidence.bias"] = (1,)
    return {f"drafter.{name}": shape for name, shape in shapes.items()}
