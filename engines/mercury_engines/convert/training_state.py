"""The file from which an interrupted training goes on."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from mercury_engines.files import replacing


def save_state(
    path: Path, steps: int, weights: Mapping[str, Tensor], optimisers: Sequence[Optimizer]
) -> None:
    saved = [optimiser.state_dict() for optimiser in optimisers]
    with replacing(path) as scratch:
        torch.save({"steps": steps, "weights": weights, "optimisers": saved}, scratch)


@torch.no_grad()
def restore_state(
    path: Path, weights: Mapping[str, Tensor], optimisers: Sequence[Optimizer]
) -> int:
    """Returns the number of steps that were done."""
    state = torch.load(path, map_location="cpu", weights_only=True)
    for name, weight in weights.items():
        weight.copy_(state["weights"][name])
    for optimiser, saved in zip(optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(saved)
    return int(state["steps"])
