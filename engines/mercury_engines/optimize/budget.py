"""Chooses each module's precision, by spending bytes where they remove the most loss."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class Option(NamedTuple):
    precision: str
    nbytes: int
    loss: float


Menu = Mapping[str, list[Option]]
"""For each module, from its smallest option to its largest."""


def choose(menu: Menu, most_bytes: float, is_enough: Callable[[float], bool]) -> dict[str, Option]:
    """From the smallest of all, take the best step that fits until the total loss `is_enough`."""
    chosen = {module: options[0] for module, options in menu.items()}
    while not is_enough(sum(option.loss for option in chosen.values())):
        room = most_bytes - sum(option.nbytes for option in chosen.values())
        steps = [
            ((now.loss - option.loss) / (option.nbytes - now.nbytes), module, option)
            for module, now in chosen.items()
            for option in menu[module]
            if 0 < option.nbytes - now.nbytes <= room
        ]
        if not steps:
            break
        _, module, chosen[module] = max(steps)
    return chosen
