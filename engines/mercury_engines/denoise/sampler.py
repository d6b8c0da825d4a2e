"""The sampler that every method uses. It draws a token from each row, and computes a few statistics.

A draw is the argmax of the logits plus Gumbel noise, and the noise is a hash of a key and the token id. A draw
therefore depends on nothing else in the batch, is the same on every device, and tends to agree between a model
and a denoiser that approximates it.

A CPU draws row by row, with shortcuts that depend on the values. A GPU draws all rows at once, without ever
synchronising with the host.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mercury_engines import kernels, noise
from mercury_engines.sampling import Sampling
from mercury_engines.tensors import to_device_of

_LIKELY_NUCLEUS = 256  # Top-p nearly always keeps fewer tokens than this, which avoids a full sort.
_TINY = 1e-20  # The lowest temperature or top-p that is safe in fp32.


@dataclass(frozen=True)
class RowSampling:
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

    def cuts(self, size: int) -> bool:
        """Whether top-k or top-p may drop any of `size` columns."""
        return 0 < self.top_k < size or self.top_p < 1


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


def masked(logits: Tensor, allowed: Tensor | None) -> Tensor:
    """Sets `[rows, vocab]` logits to minus infinity wherever the `[vocab]` booleans `allowed` are false."""
    return logits if allowed is None else logits.where(allowed.to(logits.device), -torch.inf)


def draw(
    logits: Tensor,
    rules: Sequence[RowSampling],
    allowed: Tensor | None = None,
    *,
    token_ids: Tensor | None = None,
    banned: int | None = None,
    tempered: bool = False,
) -> Draw:
    """Draws a column from each row of `[rows, columns]` logits, among the `[columns]` that are `allowed`.

    `token_ids`, `[rows, columns]`, names the columns if they are not the vocabulary. The `banned` column is
    never drawn but, as in the published samplers, still counts in the statistics. With `tempered`, the
    statistics are computed after temperature, top-k and top-p.
    """
    logits = masked(logits, allowed)
    how = _draw_by_row if logits.is_cpu else _draw_batched
    return how(logits, rules, token_ids, banned, tempered)


def are_candidates(logits: Tensor, rules: Sequence[RowSampling], columns: Tensor) -> Tensor:
    """Returns `[rows]`: whether top-k and top-p keep each of `columns`, `[rows]`, in `[rows, vocab]` logits."""
    if not logits.is_cpu:
        own = logits.gather(1, columns[:, None])[:, 0]
        if not any(rule.cuts(logits.shape[1]) for rule in rules):
            return own > -torch.inf
        return own >= _floors(logits, rules, _settings(logits, rules))
    kept = (
        _candidates(_scaled(row, rule, row.max()), rule)
        for row, rule in zip(logits, rules, strict=True)
    )
    return torch.tensor(
        [isinstance(k, slice) or column in k for k, column in zip(kept, columns, strict=True)]
    )


def _draw_by_row(
    logits: Tensor,
    rules: Sequence[RowSampling],
    token_ids: Tensor | None,
    banned: int | None,
    tempered: bool,
) -> Draw:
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
            if token_ids is None:
                ids = noise.hash_vocabulary(len(scores), scores.device)
            else:
                ids = noise.hash_token_ids(token_ids[row])
            noisy = scaled[kept] + noise.gumbel(ids[kept], *noise.halves(rule.key))
            (best,) = _argmax(noisy[None])
            columns[row] = best if isinstance(kept, slice) else int(kept[best])
            if tempered and not isinstance(kept, slice):
                scaled = torch.full_like(scaled, -torch.inf).index_copy_(0, kept, scaled[kept])
            if tempered:
                shaped[row] = scaled
    reshaped = tempered and any(rule.temperature for rule in rules)
    return Draw(torch.tensor(columns), torch.stack(shaped) if reshaped else logits)


def _scaled(logits: Tensor, rule: RowSampling, best: Tensor) -> Tensor:
    return (logits - best).div_(max(rule.temperature, _TINY))


def _argmax(scores: Tensor) -> list[int]:
    # On a CPU, numpy's argmax is vectorised and torch's is not.
    columns: list[int] = scores.numpy().argmax(axis=1).tolist()
    return columns


def _candidates(scaled: Tensor, rule: RowSampling) -> Tensor | slice:
    """Returns the columns of one row that top-k and then top-p keep."""
    top_k = rule.top_k if rule.top_k < len(scaled) else 0
    if not top_k and rule.top_p == 1:
        return slice(None)
    values, columns = scaled.topk(top_k or min(_LIKELY_NUCLEUS, len(scaled)))
    if rule.top_p == 1:
        return columns
    log_total = (values if top_k else scaled).logsumexp(dim=0)
    if not top_k and (values - log_total).exp().sum() < rule.top_p:
        values, columns = scaled.sort(descending=True)
    mass = (values - log_total).exp().cumsum(dim=0)
    return columns[: int((mass < rule.top_p).sum()) + 1]


def draw_fused(
    logits: Tensor, rules: Sequence[RowSampling], banned: int | None, tempered: bool
) -> dict[str, Tensor]:
    """Does `draw` on `[rows, vocab]` logits with Triton kernels. Returns each `[rows]` statistic by name."""
    from mercury_engines.kernels import sampling

    settings, size = _settings(logits, rules), logits.shape[1]
    is_cut = any(rule.temperature and rule.cuts(size) for rule in rules)
    floors = sampling.floors(logits, settings, banned) if is_cut else None
    table = sampling.draw(logits, settings, _keys(logits, rules), floors, banned, tempered)
    return dict(zip(sampling.MEASURES, table.unbind(dim=1), strict=True))


def _draw_batched(
    logits: Tensor,
    rules: Sequence[RowSampling],
    token_ids: Tensor | None,
    banned: int | None,
    tempered: bool,
) -> Draw:
    scores = logits
    if banned is not None:
        scores = logits.index_fill(1, to_device_of(logits, [banned]), -torch.inf)
    if not any(rule.temperature for rule in rules):
        return Draw(scores.argmax(dim=1), logits)
    scaled = _tempered_batched(scores, rules)
    high, low, takes_noise = _keys(logits, rules).split(1, dim=1)
    if token_ids is None and kernels.are_available(logits.device):
        columns = draw_fused(logits, rules, banned, tempered)["token"].long()
    else:
        if token_ids is None:
            ids = noise.hash_vocabulary(logits.shape[1], logits.device)
        else:
            ids = noise.hash_token_ids(to_device_of(logits, token_ids))
        columns = (scaled + noise.gumbel(ids, high, low) * takes_noise).argmax(dim=1)
    return Draw(columns, scaled.where(takes_noise.bool(), logits) if tempered else logits)


def _tempered_batched(logits: Tensor, rules: Sequence[RowSampling]) -> Tensor:
    """Returns the logits after temperature, with minus infinity where top-k and then top-p drop them."""
    settings = _settings(logits, rules)
    scaled: Tensor = (logits - logits.amax(dim=1, keepdim=True)) / settings[:, :1]
    if not any(rule.cuts(logits.shape[1]) for rule in rules):
        return scaled
    return scaled.where(logits >= _floors(logits, rules, settings)[:, None], -torch.inf)


def _floors(logits: Tensor, rules: Sequence[RowSampling], settings: Tensor) -> Tensor:
    """Returns `[rows]`: the lowest logit of each row that top-k and then top-p keep."""
    if kernels.are_available(logits.device):
        from mercury_engines.kernels.sampling import floors

        return floors(logits, settings, None)
    size, (temperature, top_k, top_p) = logits.shape[1], settings.split(1, dim=1)
    widest = max(min(rule.top_k or size, size) for rule in rules if rule.cuts(size))
    values = logits.topk(widest).values
    within = torch.arange(widest, device=logits.device) < top_k
    shares = ((values - values[:, :1]) / temperature).where(within, -torch.inf).softmax(dim=1)
    within &= (shares.cumsum(dim=1) - shares < top_p) | (top_p == 1)
    least = values.where(within, torch.inf).amin(dim=1)
    return least.where(((top_k < size) | (top_p < 1))[:, 0], -torch.inf)


def _settings(logits: Tensor, rules: Sequence[RowSampling]) -> Tensor:
    """Returns `[rows, 3]`: temperature, top-k and top-p."""
    size = logits.shape[1]
    rows = [(r.temperature, min(r.top_k or size, size), r.top_p) for r in rules]
    return to_device_of(logits, np.array(rows, np.float32).clip(min=_TINY), torch.float32)


def _keys(logits: Tensor, rules: Sequence[RowSampling]) -> Tensor:
    """Returns `[rows, 3]`: the two halves of each key, and 1 if the row takes noise."""
    rows = [(*noise.halves(rule.key), rule.temperature > 0) for rule in rules]
    return to_device_of(logits, np.array(rows, np.int32), torch.int32)
