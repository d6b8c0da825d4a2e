"""The one sampler: masks logits, draws a token from each row, and reduces the rest to a few numbers.

A draw is the argmax of the logits plus Gumbel noise, and the noise is a hash of a key and the token
id. So a draw depends on nothing else in the batch, is the same on every device, and tends to agree
between a model and a denoiser that approximates it.

A CPU draws row by row, with shortcuts that look at the values. A GPU draws all rows at once, and is
never asked for a value.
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
from mercury_engines.tensors import beside

_LIKELY_NUCLEUS = 256  # A nucleus is nearly always this small, which spares sorting the vocabulary.
_TINY = 1e-20  # The least temperature or top-p that fp32 is trusted with.


@dataclass(frozen=True)
class Rule:
    """How to draw one row."""

    temperature: float
    top_p: float
    top_k: int
    key: int

    @classmethod
    def at(cls, sampling: Sampling, seed: int, position: int, step: int = 0) -> "Rule":
        digest = hashlib.blake2b(f"{seed} {position} {step}".encode(), digest_size=8).digest()
        key = int.from_bytes(digest, "little", signed=True)
        return cls(sampling.temperature, sampling.top_p, sampling.top_k, key)

    def cuts(self, size: int) -> bool:
        """Whether top-k or top-p may drop any of `size` columns."""
        return 0 < self.top_k < size or self.top_p < 1


GREEDY = Rule(temperature=0, top_p=1, top_k=0, key=0)


@dataclass(frozen=True)
class Draw:
    """The column drawn from each row. The reductions are of the softmax of `logits`, made on demand."""

    columns: Tensor
    logits: Tensor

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
        """The best probability less the second best."""
        best = self.logprobs.topk(2).values.exp()
        return best[:, 0] - best[:, 1]


def masked(logits: Tensor, allowed: Tensor | None) -> Tensor:
    return logits if allowed is None else logits.where(allowed.to(logits.device), -torch.inf)


def draw(
    logits: Tensor,
    rules: Sequence[Rule],
    allowed: Tensor | None = None,
    *,
    token_ids: Tensor | None = None,
    banned: int | None = None,
    tempered: bool = False,
) -> Draw:
    """Draw from `[rows, columns]`.

    `token_ids` names the columns, if they are not the vocabulary. The `banned` column is never drawn
    but, as in the published samplers, still counts in the reductions. With `tempered`, those are
    taken after temperature, top-k and top-p.
    """
    logits = masked(logits, allowed)
    how = _draw_apart if logits.is_cpu else _draw_together
    return how(logits, rules, token_ids, banned, tempered)


def are_candidates(logits: Tensor, rules: Sequence[Rule], columns: Tensor) -> Tensor:
    """Whether top-k and top-p leave each row's column in play."""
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


def _draw_apart(
    logits: Tensor,
    rules: Sequence[Rule],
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
            ids = (
                noise.spread_vocabulary(len(scores), scores.device)
                if token_ids is None
                else noise.spread(token_ids[row])
            )
            noisy = scaled[kept] + noise.gumbel(ids[kept], *noise.halves(rule.key))
            (best,) = _argmax(noisy[None])
            columns[row] = best if isinstance(kept, slice) else int(kept[best])
            if tempered:
                shaped[row] = (
                    scaled
                    if isinstance(kept, slice)
                    else torch.full_like(scaled, -torch.inf).index_copy_(0, kept, scaled[kept])
                )
    reshaped = tempered and any(rule.temperature for rule in rules)
    return Draw(torch.tensor(columns), torch.stack(shaped) if reshaped else logits)


def _scaled(logits: Tensor, rule: Rule, best: Tensor) -> Tensor:
    return (logits - best).div_(max(rule.temperature, _TINY))


def _argmax(scores: Tensor) -> list[int]:
    # On a CPU, numpy's is vectorised and torch's is not.
    columns: list[int] = scores.numpy().argmax(axis=1).tolist()
    return columns


def _candidates(scaled: Tensor, rule: Rule) -> Tensor | slice:
    """The columns that top-k and then top-p keep."""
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
    logits: Tensor, rules: Sequence[Rule], banned: int | None, tempered: bool
) -> dict[str, Tensor]:
    """`draw` and all its reductions by name, where there are Triton kernels."""
    from mercury_engines.kernels import sampling

    settings, size = _settings(logits, rules), logits.shape[1]
    is_cut = any(rule.temperature and rule.cuts(size) for rule in rules)
    floors = sampling.floors(logits, settings, banned) if is_cut else None
    table = sampling.draw(logits, settings, _keys(logits, rules), floors, banned, tempered)
    return dict(zip(sampling.MEASURES, table.unbind(dim=1), strict=True))


def _draw_together(
    logits: Tensor,
    rules: Sequence[Rule],
    token_ids: Tensor | None,
    banned: int | None,
    tempered: bool,
) -> Draw:
    scores = (
        logits if banned is None else logits.index_fill(1, beside(logits, [banned]), -torch.inf)
    )
    if not any(rule.temperature for rule in rules):
        return Draw(scores.argmax(dim=1), logits)
    scaled = _shape_together(scores, rules)
    high, low, is_hot = _keys(logits, rules).split(1, dim=1)
    if token_ids is None and kernels.are_available(logits.device):
        columns = draw_fused(logits, rules, banned, tempered)["token"].long()
    else:
        ids = (
            noise.spread_vocabulary(logits.shape[1], logits.device)
            if token_ids is None
            else noise.spread(beside(logits, token_ids))
        )
        columns = (scaled + noise.gumbel(ids, high, low) * is_hot).argmax(dim=1)
    return Draw(columns, scaled.where(is_hot.bool(), logits) if tempered else logits)


def _shape_together(logits: Tensor, rules: Sequence[Rule]) -> Tensor:
    """The logits after temperature, and minus infinity where top-k and then top-p drop them."""
    settings = _settings(logits, rules)
    scaled: Tensor = (logits - logits.amax(dim=1, keepdim=True)) / settings[:, :1]
    if not any(rule.cuts(logits.shape[1]) for rule in rules):
        return scaled
    return scaled.where(logits >= _floors(logits, rules, settings)[:, None], -torch.inf)


def _floors(logits: Tensor, rules: Sequence[Rule], settings: Tensor) -> Tensor:
    """The least logit of each row that top-k and then top-p keep."""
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


def _settings(logits: Tensor, rules: Sequence[Rule]) -> Tensor:
    """`[rows, 3]`: temperature, top-k and top-p."""
    size = logits.shape[1]
    rows = [(r.temperature, min(r.top_k or size, size), r.top_p) for r in rules]
    return beside(logits, np.array(rows, np.float32).clip(min=_TINY), torch.float32)


def _keys(logits: Tensor, rules: Sequence[Rule]) -> Tensor:
    """`[rows, 3]`: the halves of each key, and 1 if the row takes noise."""
    rows = [(*noise.halves(rule.key), rule.temperature > 0) for rule in rules]
    return beside(logits, np.array(rows, np.int32), torch.int32)
