"""The supported architectures. Each is an entry in `FAMILIES`, with its settings and its tensor names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Names = Mapping[str, tuple[str, ...]]
"""Maps each of the decoder's weights to the stored tensors that are concatenated to make it.

A key is either a module, which stands for its `.weight` and `.bias`, or the full name of one tensor.
`{i}` stands for a layer's index and `{e}` for an expert's. The experts' weights are stacked.
"""


def _in_layer(prefix: str, names: Names) -> Names:
    return {
        f"layers.{{i}}.{name}": tuple(f"{prefix}.{{i}}.{part}" for part in parts)
        for name, parts in names.items()
    }


def _mlp_names(prefix: str, stored: str) -> Names:
    return {
        f"{prefix}gate_up": (f"{stored}.gate_proj", f"{stored}.up_proj"),
        f"{prefix}down": (f"{stored}.down_proj",),
    }


def _standard_names(
    root: str = "model", head: str = "lm_head", layer: Names | None = None
) -> Names:
    standard = {
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "q_norm": ("self_attn.q_norm",),
        "k_norm": ("self_attn.k_norm",),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "router": ("mlp.gate",),
        **_mlp_names("", "mlp"),
        **_mlp_names("experts.", "mlp.experts.{e}"),
    }
    ends = {"embed": (f"{root}.embed_tokens",), "norm": (f"{root}.norm",), "head": (head,)}
    return ends | dict(_in_layer(f"{root}.layers", {**standard, **(layer or {})}))


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How a family's reference implementation decodes. These are the defaults of rung `high`."""

    methods: tuple[str, ...] = ("autoregressive",)
    """The first is the default, unless `method_in_hub_id` is set."""
    method_in_hub_id: Mapping[str, str] = field(default_factory=dict)
    """For variants that share one config, maps a word in the hub id to the method that it implies."""
    causal_context: bool = True
    """Whether attention over finished text is causal. Otherwise each token sees all of its own block."""
    blocks_from_prompt: bool = True
    """Whether blocks are counted from the end of the prompt, and not from its start."""
    full_last_block: bool = False
    """Whether the last block is denoised at its full size, even past the length limit."""
    shifted: bool = False
    """Whether the logits of row j - 1 predict position j, as in an autoregressive model."""
    seed: Literal["none", "drawn", "greedy"] = "none"
    """How the forward pass over finished text chooses the next block's first token, if it does."""
    block_size: int | None = 32
    """None makes the whole answer one block."""
    slides: bool = False
    """Whether the block starts at the first mask, and moves on as that is filled in."""
    sub_block_size: int | None = None
    threshold: float | None = None
    lower_thresholds: Mapping[str, float] = field(default_factory=dict)
    """By rung, if they were measured for the model. Otherwise the lower rungs have fixed settings."""
    step_cap: int | None = None
    """The most steps for each 32 tokens, unless a request sets its own pace."""
    threshold_inclusive: bool = False
    tempered_confidence: bool = False
    """Whether confidence is measured after temperature, top-k and top-p have been applied."""
    order: str = "confidence"
    schedule: str = "linear"
    editing_threshold: float | None = None
    """Set if the family can edit revealed tokens, which it does above this confidence."""
    editing_in_hub_id: Mapping[str, bool] = field(default_factory=dict)
    """For variants that share one config, maps a word in the hub id to whether it was trained to edit."""
    indel_ids: tuple[int, int] | None = None
    """The tokens with which the model deletes a position, and inserts a mask before one."""
    usable_context: int | None = None
    mask_token_id: int | None = None
    """Used only if neither the config nor the tokenizer names the mask token."""
    mask_text: str | None = None
    stop_texts: tuple[str, ...] = ()
    """Tokens that end a turn although the config does not list them."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """What sets one architecture apart from a plain Llama."""

    names: Names = field(default_factory=_standard_names)
    keys: Mapping[str, str] = field(default_factory=dict)
    """Maps standard config keys to this family's names for them."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for the standard keys that the config leaves out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Values for the standard keys that the family's own code ignores."""
    requires: Mapping[str, Any] = field(default_factory=dict)
    """Config keys that must be absent or have these values, since the decoder implements no others."""
    gemma: bool = False
    decoding: Decoding = field(default_factory=Decoding)
    with_indels: Decoding | None = None
    """Replaces `decoding` if the config names a token that deletes."""


SLIDING_BLOCK = Decoding(
    methods=("block", "verify", "autoregressive"),
    shifted=True,
    slides=True,
    order="left_first",
    editing_threshold=0.0,
)
"""How any causal family decodes once `mercury convert --method block` has trained it."""

_QWEN2 = {"qkv_bias": True}
_QWEN3 = {"use_qk_norm": True}
_CHATML = ("<|im_end|>", "<|endoftext|>")
_BLOCK_CAUSAL = Decoding(
    methods=("block",),
    causal_context=False,
    blocks_from_prompt=False,
    full_last_block=True,
    tempered_confidence=True,
)
_QWEN3_MOE = Family(
    keys={"num_experts": "num_local_experts"},
    defaults=_QWEN3,
    requires={"decoder_sparse_step": 1, "mlp_only_layers": []},
)
_SDAR = replace(
    _QWEN3_MOE,
    decoding=replace(
        _BLOCK_CAUSAL, block_size=4, threshold=0.85, mask_token_id=151669, stop_texts=_CHATML
    ),
)
_A2D = Decoding(
    methods=("masked", "block"),
    method_in_hub_id={"mdlm": "masked", "bd3lm": "block"},
    causal_context=False,
    schedule="rounded",
    mask_text="<|mask|>",
    stop_texts=_CHATML,
)
_LLADA2 = replace(_BLOCK_CAUSAL, mask_token_id=156895, stop_texts=("<|role_end|>",))
_LLADA_UNSUPPORTED = (
    "alibi",
    "include_bias",
    "include_qkv_bias",
    "attention_layer_norm",
    "input_emb_norm",
    "scale_logits",
)
_LLADA_LAYER: Names = {
    "attention_norm": ("attn_norm",),
    "qkv": ("q_proj", "k_proj", "v_proj"),
    "out": ("attn_out",),
    "mlp_norm": ("ff_norm",),
    "gate_up": ("ff_proj", "up_proj"),
    "down": ("ff_out",),
}
_LLADA2_LAYER: Names = {
    "qkv": ("attention.query_key_value",),
    "q_norm": ("attention.query_layernorm",),
    "k_norm": ("attention.key_layernorm",),
    "out": ("attention.dense",),
    "router.bias": ("mlp.gate.expert_bias",),
    **_mlp_names("shared.", "mlp.shared_experts"),
}
_GEMMA_LAYER: Names = {
    "qk": ("self_attn.q_proj", "self_attn.k_proj"),
    "attended_norm": ("post_attention_layernorm",),
    "mlp_norm": ("pre_feedforward_layernorm",),
    "dense_norm": ("post_feedforward_layernorm_1",),
    "experts_norm": ("pre_feedforward_layernorm_2",),
    "mixed_norm": ("post_feedforward_layernorm_2",),
    "summed_norm": ("post_feedforward_layernorm",),
    "router": ("router.proj",),
    "router_norm.weight": ("router.scale",),
    "router.scale": ("router.per_expert_scale",),
    "experts.gate_up.weight": ("experts.gate_up_proj",),
    "experts.down.weight": ("experts.down_proj",),
}

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": Family(),
    "Qwen2ForCausalLM": Family(defaults=_QWEN2),
    "Qwen3ForCausalLM": Family(defaults=_QWEN3),
    "Qwen3MoeForCausalLM": _QWEN3_MOE,
    "MistralForCausalLM": Family(keys={"window": "sliding_window"}),
    "LLaDAModelLM": Family(
        names={
            "embed": ("model.transformer.wte",),
            "norm": ("model.transformer.ln_f",),
            "head": ("model.transformer.ff_out",),
            **_in_layer("model.transformer.blocks", _LLADA_LAYER),
        },
        keys={
            "hidden_size": "d_model",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "num_key_value_heads": "n_kv_heads",
            "intermediate_size": "mlp_hidden_size",
            "vocab_size": "embedding_size",
            "max_position_embeddings": "max_sequence_length",
            "tie_word_embeddings": "weight_tying",
            "hidden_act": "activation_type",
        },
        requires={"block_type": "llama", "layer_norm_type": "rms", "rope": True}
        | dict.fromkeys(_LLADA_UNSUPPORTED, False),
        decoding=Decoding(
            methods=("masked",),
            threshold_inclusive=True,
            mask_text="<|mdm_mask|>",
            stop_texts=("<|eot_id|>",),
        ),
    ),
    "LLaDAMoEModel": Family(
        keys={
            "use_qk_norm": "qk_layernorm",
            "moe_intermediate_size": "expert_intermediate_size",
            "intermediate_size": "expert_intermediate_size",
        },
        defaults={"rms_norm_eps": 1e-5},
        fixed={"norm_topk_prob": False, "routed_scaling_factor": 1.0},
        requires={
            "shared_expert_intermediate_size": None,
            "moe_router_enable_expert_bias": False,
            "clip_qkv": None,
        },
        decoding=Decoding(
            methods=("masked",),
            threshold_inclusive=True,
            mask_token_id=156895,
            stop_texts=("<|role_end|>",),
        ),
    ),
    # Dream-Coder and DiffuCoder use this architecture too.
    "DreamModel": Family(
        defaults=_QWEN2,
        decoding=Decoding(
            methods=("masked",),
            shifted=True,
            block_size=None,
            threshold_inclusive=True,
            tempered_confidence=True,
            order="entropy",
            schedule="timed",
            usable_context=2048,
            mask_text="<|mask|>",
            stop_texts=_CHATML,
        ),
    ),
    "SDARForCausalLM": _SDAR,
    "SDARMoeForCausalLM": _SDAR,
    "LLaDA2MoeModelLM": Family(
        names={**_standard_names(layer=_LLADA2_LAYER), "embed": ("model.word_embeddings",)},
        keys={"qkv_bias": "use_qkv_bias"},
        defaults={
            "use_qk_norm": True,
            "score_function": "sigmoid",
            "norm_topk_prob": True,
            "eos_token_id": 156892,
        },
        requires={"use_bias": False, "norm_head": False},
        decoding=replace(
            _LLADA2,
            threshold=0.95,
            editing_threshold=0.9,
            editing_in_hub_id={"llada2.0": False, "llada2.1": True},
        ),
        with_indels=replace(_LLADA2, threshold=0.5, editing_threshold=0.0),
    ),
    "Fast_dLLM_QwenForCausalLM": Family(
        keys={"block_size": "bd_size"},
        defaults=_QWEN2,
        decoding=replace(
            _BLOCK_CAUSAL,
            shifted=True,
            seed="greedy",
            sub_block_size=8,
            threshold=0.9,
            mask_token_id=151665,
            mask_text="|<MASK>|",
            stop_texts=_CHATML,
        ),
    ),
    "A2DQwen3LMHeadModel": Family(defaults=_QWEN3, decoding=replace(_A2D, mask_token_id=151669)),
    "A2DQwen2LMHeadModel": Family(defaults=_QWEN2, decoding=_A2D),
    "NemotronLabsDiffusionModel": Family(
        names=_standard_names("encoder", "diffusion_head"),
        requires={"dlm_paradigm": "bidirectional", "sliding_window": None},
        decoding=Decoding(
            methods=("block", "verify", "autoregressive"),
            full_last_block=True,
            seed="drawn",
            threshold=0.9,
            threshold_inclusive=True,
        ),
    ),
    "DiffusionGemmaForBlockDiffusion": Family(
        names={
            **_standard_names("model.decoder", layer=_GEMMA_LAYER),
            **_mlp_names("conditioning.", "model.decoder.self_conditioning"),
            "conditioning.norm": ("model.decoder.self_conditioning.pre_norm",),
            # This is the only weight that differs between finished text and the canvas.
            "layers.{i}.scalar.weight": (
                "model.encoder.language_model.layers.{i}.layer_scalar",
                "model.decoder.layers.{i}.layer_scalar",
            ),
        },
        keys={
            "block_size": "canvas_length",
            "num_experts_per_tok": "top_k_experts",
            "hidden_act": "hidden_activation",
        },
        defaults={
            "use_qk_norm": True,
            "norm_topk_prob": True,
            "tie_word_embeddings": True,
            "hidden_act": "gelu_pytorch_tanh",
            "final_logit_softcapping": 30.0,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {
                    "rope_type": "proportional",
                    "partial_rotary_factor": 0.25,
                    "rope_theta": 1e6,
                },
            },
        },
        gemma=True,
        decoding=Decoding(
            methods=("uniform",),
            full_last_block=True,
            block_size=256,
            stop_texts=("<turn|>", "<|tool_response>"),
        ),
    ),
}
