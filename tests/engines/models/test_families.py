"""The autoregressive architectures and their RoPE variants, checked against transformers."""

import pytest
import torch

from mercury_engines import Engine
from mercury_engines.backends.base import Span
from tests.support.checkpoints import edit_json, oracle, random_prompts, write_checkpoint

ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 10000.0}
VARIANTS = {
    "llama": ("llama", {"num_key_value_heads": 4}),
    "llama with biases, in shards": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "max_shard_size": "100KB"},
    ),
    "llama 3": (
        "llama",
        {
            "rope_parameters": ROPE_SCALING
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3 with yarn": (
        "qwen3",
        {"head_dim": 24, "rope_parameters": ROPE_SCALING | {"rope_type": "yarn"}},
    ),
}


def logits_of(engine, prompt):
    backend = engine.loop.backend
    return backend.head(backend.forward([Span.causal(prompt, [], 0)]).hidden)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    model_type, options = VARIANTS[variant]
    folder = write_checkpoint(tmp_path, model_type, **options)
    (prompt,) = random_prompts([150])
    expected = oracle(folder)(torch.tensor([prompt])).logits[0]
    for backend in ("torch", "onnxruntime"):
        found = logits_of(Engine.load(folder, backend=backend, precision="fp32"), prompt)
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_older_configs_spell_rope_another_way(llama_copy):
    edit_json(
        llama_copy / "config.json",
        rope_parameters=None,
        rope_theta=77.0,
        rope_scaling={"type": "linear", "factor": 3.0},
    )
    (prompt,) = random_prompts([40])
    expected = oracle(llama_copy)(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(
        logits_of(Engine.load(llama_copy, backend="torch"), prompt), expected, atol=2e-4, rtol=0
    )
