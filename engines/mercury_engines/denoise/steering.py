"""What a request adds to the logits before a draw: penalties, biases, `min_tokens` and `min_p`."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mercury_engines.runtime.sequence import SequenceState
from mercury_engines.tensors import beside

Steer = Callable[[Tensor, int], Tensor]
"""Takes `[rows, vocab]` and the index of the first of those rows."""

_SHUNNED = 1e4  # Finite, so that a constraint which allows nothing else still prevails.


def steering(
    sequence: SequenceState, start: int, written: Sequence[int], positions: Sequence[int]
) -> Steer | None:
    """For the rows at `positions`, after the tokens before `start` and those `written` since."""
    if not sequence.sampling.steers:
        return None
    answer = Counter([*sequence.tokens[sequence.prompt_length : start], *written])
    return partial(_steered, sequence, answer, positions)


def _steered(
    sequence: SequenceState,
    answer: Counter[int],
    positions: Sequence[int],
    logits: Tensor,
    first: int,
) -> Tensor:
    sampling, logits = sequence.sampling, logits.clone()
    if (ratio := sampling.repetition_penalty) != 1:
        seen = beside(logits, list(sequence.prompt_ids | answer.keys()))
        scores = logits[:, seen]
        logits[:, seen] = torch.where(scores > 0, scores / ratio, scores * ratio)
    shifts = dict(sampling.logit_bias or {})
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in answer.items():
            penalty = sampling.presence_penalty + count * sampling.frequency_penalty
            shifts[token] = shifts.get(token, 0.0) - penalty
    if shifts:
        amounts = beside(logits, list(shifts.values()), logits.dtype)
        logits[:, beside(logits, list(shifts))] += amounts
    for row, position in enumerate(positions[first : first + len(logits)]):
        if position - sequence.prompt_length < sampling.min_tokens and sequence.stops:
            logits[row, beside(logits, sequence.stops)] -= _SHUNNED
    if sampling.min_p and sampling.temperature:
        floor = logits.amax(dim=1, keepdim=True) + sampling.temperature * math.log(sampling.min_p)
        logits -= _SHUNNED * (logits < floor)
    return logits
