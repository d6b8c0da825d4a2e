"""A decoder's sizes and settings, read from a checkpoint's `config.json`.

Fingerprints hash these classes' `repr`, so renaming or reordering a field orphans builds and calibrations.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.models.families import FAMILIES, Decoding, Family
from mercury_engines.models.rope import Rope, read_rope, scaled_length

_ALWAYS_REQUIRED = {"use_sliding_window": False, "rope_interleaved": False}


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The attention settings of one layer."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None
    """The sliding window: a block attends to itself and to the `window - 1` keys before it."""
    values_from_keys: bool = False
    # Only a DFlash drafter's layers set the fields below, and its own fingerprint covers them.
    is_causal: bool = field(default=False, repr=False)
    """A query sees no later key, even within its block."""
    window_from_query: bool = field(default=False, repr=False)
    """The window counts back from each query, and not from the start of its block."""

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """The settings of a model's mixture-of-experts layers."""

    num_experts: int
    top_k: int
    expert_size: int
    first_layer: int = 0
    shared_size: int = 0
    sigmoid: bool = False
    """Whether router scores are sigmoids, with a bias that affects only the selection, or a softmax."""
    num_groups: int = 1
    top_groups: int = 1
    normalise: bool = True
    scale: float = 1.0
    capacity: int = field(default=0, repr=False)
    """If set, each `routing_block` tokens first keep this many experts, and then each token chooses."""
    routing_block: int = field(default=0, repr=False)


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A whole decoder's settings, in the same form for every family."""

    architecture: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    attention: tuple[AttentionConfig, ...]
    """One entry for each layer."""
    max_positions: int
    norm_eps: float
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False
    moe: MoeConfig | None = None
    logit_cap: float | None = None
    # The fields below affect no graph, so `repr=False` keeps them out of the model's fingerprint.
    decoding: Decoding = field(repr=False)
    eos_token_ids: frozenset[int] = field(repr=False)
    scaled_positions: int = field(default=0, repr=False)
    """The longest context that may be requested, if RoPE scaling extends it past `max_positions`."""
    dflash: "DFlashConfig | None" = field(default=None, repr=False)
    """A drafter whose keys and values each forward pass computes too, as further layers of the KV cache."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @property
    def num_layers(self) -> int:
        return len(self.attention)

    @property
    def cache_layers(self) -> tuple[AttentionConfig, ...]:
        """The layers of the KV cache: the decoder's, and then any drafter's."""
        return self.attention + (self.dflash.layers.attention if self.dflash else ())

    @property
    def routing_block(self) -> int:
        """How many tokens are routed to experts together, or 0 if each is routed alone."""
        return self.moe.routing_block if self.moe else 0

    @property
    def attention_kinds(self) -> list[AttentionConfig]:
        """The distinct attention configs. Layers of one kind share their rotary tables and their mask."""
        return list(dict.fromkeys(self.cache_layers))

    @property
    def layer_heads(self) -> list[tuple[int, int]]:
        return [(layer.num_kv_heads, layer.head_size) for layer in self.cache_layers]

    @property
    def cache_width(self) -> int:
        """The number of elements that one token takes in the KV cache, over all layers."""
        return 2 * sum(layer.kv_width for layer in self.cache_layers)


@dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    """A drafter that denoises a block in one pass, over keys and values made from its target's states."""

    layers: DecoderConfig
    """The sizes of its own layers, which are Qwen3's."""
    target_states: tuple[int, ...]
    """The target's states that it reads: 0 is the embedding, and `i + 1` the residual stream after layer i.

    One more than the last of those is the output of the final norm.
    """
    mask_token_id: int
    block_size: int
    shifted: bool
    """Whether each row predicts the next position, and not its own."""
    vocab_size: int
    """The columns of its head, which may cover only part of the target's vocabulary."""
    markov_rank: int
    """The rank of DSpark's bias from the previous token, or 0."""
    has_confidence: bool
    confidence_reads_markov: bool
    # These depend on which tensors the checkpoint stores.
    has_embedding: bool = False
    has_head: bool = False

    @property
    def num_drafts(self) -> int:
        return self.block_size if self.shifted else self.block_size - 1


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    with naming_faults(path):
        return parse_config(read_json(path))


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Turns the errors of parsing a config into one that names its file."""
    try:
        yield
    except KeyError as error:
        raise MercuryError(f"{path} lacks the key {error}") from error
    except (TypeError, ValueError) as error:
        raise MercuryError(f"{path}: {error}") from error


def id_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or [])


def context_length(
    config: DecoderConfig, max_model_len: int | None, kv_cache_tokens: int | None
) -> int:
    """Returns the longest sequence to accept. One sequence must always fit in the KV cache on its own."""
    for limit, limit_name in (
        (max(config.max_positions, config.scaled_positions), "the model was trained for"),
        (kv_cache_tokens, "kv_cache_tokens is"),
    ):
        if max_model_len and limit and max_model_len > limit:
            raise MercuryError(f"max_model_len is {max_model_len}, but {limit_name} {limit}")
    return max_model_len or min(
        filter(None, (config.max_positions, config.decoding.usable_context, kv_cache_tokens))
    )


def is_drafter(stored: Mapping[str, Any]) -> bool:
    """Whether a config is that of a drafter which reads its target's hidden states."""
    architecture = str((stored.get("architectures") or [""])[0]).lower()
    return "speculators_model_type" in stored or any(
        word in architecture for word in ("dflash", "dspark", "eagle")
    )


