"""The sampler that every method uses. It draws a token from each row, and computes a few statistics.

A draw is the argmax of the logits plus Gumbel noise, and the noise is a hash of a key and the token id. A draw
therefore depends on nothing else in the batch, is the same on every device, and tends to agree between a model
and a denoiser that approximates it.

Top-k, top-p and min-p keep every token that ties with the last one that they keep. A greedy draw, and one with
a top-k of 1, takes the first of the best tokens.

This is the CPU's version, which draws row by row with shortcuts that depend on the values. `batched_draw.py`
has the GPU's.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines import noise
from mercury_engines.sampling import Sampling

_LIKELY_NUCLEUS = 256  # Top-p nearly always keeps fewer tokens than this, which avoids a full sort.
TINY = 1e-20
"""The lowest temperature or top-p that is safe in fp32."""


class RowSampling(NamedTuple):
    """The sampling parameters of one row, and the key of its noise."""

    temperature: float
    top_p: float
    top_k: int
    key: int

    @classmethod
    def at(cls, sampling: Sampling, seed: int, position: int, step: int = 0) -> "RowSampling":
        digest = hashlib.blake2b(f"{seed} {position} {step}".encode(), digest_size=8).digest()
        key = int.from_bytes(digest, "little", signed=True)
        return cls(sampling.temperature, sampling.top_p, sampling.top_k, key)


GREEDY = RowSampling(temperature=0, top_p=1, top_k=0, key=0)


@dataclass(frozen=True)
class Draw:
    """The column drawn from each row. Its statistics, each `[rows]`, are computed on demand from `logits`."""

    columns: Tensor  # `[rows]`
    logits: Tensor  # `[rows, columns]`, as is `logprobs`.

    @cached_property
    def logprobs(self) -> Tensor:
        return self.logits.log_softmax(dim=-1)

    @property
    def confidence(self) -> Tensor:
        return self.logprobs.gather(1, self.columns[:, None]).exp()[:, 0]

    @property
    def entropy(self) -> Tensor:
        entropy: Tensor = torch.special.entr(self.logprobs.exp()).sum(dim=-1)
        return entropy

    @property
    def margin(self) -> Tensor:
        """The highest probability minus the second highest."""
        best = self.logprobs.topk(2).values.exp()
        return best[:, 0] - best[:, 1]

    def fields(self, logits: Tensor, measures: Collection[str]) -> dict[str, Tensor]:
        """Returns the `token`, the `best_logit` of the untempered `logits`, and `measures`, all in fp32."""
        found = {name: getattr(self, name) for name in measures}
        return found | {"token": self.columns.float(), "best_logit": logits.amax(dim=1)}


def masked(logits: Tensor, allowed: Tensor | None) -> Tensor:
    """Sets `[rows, vocab]` logits to minus infinity wherever the `[vocab]` booleans `allowed` are false."""
    return logits if allowed is None else logits.where(allowed.to(logits.device), -torch.inf)


def draw(
    logits: Tensor,
    rules: Sequence[RowSampling],
    *,
    token_ids: Tensor | None = None,
    banned: int | None = None,
    tempered: bool = False,
) -> Draw:
    """Draws a column from each row of `[rows, columns]` logits.

    `token_ids`, `[rows, columns]`, names the columns if they are not the vocabulary. The `banned` column is
    never drawn but, as in the published samplers, still counts in the statistics. With `tempered`, the
    statistics are computed after temperature, top-k and top-p.
    """
    columns, shaped = _argmax(logits), list(logits) if tempered else []
    for row, rule in enumerate(rules):
        scores = logits[row]
        if columns[row] == banned:
            scores = scores.index_fill(0, torch.tensor(banned), -torch.inf)
            (columns[row],) = _argmax(scores[None])
        if rule.temperature > 0:
            scaled = _scaled(scores, rule, scores[columns[row]])
            if banned is not None:
                scaled[banned] = -torch.inf
            kept = _candidates(scaled, rule)
            if rule.top_k != 1:
                ids = None if token_ids is None else token_ids[row]
                columns[row] = _noisy_best(scaled, kept, ids, rule.key)
            if tempered and not isinstance(kept, slice):
                scaled = torch.full_like(scaled, -torch.inf).index_copy_(0, kept, scaled[kept])
            if tempered:
                shaped[row] = scaled
    reshaped = tempered and any(rule.temperature for rule in rules)
    return Draw(torch.tensor(columns), torch.stack(shaped) if reshaped else logits)


class RowDraw(NamedTuple):
    """The CPU's counterpart of `BatchedDraw`. It holds each row's rule, and so needs no arrays."""

    rules: tuple[RowSampling, ...]
    measures: frozenset[str]

    def draw(
        self, logits: Tensor, arrays: Mapping[str, Tensor], banned: int | None, tempered: bool
    ) -> dict[str, Tensor]:
        drawn = draw(logits, self.rules, banned=banned, tempered=tempered)
        return drawn.fields(logits, self.measures)

    def are_candidates(
        self, logits: Tensor, arrays: Mapping[str, Tensor], columns: Tensor
    ) -> Tensor:
        """Returns `[rows]`: whether top-k and top-p keep each of `columns`, `[rows]`, in `[rows, vocab]`."""
        kept = (
            _candidates(_scaled(row, rule, row.max()), rule)
            for row, rule in zip(logits, self.rules, strict=True)
        )
        return torch.tensor(
            [isinstance(k, slice) or column in k for k, column in zip(kept, columns, strict=True)]
        )


def _scaled(logits: Tensor, rule: RowSampling, best: Tensor) -> Tensor:
    return (logits - best).div_(max(rule.temperature, TINY))


def _argmax(scores: Tensor) -> list[int]:
    # On a CPU, numpy's argmax is vectorised and torch's is not.
    columns: list[int] = scores.numpy().argmax(axis=1).tolist()
    return columns


def _noisy_best(scaled: Tensor, kept: Tensor | slice, token_ids: Tensor | None, key: int) -> int:
    if token_ids is None:
        ids = noise.hash_vocabulary(len(scaled), scaled.device)
    else:
        ids = noise.hash_token_ids(token_ids)
    noisy = scaled[kept] + noise.gumbel(ids[kept], *noise.halves(key))
    (best,) = _argmax(noisy[None])
    return best if isinstance(kept, slice) else int(kept[best])


def _candidates(scaled: Tensor, rule: RowSampling) -> Tensor | slice:
    """Returns the columns of one row that top-k and then top-p keep."""
    top_k = rule.top_k if rule.top_k < len(scaled) else 0
    if not top_k and rule.top_p == 1:
        return slice(None)
    values, columns = scaled.topk(top_k + 1 if top_k else min(_LIKELY_NUCLEUS, len(scaled)))
    kept = _best_with_ties(scaled, values, columns, top_k) if top_k else slice(None)
    if rule.top_p == 1:
        return kept
    log_total = scaled[kept].logsumexp(dim=0)
    if not top_k and (values - log_total).exp().sum() < rule.top_p:
        values, columns = scaled.sort(descending=True)
    mass = (values - log_total).exp().cumsum(dim=0)
    count = min(int((mass < rule.top_p).sum()) + 1, top_k or len(values))
    return _best_with_ties(scaled, values, columns, count)


def _best_with_ties(scaled: Tensor, values: Tensor, columns: Tensor, count: int) -> Tensor:
    """Returns the first `count` of `columns`, whose `values` fall, and any that tie with the last of them."""
    least, *following = values[count - 1 : count + 1].tolist()
    if least == -torch.inf or (following and following[0] < least):
        return columns[:count]
    return torch.nonzero(scaled >= least)[:, 0]
