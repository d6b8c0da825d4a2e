"""Runs each family at its published size on the meta device, which checks shapes without using memory."""

import json

import pytest
import torch

from mercury_engines import Engine, MercuryError
from mercury_engines.backends.base import Span
from mercury_engines.backends.torch.backend import TorchBackend
from mercury_engines.backends.torch.ops import TorchOps
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.models.weights.checkpoint import stored_names
from tests.support.goldens import GOLDENS


def resized_config(golden, hidden, layers, heads, kv_heads, mlp, vocab, **others):
    sizes = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "head_dim": 128,
    }
    return json.loads((GOLDENS / golden / "config.json").read_text()) | sizes | others


LLADA = json.loads((GOLDENS / "llada" / "config.json").read_text()) | {
    "d_model": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 32, "mlp_hidden_size": 12288,
    "vocab_size": 126464, "embedding_size": 126464,
}  # fmt: skip
LLADA2_MOE = {"num_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
QWEN3_MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
GEMMA = {
    "architectures": ["DiffusionGemmaForBlockDiffusion"],
    "canvas_length": 256,
    "text_config": {
        "hidden_size": 2816, "num_hidden_layers": 30, "num_attention_heads": 16, "vocab_size": 262144,
        "intermediate_size": 2112, "num_experts": 128, "moe_intermediate_size": 704, "top_k_experts": 8,
        "sliding_window": 1024, "num_key_value_heads": 8, "head_dim": 256, "global_head_dim": 512,
        "num_global_key_value_heads": 2, "max_position_embeddings": 131072,
    },
}  # fmt: skip

# Each model's config, its advertised size in billions of parameters, and some of its tensor names.
MODELS = {
    "LLaDA-8B": (
        LLADA,
        8,
        ["model.transformer.ff_out.weight", "model.transformer.blocks.31.ff_proj.weight"],
    ),
    "Dream-7B": (
        resized_config("dream", 3584, 28, 28, 4, 18944, 152064),
        7.6,
        ["model.layers.27.self_attn.k_proj.bias"],
    ),
    "SDAR-8B": (
        resized_config("sdar", 4096, 36, 32, 8, 12288, 151936),
        8.2,
        ["model.layers.35.self_attn.q_norm.weight"],
    ),
    "SDAR-30B-A3B": (
        resized_config(
            "sdar", 2048, 48, 32, 4, 6144, 151936, architectures=["SDARMoeForCausalLM"], **QWEN3_MOE
        ),
        30,
        ["model.layers.47.mlp.experts.127.up_proj.weight", "model.layers.0.mlp.gate.weight"],
    ),
    "LLaDA2-mini": (
        resized_config(
            "llada2_moe", 2048, 20, 16, 4, 5120, 157184, moe_intermediate_size=512, **LLADA2_MOE
        ),
        16,
        ["model.layers.19.mlp.experts.255.down_proj.weight", "model.layers.1.mlp.gate.expert_bias"],
    ),
    "LLaDA2-flash": (
        resized_config(
            "llada2_moe", 4096, 32, 32, 4, 9216, 157184, moe_intermediate_size=1024, **LLADA2_MOE
        ),
        100,
        ["model.layers.31.attention.query_key_value.weight", "model.layers.0.mlp.gate_proj.weight"],
    ),
    "Fast-dLLM-v2-7B": (
        resized_config("fast_dllm_v2", 3584, 28, 28, 4, 18944, 152064),
        7.6,
        ["lm_head.weight"],
    ),
    "Fast-dLLM-v2-1.5B": (
        resized_config("fast_dllm_v2", 1536, 28, 12, 2, 8960, 151936, tie_word_embeddings=True),
        1.5,
        ["model.layers.27.self_attn.v_proj.bias"],
    ),
    "Qwen3-0.6B-mdlm": (
        resized_config("a2d_qwen3_mdlm", 1024, 28, 16, 8, 3072, 151936),
        0.6,
        ["model.layers.27.self_attn.k_norm.weight"],
    ),
    "Nemotron-8B": (
        resized_config("nemotron_labs_diffusion", 4096, 34, 32, 8, 14336, 131072),
        8.4,
        ["diffusion_head.weight", "encoder.layers.33.mlp.up_proj.weight"],
    ),
    "DiffusionGemma-26B": (
        GEMMA,
        25.5,  # Without its vision tower.
        [
            "model.decoder.layers.29.experts.gate_up_proj",
            "model.encoder.language_model.layers.0.layer_scalar",
        ],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_family_runs_with_its_published_tensor_names_and_parameter_count(
    tmp_path, monkeypatch, name
):
    config, billions, tensors = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, meta = Model(locate(tmp_path, load_format="dummy")), torch.device("meta")
    assert model.count() / 1e9 == pytest.approx(billions, rel=0.04)
    assert set(tensors) <= {
        part for own in model.shapes for part in stored_names(model.config, own)
    }

    def first_expert(ops, x, experts, weights, run):  # Meta tensors cannot say which were chosen.
        expert_ops = TorchOps(ops._weights, 1e-6, ops._attend)
        expert_ops._expert = 0
        return run(expert_ops, x)

    monkeypatch.setattr(TorchOps, "mix", first_expert)
    model.read = lambda own: torch.empty(model.shapes[own], device=meta)
    backend = TorchBackend(model, 4, 16, torch.bfloat16, [meta] * model.config.num_layers)
    hidden, kv = backend.forward([Span.causal([1, 2, 3], [1], 5)])
    assert backend.head(hidden).shape == (3, model.config.vocab_size)
    assert kv.shape == (3, model.config.cache_width)


def test_a_model_too_large_for_memory_is_refused_before_anything_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("mercury_engines.backends.memory.usable_memory", lambda: 24 * 10**9)
    monkeypatch.setattr("mercury_engines.backends.memory.used_memory", lambda: 10**9)
    (tmp_path / "config.json").write_text(json.dumps(MODELS["SDAR-8B"][0]))
    with pytest.raises(MercuryError, match=r"32\.8 GB in fp32 .* has 24\.0 GB; use precision int8"):
        Engine.load(tmp_path, load_format="dummy", backend="torch")
    with pytest.raises(MercuryError, match="lower max_model_len"):
        Engine.load(tmp_path, load_format="dummy", precision="int8", kv_cache_tokens=10**6)
