"""Chooses each module's precision, by spending bytes where they remove the most loss."""

from collections.abc import Mapping
from typing import NamedTuple


class PrecisionOption(NamedTuple):
    """A precision that a module could have, with its size and the divergence that it is estimated to add."""

    precision: str
    nbytes: int
    loss: float


ModuleOptions = Mapping[str, list[PrecisionOption]]
"""Each module's options, from the smallest to the largest."""


def choose(
    candidates: ModuleOptions, max_bytes: float, max_loss: float
) -> dict[str, PrecisionOption]:
    """Greedily takes the upgrade that removes most loss per byte, until `max_loss` is met or none fits."""
    chosen = {module: options[0] for module, options in candidates.items()}
    while not sum(option.loss for option in chosen.values()) <= max_loss:  # NaN never meets it.
        room = max_bytes - sum(option.nbytes for option in chosen.values())
        upgrades = [
            ((now.loss - option.loss) / (option.nbytes - now.nbytes), module, option)
            for module, now in chosen.items()
            for option in candidates[module]
            if 0 < option.nbytes - now.nbytes <= room
        ]
        if not upgrades:
            break
        _, module, chosen[module] = max(upgrades)
    return chosen
