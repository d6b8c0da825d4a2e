"""The sizes of published models, each as the contents of a `config.json`."""

from typing import Any

import torch
from torch import Tensor

from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.models.weights.dummy import random_weight

_COLUMNS = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size", "vocab_size",
)  # fmt: skip


def _shape(architecture: str, baseline: str, *sizes: int, **others: Any) -> dict[str, Any]:
    """`sizes` follow `_COLUMNS`. `baseline` is the transformers model type that has the same layers."""
    named = dict(zip(_COLUMNS, sizes, strict=True))
    fixed = {"max_position_embeddings": 32768, "tie_word_embeddings": False, "mask_token_id": 0}
    return {"architectures": [architecture], "model_type": baseline} | named | fixed | others


SHAPES = {
    "tiny": _shape("SDARForCausalLM", "qwen3", 64, 2, 4, 2, 32, 128, 256),
    "sdar-1.7b": _shape("SDARForCausalLM", "qwen3", 2048, 28, 16, 8, 128, 6144, 151936),
    "sdar-8b": _shape("SDARForCausalLM", "qwen3", 4096, 36, 32, 8, 128, 12288, 151936),
    "sdar-30b-a3b": _shape(
        *("SDARMoeForCausalLM", "qwen3_moe", 2048, 48, 32, 4, 128, 6144, 151936),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "bd3lm-0.6b": _shape(
        *("A2DQwen3LMHeadModel", "qwen3", 1024, 28, 16, 8, 128, 3072, 151936),
        tie_word_embeddings=True,
    ),
    "fast-dllm-v2-7b": _shape(
        "Fast_dLLM_QwenForCausalLM", "qwen2", 3584, 28, 28, 4, 128, 18944, 152064
    ),
    "nemotron-8b": _shape(
        "NemotronLabsDiffusionModel", "llama", 4096, 34, 32, 8, 128, 14336, 131072
    ),
}


class ResidentDummy(Model):
    """A model whose random weights are made on the device, because a CPU takes minutes to make billions."""

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        super().__init__(source)
        self._device = device

    def read(self, name: str) -> Tensor:
        return random_weight(self.canonical_name(name), self.shapes[name], self._device)
