"""Reduces logits to a table with a few numbers for each row, which is all that the host needs of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.base import Backend, CapturableCall
from mercury_engines.backends.memory import CPU_LOGIT_ROWS, DEVICE_LOGIT_ROWS
from mercury_engines.sample.batched_draw import BatchedDraw, pack_rules
from mercury_engines.sample.credit import credited
from mercury_engines.sample.draw import RowDraw, masked
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.logprobs import logprob_table
from mercury_engines.sample.processors import apply_processors
from mercury_engines.tensors import HostArrays, uploaded

NUM_CANDIDATES = 2
"""A row may be written as its sample or as its draft token, so the table has the logprobs of both."""

Head = Callable[[Tensor], Tensor]
"""An LM head, from `[rows, hidden]` to `[rows, vocab]`."""


class SampledRow(NamedTuple):
    """One row's sampled token and statistics. Fields that were not requested hold meaningless values."""

    token: int
    best_logit: float
    confidence: float
    entropy: float
    margin: float
    draft_gap: float
    """The draft token's logit minus the best logit."""
    draft_is_candidate: float
    """1 if top-k and top-p keep the draft token."""
    favourite: float
    """For credit decoding, the likeliest token before credit, which gained `credit`."""
    credit: float


TOKEN, CONFIDENCE, ENTROPY = map(SampledRow._fields.index, ("token", "confidence", "entropy"))
"""Columns of the table."""


class Sampler(NamedTuple):
    """The part of a `SamplerInput` that a CUDA graph depends on. The rest is in its arrays."""

    how: RowDraw | BatchedDraw
    banned: int | None
    tempered: bool
    logprobs: int | None
    prefix: str
    """The names of its arrays start with this, so that one graph can have several samplers."""

    @classmethod
    def of(
        cls, inputs: SamplerInput, other: Tensor, prefix: str = ""
    ) -> "tuple[Sampler, HostArrays]":
        """Prepares to sample on `other`'s device."""
        arrays, rest = inputs.packed(), (inputs.banned, inputs.tempered, inputs.logprobs, prefix)
        if other.is_cpu:
            sampler = cls(RowDraw(tuple(inputs.rules), frozenset(inputs.measures)), *rest)
        else:
            sampler = cls(BatchedDraw.of(inputs, other.device), *rest)
            arrays = {**arrays, **pack_rules(inputs.rules)}
        return sampler, {prefix + name: array for name, array in arrays.items()}

    @classmethod
    def in_turn(
        cls, inputs: Sequence[SamplerInput], other: Tensor
    ) -> "tuple[tuple[Sampler, ...], dict[str, NDArray[Any]]]":
        """Does `of` for a call that samples one position after another."""
        pairs = [cls.of(each, other, f"{index}.") for index, each in enumerate(inputs)]
        arrays = {name: array for _, own in pairs for name, array in own.items()}
        return tuple(sampler for sampler, _ in pairs), arrays

    def table(
        self, logits: Tensor, arrays: Mapping[str, Tensor], allowed: Tensor | None = None
    ) -> Tensor:
        """Samples `[rows, vocab]` logits, masked by `[vocab]` booleans, into an fp32 table, `[rows, fields]`.

        The columns are the fields of `SampledRow`, then any `logprob_table`. fp32 holds any token id exactly.
        """
        start = len(self.prefix)
        arrays = {
            name[start:]: each for name, each in arrays.items() if name.startswith(self.prefix)
        }
        scores, fields = apply_processors(masked(logits, allowed), arrays), {}
        if (excluded := arrays.get("excluded")) is not None:
            shifts = torch.where(excluded >= 0, -torch.inf, 0.0)
            scores = scores.scatter_add(1, excluded.clamp(min=0), shifts)
        if "credits" in arrays:
            scores, fields["favourite"], fields["credit"] = credited(scores, arrays["credits"])
        fields |= self.how.draw(scores, arrays, self.banned, self.tempered)
        best, candidates = fields["best_logit"], [fields["token"]] * NUM_CANDIDATES
        if (drafts := arrays.get("drafts")) is not None:
            candidates[1] = drafts
            fields["draft_gap"] = scores.gather(1, drafts[:, None])[:, 0] - best
            fields["draft_is_candidate"] = self.how.are_candidates(scores, arrays, drafts).float()
        table = torch.stack([fields.get(name, best) for name in SampledRow._fields], dim=1)
        if self.logprobs is None:
            return table
        ids = torch.stack([each.long() for each in candidates], dim=1)
        return torch.cat([table, logprob_table(logits, self.logprobs, ids)], dim=1)


def reduce(logits: Tensor, inputs: SamplerInput, allowed: Tensor | None = None) -> Tensor:
    """Returns `Sampler.table` for logits that have already been computed."""
    sampler, arrays = Sampler.of(inputs, logits)
    return sampler.table(logits, uploaded(logits, arrays), allowed)


def sample_states(backend: Backend, head: Head, states: Tensor, inputs: SamplerInput) -> Tensor:
    """Returns `Sampler.table` for `[rows, hidden]`. Each chunk's head and sampler are one CUDA graph.

    `head` is one of the graph's constants, so it must be equal from step to step.
    """
    size, tables = CPU_LOGIT_ROWS if states.is_cpu else DEVICE_LOGIT_ROWS, []
    for at in range(0, len(states), size):
        sampler, arrays = Sampler.of(inputs.rows(at, at + size), states)
        call = CapturableCall(_head_and_sampler, (head, sampler), states[at : at + size], arrays)
        tables.append(backend.run(call))
    return tables[0] if len(tables) == 1 else torch.cat(tables)


def _head_and_sampler(
    head: Head, sampler: Sampler, states: Tensor, arrays: Mapping[str, Tensor]
) -> Tensor:
    return sampler.table(head(states), arrays)
