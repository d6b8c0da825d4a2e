"""The checkpoints that the decoder can hold. A family is one row of switches and tensor names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Names = Mapping[str, tuple[str, ...]]
"""For each of the decoder's weights, the stored tensors that are joined to make it.

A key is a module, which stands for its `.weight` and `.bias`, or the full name of one tensor.
`{i}` is a layer's index. `{e}` is an expert's, and experts are stacked.
"""


def _in_layer(prefix: str, names: Names) -> Names:
    return {
        f"layers.{{i}}.{own}": tuple(f"{prefix}.{{i}}.{part}" for part in parts)
        for own, parts in names.items()
    }


def _mlp(own: str, stored: str) -> Names:
    return {
        f"{own}gate_up": (f"{stored}.gate_proj", f"{stored}.up_proj"),
        f"{own}down": (f"{stored}.down_proj",),
    }


def _standard(root: str = "model", head: str = "lm_head", layer: Names | None = None) -> Names:
    usual = {
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "q_norm": ("self_attn.q_norm",),
        "k_norm": ("self_attn.k_norm",),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "router": ("mlp.gate",),
        **_mlp("", "mlp"),
        **_mlp("experts.", "mlp.experts.{e}"),
    }
    ends = {"embed": (f"{root}.embed_tokens",), "norm": (f"{root}.norm",), "head": (head,)}
    return ends | dict(_in_layer(f"{root}.layers", {**usual, **(layer or {})}))


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How a family's authors decode it. The defaults here are those of rung `high`."""

    methods: tuple[str, ...] = ("autoregressive",)
    """The first is the default, unless `method_in_name` is set."""
    method_in_name: Mapping[str, str] = field(default_factory=dict)
    """For variants that share one config: a word in the model's name, and the method it implies."""
    causal_context: bool = True
    """Finished text is token-causal. Otherwise each token sees all of its own block."""
    blocks_from_prompt: bool = True
    """Blocks are counted from the end of the prompt. Otherwise from its start."""
    full_last_block: bool = False
    """The last block is denoised at full width, even past the length limit."""
    shifted: bool = False
    """Position j is predicted by row j - 1."""
    seed: Literal["none", "drawn", "greedy"] = "none"
    """How the pass over the finished text chooses a block's first token, if it does."""
    block_size: int | None = 32
    """None: the whole answer is one block."""
    sub_block_size: int | None = None
    threshold: float | None = None
    threshold_inclusive: bool = False
    tempered_confidence: bool = False
    """Confidence is read after temperature, top-k and top-p."""
    order: str = "confidence"
    schedule: str = "linear"
    editing_in_name: str | None = None
    """Set if the family can edit tokens: models with this in their name do so by default."""
    usable_context: int | None = None
    mask_token_id: int | None = None
    """The last resort, after the config and the tokenizer."""
    mask_text: str | None = None
    stop_texts: tuple[str, ...] = ()
    """Tokens that end a turn although the config does not list them."""


@dataclass(frozen=True, kw_only=True)
class Family:
    names: Names = field(default_factory=_standard)
    keys: Mapping[str, str] = field(default_factory=dict)
    """Standard config keys, and what this family calls them."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values, under standard keys, for what the config leaves out."""
    requires: Mapping[str, Any] = field(default_factory=dict)
    """Config keys that select a network which the decoder is not, unless absent or of this value."""
    gemma: bool = False
    decoding: Decoding = field(default_factory=Decoding)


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
_SDAR = Family(
    keys={"num_experts": "num_local_experts"},
    defaults=_QWEN3,
    requires={"decoder_sparse_step": 1, "mlp_only_layers": []},
    decoding=replace(
        _BLOCK_CAUSAL, block_size=4, threshold=0.85, mask_token_id=151669, stop_texts=_CHATML
    ),
)
_A2D = Decoding(
    methods=("masked", "block"),
    method_in_name={"mdlm": "masked", "bd3lm": "block"},
    causal_context=False,
    schedule="rounded",
    mask_text="<|mask|>",
    stop_texts=_CHATML,
)
_LLADA_OFF = (
    "alibi",
    "include_bias",
    "include_qkv_bias",
    "attention_layer_norm",
    "input_emb_norm",
    "scale_logits",
)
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
    "LLaDAModelLM": Family(
        names={
            "embed": ("model.transformer.wte",),
            "norm": ("model.transformer.ln_f",),
            "head": ("model.transformer.ff_out",),
            **_in_layer(
                "model.transformer.blocks",
                {
                    "attention_norm": ("attn_norm",),
                    "qkv": ("q_proj", "k_proj", "v_proj"),
                    "out": ("attn_out",),
                    "mlp_norm": ("ff_norm",),
                    "gate_up": ("ff_proj", "up_proj"),
                    "down": ("ff_out",),
                },
            ),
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
        | dict.fromkeys(_LLADA_OFF, False),
        decoding=Decoding(
            methods=("masked",),
            threshold_inclusive=True,
            mask_text="<|mdm_mask|>",
            stop_texts=("<|eot_id|>",),
        ),
    ),
    # Also Dream-Coder and DiffuCoder.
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
        names={
            **_standard(
                layer={
                    "qkv": ("attention.query_key_value",),
                    "q_norm": ("attention.query_layernorm",),
                    "k_norm": ("attention.key_layernorm",),
                    "out": ("attention.dense",),
                    "router.bias": ("mlp.gate.expert_bias",),
                    **_mlp("shared.", "mlp.shared_experts"),
                }
            ),
            "embed": ("model.word_embeddings",),
        },
        keys={"qkv_bias": "use_qkv_bias"},
        defaults={
            "use_qk_norm": True,
            "score_function": "sigmoid",
            "norm_topk_prob": True,
            "eos_token_id": 156892,
        },
        # `expert_capacity` marks LLaDA2.2, whose routing and sampler are different.
        requires={"use_bias": False, "norm_head": False, "expert_capacity": None},
        decoding=replace(
            _BLOCK_CAUSAL,
            threshold=0.95,
            editing_in_name="2.1",
            mask_token_id=156895,
            stop_texts=("<|role_end|>",),
        ),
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
        names=_standard("encoder", "diffusion_head"),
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
            **_standard("model.decoder", layer=_GEMMA_LAYER),
            **_mlp("conditioning.", "model.decoder.self_conditioning"),
            "conditioning.norm": ("model.decoder.self_conditioning.pre_norm",),
            # The one weight in which finished text and the canvas differ.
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
            methods=("uniform",), full_last_block=True, block_size=256, stop_texts=("<turn|>",)
        ),
    ),
}
