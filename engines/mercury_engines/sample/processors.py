"""Logits processors, which apply penalties, biases, `min_tokens` and `min_p` before sampling."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import HostArrays, power_of_two

# This is finite, so that a banned token is still sampled if a constraint allows nothing else.
_BAN_PENALTY = 1e4
_NO_CHANGE = np.array([[0], [1], [0]], np.float32)
_MIN_WIDTH = 64


@dataclass(frozen=True, eq=False)
class LogitsProcessor:
    """Processes a row whose context is the sequence's tokens before `start`, and then `written`."""

    sequence: SequenceState
    start: int
    written: Sequence[int]
    may_stop: bool

    def changes(self) -> NDArray[np.float32]:
        """Returns `[3, tokens]`: distinct token ids, each one's repetition penalty, and the bias added next."""
        sequence, sampling = self.sequence, self.sequence.sampling
        answer = Counter([*sequence.tokens[sequence.prompt_length : self.start], *self.written])
        shifts: dict[int, float] = {}
        if sampling.repetition_penalty != 1:
            shifts = dict.fromkeys(sequence.prompt_ids | answer.keys(), 0.0)
        num_repeated = len(shifts)
        shifts.update(sampling.logit_bias or {})
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in answer.items():
                penalty = sampling.presence_penalty + count * sampling.frequency_penalty
                shifts[token] = shifts.get(token, 0.0) - penalty
        for token in () if self.may_stop else sequence.stops:
            shifts[token] = shifts.get(token, 0.0) - _BAN_PENALTY
        ratios = [sampling.repetition_penalty] * num_repeated + [1] * (len(shifts) - num_repeated)
        return np.array([list(shifts), ratios, list(shifts.values())], np.float32)

    @property
    def min_gap(self) -> float:
        """The lowest difference from the best logit that `min_p` allows, which is zero or negative."""
        sampling = self.sequence.sampling
        is_set = sampling.min_p and sampling.temperature
        return sampling.temperature * math.log(sampling.min_p) if is_set else -math.inf


def processors_for(
    sequence: SequenceState, start: int, written: Sequence[int], positions: Sequence[int]
) -> list[LogitsProcessor]:
    """Returns a processor for each of `positions`, or an empty list if the request needs none."""
    if not sequence.sampling.alters_logits:
        return []
    early = LogitsProcessor(sequence, start, written, may_stop=False)
    late = LogitsProcessor(sequence, start, written, may_stop=True)
    first_stop = sequence.prompt_length + sequence.sampling.min_tokens
    return [early if position < first_stop else late for position in positions]


def pack_processors(rows: Sequence[LogitsProcessor | None]) -> HostArrays:
    """Returns each distinct processor's padded `changes`, each row's index among them, and any `min_gap`."""
    if not any(rows):
        return {}
    distinct = {each: index for index, each in enumerate(dict.fromkeys(rows))}
    changes = [each.changes() if each else _NO_CHANGE for each in distinct]
    width = power_of_two(max(_MIN_WIDTH, *(own.shape[1] for own in changes)))
    table = np.empty((len(changes), 3, width), np.float32)
    for padded, own in zip(table, changes, strict=True):
        # Padding repeats an entry, which is harmless.
        padded[:] = own[:, :1] if own.size else _NO_CHANGE
        padded[:, : own.shape[1]] = own
    arrays = {"changes": table, "processor": np.array([distinct[row] for row in rows])}
    gaps = np.array([row.min_gap if row else -math.inf for row in rows], np.float32)
    return arrays | {"min_gap": gaps} if gaps.max() > -math.inf else arrays


def apply_processors(logits: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
    """Applies `pack_processors` to `[rows, vocab]` logits in a few operations, however the rows differ."""
    if "changes" not in arrays:
        return logits
    ids, ratios, shifts = arrays["changes"][arrays["processor"]].unbind(dim=1)
    scores = logits.gather(1, ids.long())
    scores = torch.where(scores > 0, scores / ratios, scores * ratios) + shifts
    logits = logits.scatter(1, ids.long(), scores)
    if "min_gap" in arrays:
        floors = logits.amax(dim=1) + arrays["min_gap"]
        logits -= _BAN_PENALTY * (logits < floors[:, None])
    return logits
