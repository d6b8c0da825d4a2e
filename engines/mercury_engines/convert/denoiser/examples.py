"""Training examples: the base model's answers, with everything that the denoiser reads or imitates."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mercury_engines.files import replacing


class Example(NamedTuple):
    """One prompt and the base model's answer. Shards store these fields by name."""

    tokens: Tensor  # [length]: the prompt and then the answer.
    kv: Tensor  # [length - 2, layers, 2, kv_width]: the KV cache of the layers the denoiser reads.
    hidden: Tensor  # [answer, hidden]: the state from which each answer token was chosen.
    top_ids: Tensor  # [answer, top]: the likeliest tokens at each of those positions, best first.
    top_logits: Tensor  # [answer, top]

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.hidden)

    @property
    def prompt(self) -> tuple[int, ...]:
        return tuple(self.tokens[: self.prompt_length].tolist())


def save_shard(path: Path, examples: Sequence[Example]) -> None:
    tensors = {
        f"{index}.{name}": tensor.cpu().contiguous()
        for index, example in enumerate(examples)
        for name, tensor in example._asdict().items()
    }
    with replacing(path) as scratch:
        save_file(tensors, scratch)


def load_shard(path: Path) -> list[Example]:
    """Memory-maps a shard's examples, so that the data set may be larger than memory."""
    tensors = load_file(path)
    count = len(tensors) // len(Example._fields)
    return [Example(*(tensors[f"{i}.{name}"] for name in Example._fields)) for i in range(count)]


def common_tokens(
    examples: Sequence[Example], vocab_size: int, count: int, known: Tensor | None = None
) -> Tensor:
    """Returns the ids that the base model most often ranks near the top, `[count]`, in ascending order.

    Ties go to low ids, which BPE merged first. Each id in `known`, `[ids]`, counts as seen once more.
    """
    weights = torch.zeros(vocab_size, dtype=torch.float64)
    if known is not None:
        weights[known] = 1
    for example in examples:
        probabilities = example.top_logits.double().softmax(-1)
        weights.index_add_(0, example.top_ids.flatten(), probabilities.flatten())
    return weights.sort(descending=True, stable=True).indices[:count].sort().values
