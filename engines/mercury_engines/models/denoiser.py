"""The draft model for speculative decoding: a small masked-diffusion network on a frozen base model.

`denoise` processes a whole block of positions, called slots, at once. It has no KV cache of its own: its layers
attend to the base model's, and to the block in both directions. `read_out` then turns one slot's state into
logits, given the token to its left, which keeps neighbouring draft tokens coherent.
"""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.layers import layer, layer_shapes, mlp
from mercury_engines.models.ops import Ops, Shapes, T

MAX_MATCH = 6
"""N-gram matches of this many tokens or more look alike to the denoiser."""
REVEALED = MAX_MATCH + 1
"""The state id of a filled slot. A masked slot has 0, and one seeded by an n-gram match has its length."""


@dataclass(frozen=True, kw_only=True)
class DenoiserConfig:
    """A denoiser's sizes. Its fields are stored in `mercury.json` and hashed into the model's fingerprint."""

    block_size: int
    steps: int
    """The number of denoising passes over a block, unless a request sets its own."""
    cache_layers: tuple[int, ...]
    """For each denoiser layer, the base layer whose keys and values it reads."""
    mlp_size: int
    vocab_size: int
    """The number of common tokens that it can draft, besides the one that an n-gram match suggests."""
    window: int
    """Cached tokens further back than this are not read, which bounds the cost of drafting."""

    def layer_config(self, base: DecoderConfig) -> DecoderConfig:
        return replace(
            base,
            mlp_size=self.mlp_size,
            qkv_bias=False,
            out_bias=False,
            mlp_bias=False,
            qk_norm=False,
        )


class Block(NamedTuple, Generic[T]):
    """The input of `denoise`, with one row per slot."""

    hidden: T
    """`[slots, hidden]`: the base model's last hidden state."""
    chosen: T
    """`[slots]`: the token that the base model chose from that state."""
    tokens: T
    """`[slots]`: the revealed or seeded token, or `chosen` again where the slot is masked."""
    states: T
    """`[slots]`: the state id, as `REVEALED` describes."""
    slots: T
    """`[slots]`: the slot's index in its block."""


class Slot(NamedTuple, Generic[T]):
    """The input of `read_out`, with one row per slot."""

    state: T
    """`[slots, hidden]`: the slot's row of the result of `denoise`."""
    previous: T
    """`[slots]`: the token to the slot's left."""
    hint: T
    """`[slots]`: the token that followed the longest earlier n-gram match, or `previous` if there is none."""
    match: T
    """`[slots]`: the length of that match, up to `MAX_MATCH`."""


def denoise(ops: Ops[T], base: DecoderConfig, config: DenoiserConfig, block: Block[T]) -> T:
    """Runs one denoising pass, and returns each slot's state, `[slots, hidden]`."""
    hidden = ops.norm("denoiser.hidden_norm", block.hidden)
    inputs = [hidden, _embed(ops, block.chosen), _embed(ops, block.tokens)]
    x = ops.linear("denoiser.input", ops.concat(inputs))
    x = ops.add(x, ops.embed("denoiser.state_embed", block.states))
    x = ops.add(x, ops.embed("denoiser.slot_embed", block.slots))
    for index, cache_layer in enumerate(config.cache_layers):
        name = f"denoiser.layers.{index}"
        x = ops.add(*layer(ops, config.layer_config(base), name, cache_layer, x))
    return x


def read_out(ops: Ops[T], config: DenoiserConfig, slot: Slot[T]) -> tuple[T, T]:
    """Returns logits `[slots, vocab + 1]`, the last for the hint, and a confidence correction `[slots, 1]`."""
    hint = _embed(ops, slot.hint)
    x = ops.linear("denoiser.readout.input", ops.concat([_embed(ops, slot.previous), hint]))
    x = ops.add(ops.add(x, slot.state), ops.embed("denoiser.match_embed", slot.match))
    normed = ops.norm("denoiser.readout.mlp_norm", x)
    x = ops.add(x, mlp(ops, "denoiser.readout", config.mlp_size, normed))
    x = ops.norm("denoiser.norm", x)
    copy, correction = ops.split(ops.linear("denoiser.gates", x), (1, 1))
    hint_logit = ops.add(ops.dot(x, ops.embed("head", slot.hint)), copy)
    return ops.concat([ops.linear("denoiser.head", x), hint_logit]), correction


def _embed(ops: Ops[T], ids: T) -> T:
    return ops.norm("denoiser.embed_norm", ops.embed("embed", ids))


def denoiser_shapes(base: DecoderConfig, config: DenoiserConfig) -> Shapes:
    """Returns the trained weights' shapes. `denoiser.head` is omitted: it is rows of the base model's head."""
    hidden = base.hidden_size
    modules: Shapes = {
        "hidden_norm": (hidden,),
        "embed_norm": (hidden,),
        "input": (hidden, 3 * hidden),
        "state_embed": (REVEALED + 1, hidden),
        "slot_embed": (config.block_size, hidden),
        "match_embed": (MAX_MATCH + 1, hidden),
        "readout.input": (hidden, 2 * hidden),
        "readout.mlp_norm": (hidden,),
        "readout.gate_up": (2 * config.mlp_size, hidden),
        "readout.down": (hidden, config.mlp_size),
        "norm": (hidden,),
        "gates": (2, hidden),
    }
    shapes = {f"denoiser.{module}.weight": shape for module, shape in modules.items()}
    for index, cache_layer in enumerate(config.cache_layers):
        shapes |= layer_shapes(config.layer_config(base), f"denoiser.layers.{index}", cache_layer)
    return shapes
