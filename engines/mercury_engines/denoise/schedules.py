"""How many masks each step of a block must fill."""

import math

import torch

DEFAULT_EPS = 1e-3


def quotas(schedule: str, masks: int, steps: int, eps: float = DEFAULT_EPS) -> list[int]:
    """At most `steps` positive counts that sum to `masks`. A step that would fill nothing is dropped."""
    if schedule != "timed":
        steps = min(steps, masks)
    times = torch.linspace(1, eps, steps + 1) if schedule == "timed" else torch.empty(0)
    counts, left = [], masks
    for step in range(steps - 1):
        match schedule:
            case "linear":
                count = masks // steps + (step < masks % steps)
            case "cosine":  # Few at first, when there is least context to go on.
                count = max(1, left - math.ceil(masks * math.cos(math.pi / 2 * (step + 1) / steps)))
            case "rounded":  # dllm's samplers.
                count = round(left / (steps - step))
            case _:  # Dream's, in fp32 like its authors' code, since the floor is sensitive.
                count = int(left * (1 - times[step + 1] / times[step]))
        counts.append(min(count, left))
        left -= counts[-1]
    return [count for count in (*counts, left) if count]