def parse_config(stored: Mapping[str, Any]) -> DecoderConfig:
    architecture = (stored.get("architectures") or [None])[0]
    if is_drafter(stored):
        raise ValueError("this is a drafter; serve its target, and name this one with draft_model")
    if architecture not in FAMILIES:
        raise ValueError(
            f"architecture {architecture!r} is not supported; use one of {', '.join(FAMILIES)}"
        )
    family = FAMILIES[architecture]
    raw = _standard_keys(stored, family)
    hidden_size, num_layers = _size(raw, "hidden_size"), _size(raw, "num_hidden_layers")
    block_size = _size(raw, "block_size") if "block_size" in raw else family.decoding.block_size
    if family.gemma:
        attention = _gemma_attention(raw, num_layers)
    else:
        window = _size(raw, "window") if family.keys.get("window") in raw else None
        attention = (replace(_attention(raw), window=window),) * num_layers
    decoding = replace(family.decoding, block_size=block_size)
    if family.with_indels and "delete_token_id" in raw:
        indel_ids = _size(raw, "delete_token_id"), _size(raw, "split_token_id")
        decoding = replace(family.with_indels, block_size=block_size, indel_ids=indel_ids)
    return DecoderConfig(
        architecture=architecture,
        vocab_size=_size(raw, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=_size(raw, "intermediate_size"),
        attention=attention,
        max_positions=_size(raw, "max_position_embeddings"),
        scaled_positions=scaled_length(raw),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        qkv_bias=bool(raw.get("qkv_bias") or raw.get("attention_bias")),
        out_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        qk_norm=bool(raw.get("use_qk_norm")),
        tied_head=bool(raw.get("tie_word_embeddings")),
        moe=_moe(raw, block_size) if raw.get("num_experts") or family.gemma else None,
        logit_cap=raw.get("final_logit_softcapping"),
        decoding=decoding,
        eos_token_ids=id_set(stored.get("eos_token_id")) | id_set(raw.get("eos_token_id")),
    )


def _standard_keys(stored: Mapping[str, Any], family: Family) -> dict[str, Any]:
    given = {k: v for k, v in {**stored, **stored.get("text_config", {})}.items() if v is not None}
    renamed = {key: given[alias] for key, alias in family.keys.items() if alias in given}
    raw = {**family.defaults, **given, **renamed, **family.fixed}
    activation = {"hidden_act": family.defaults.get("hidden_act", "silu")}
    for key, value in {**_ALWAYS_REQUIRED, **activation, **family.requires}.items():
        if raw.get(key, value) != value:
            raise ValueError(
                f"{key} {raw[key]!r:.60} is not supported; use a checkpoint with {key} {value!r}"
            )
    if raw.get("use_bidirectional_attention") == "all":
        raise ValueError(
            "use_bidirectional_attention 'all' is not supported, since it has no exact cache"
        )
    return raw


def _size(raw: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = raw[key] if default is None else raw.get(key) or default
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} must be a positive integer, not {value!r}")
    return value


def _attention(raw: Mapping[str, Any]) -> AttentionConfig:
    num_heads = _size(raw, "num_attention_heads")
    head_size = _size(raw, "head_dim", _size(raw, "hidden_size") // num_heads)
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=_size(raw, "num_key_value_heads", num_heads),
        head_size=head_size,
        rope=read_rope(raw, head_size),
        scale=head_size**-0.5,
    )


def _gemma_attention(raw: Mapping[str, Any], num_layers: int) -> tuple[AttentionConfig, ...]:
    """Gemma mixes sliding-window layers with full-attention ones of larger heads. The last is always full."""
    types = raw.get("layer_types") or [
        "sliding_attention" if (i + 1) % 6 else "full_attention" for i in range(num_layers)
    ]
    full_sizes = {
        "head_dim": raw.get("global_head_dim", 512),
        "num_key_value_heads": raw.get("num_global_key_value_heads") or raw["num_key_value_heads"],
    }
    per_layer = {int(index): sizes for index, sizes in raw.get("per_layer_config", {}).items()}
    layers = []
    for index, kind in enumerate([*types[: num_layers - 1], "full_attention"]):
        full = kind == "full_attention"
        sizes = (
            per_layer.get(index, {}) if "per_layer_config" in raw else full_sizes if full else {}
        )
        layer = _attention({**raw, **sizes, "rope_parameters": raw["rope_parameters"][kind]})
        window = None if full else _size(raw, "sliding_window")
        layers.append(replace(layer, scale=1.0, window=window, values_from_keys=full))
    return tuple(layers)


def _moe(raw: Mapping[str, Any], block_size: int | None) -> MoeConfig:
    expert_size = _size(raw, "moe_intermediate_size")
    if isinstance(kinds := raw.get("moe_layer_freq"), list) and not all(kinds):
        raise ValueError("moe_layer_freq with dense layers is not supported")
    moe = MoeConfig(
        num_experts=_size(raw, "num_experts"),
        top_k=_size(raw, "num_experts_per_tok"),
        expert_size=expert_size,
        first_layer=raw.get("first_k_dense_replace", 0),
        shared_size=raw.get("num_shared_experts", 0) * expert_size,
        sigmoid=raw.get("score_function") == "sigmoid",
        num_groups=_size(raw, "n_group", 1),
        top_groups=_size(raw, "topk_group", 1),
        normalise=bool(raw.get("norm_topk_prob")),
        scale=float(raw.get("routed_scaling_factor", 1.0)),
    )
    if "expert_capacity" not in raw:
        return moe
    capacity = _size(raw, "expert_capacity")
    if not (block_size and moe.top_k <= capacity <= moe.num_experts):
        raise ValueError("expert_capacity must be from num_experts_per_tok to num_experts")
    return replace(moe, capacity=capacity, routing_block=block_size, num_groups=1, top_groups=1)
