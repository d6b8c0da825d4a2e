"""The one sampler: masks logits, draws a token from each row, and reduces the rest to a few numbers.

A draw is the argmax of the logits plus Gumbel noise, and the noise is a hash of a key and the token
id. So a draw depends on nothing else in the batch, is the same on every device, and tends to agree
between a model and a denoiser that approximates it.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from mercury_engines.sampling import Sampling

# MurmurHash3's multipliers, as signed integers. 32-bit products vectorise; 64-bit ones do not.
_MIX_A, _MIX_B = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32
_LIKELY_NUCLEUS = 256  # A nucleus is nearly always this small, which spares sorting the vocabulary.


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


@dataclass(frozen=True)
class Draw:
    """The column drawn from each row. The reductions are of the softmax of `logits`, made on demand."""

    columns: list[int]
    logits: Tensor

    @cached_property
    def logprobs(self) -> Tensor:
        return self.logits.log_softmax(dim=-1)

    @property
    def confidence(self) -> Tensor:
        columns = torch.tensor(self.columns, device=self.logits.device)
        return self.logprobs.gather(1, columns[:, None]).exp()[:, 0]

    @property
    def entropy(self) -> Tensor:
        entropy: Tensor = torch.special.entr(self.logprobs.exp()).sum(dim=-1)
        return entropy

    @property
    def margin(self) -> Tensor:
        """The best probability less the second best."""
        best = self.logprobs.topk(2).values.exp()
        return best[:, 0] - best[:, 1]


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
    if allowed is not None:
        logits = logits.masked_fill(~allowed.to(logits.device), -torch.inf)
    columns, shaped = _argmax(logits), list(logits) if tempered else []
    for row, rule in enumerate(rules):
        scores = logits[row]
        if columns[row] == banned:
            scores = scores.index_fill(0, torch.tensor(banned, device=scores.device), -torch.inf)
            (columns[row],) = _argmax(scores[None])
        if rule.temperature > 0:
            scaled = _scaled(scores, rule, scores[columns[row]])
            if banned is not None:
                scaled[banned] = -torch.inf
            kept = _candidates(scaled, rule)
            spread = (
                _spread_vocabulary(len(scores), scores.device)
                if token_ids is None
                else _spread(token_ids[row].to(scores.device))
            )
            (best,) = _argmax((scaled[kept] + _gumbel(spread[kept], rule.key))[None])
            columns[row] = best if isinstance(kept, slice) else int(kept[best])
            if tempered:
                shaped[row] = (
                    scaled
                    if isinstance(kept, slice)
                    else torch.full_like(scaled, -torch.inf).index_copy_(0, kept, scaled[kept])
                )
    reshaped = tempered and any(rule.temperature for rule in rules)
    return Draw(columns, torch.stack(shaped) if reshaped else logits)


def is_candidate(logits: Tensor, rule: Rule, column: int) -> bool:
    """Whether top-k and top-p leave `column` of one row in play."""
    kept = _candidates(_scaled(logits, rule, logits.max()), rule)
    return isinstance(kept, slice) or bool((kept == column).any())


def _scaled(logits: Tensor, rule: Rule, best: Tensor) -> Tensor:
    # Shifted and clamped, so that a tiny temperature cannot overflow.
    return (logits - best).div_(max(rule.temperature, 1e-20))


def _argmax(scores: Tensor) -> list[int]:
    # On a CPU, numpy's is vectorised and torch's is not.
    best = scores.numpy().argmax(axis=1) if scores.is_cpu else scores.argmax(dim=1)
    columns: list[int] = best.tolist()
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


def _spread(token_ids: Tensor) -> Tensor:
    """The first round of the hash, which does not depend on the key."""
    return _mixed(token_ids.int(), _MIX_B)


@cache
def _spread_vocabulary(size: int, device: torch.device) -> Tensor:
    return _spread(torch.arange(size, device=device))


def _gumbel(spread: Tensor, key: int) -> Tensor:
    bits = _mixed(spread ^ (key >> 32), _MIX_A)
    bits = _mixed(bits.add_(key % 2**32 - 2**31), _MIX_B)
    # Large noise comes from values near 0, where a float is finest, so rare tokens get their due.
    uniform = bits.float().abs_().mul_(-(2.0**-31)).clamp_(2.0**-24 - 1, -(2.0**-32))
    return uniform.log1p_().neg_().log_().neg_()


def _mixed(bits: Tensor, multiplier: int) -> Tensor:
    product = bits * multiplier
    return product.bitwise_xor_((product >> 16).bitwise_and_(0xFFFF))
