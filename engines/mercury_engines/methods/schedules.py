"""Denoising schedules, which say how many masks each step of a block must fill in."""

import math

import torch

DEFAULT_EPS = 1e-3


def quotas(schedule: str, masks: int, steps: int, eps: float = DEFAULT_EPS) -> list[int]:
    """Returns at most `steps` positive counts that sum to `masks`. Steps that fill nothing are dropped."""
    if schedule != "timed":
        steps = min(steps, masks)
    times = torch.linspace(1, eps, steps + 1) if schedule == "timed" else ()
    counts, left = [], masks
    for step in range(steps - 1):
        match schedule:
            case "linear":
                count = masks // steps + (step < masks % steps)
            case "cosine":  # Fills few at first, when there is the least context.
                count = max(1, left - math.ceil(masks * math.cos(math.pi / 2 * (step + 1) / steps)))
            case "rounded":  # The schedule of the dllm library's samplers.
                count = round(left / (steps - step))
            case _:  # Dream's `timed`. It is in fp32 like its authors' code, since rounding down is sensitive.
                count = int(left * (1 - times[step + 1] / times[step]))
        counts.append(min(count, left))
        left -= counts[-1]
    return [count for count in (*counts, left) if count]
