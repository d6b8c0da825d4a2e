"""The one sampler: masks logits, draws a token from each row, and reduces the rest to a few numbers.

A draw is the argmax of the logits plus Gumbel noise, and the noise is a hash of a key and the token
id. So a draw depends on nothing else in the batch, is the same on every device, and tends to agree
between a model and a denoiser that approximates it.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mercury_engines.sampling import Sampling

# SplitMix64's multipliers, as signed integers.
_GOLDEN, _MIX_A, _MIX_B = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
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
    """The column drawn from each row. The reductions are of the untempered softmax, made on demand."""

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


def draw(
    logits: Tensor,
    rules: Sequence[Rule],
    allowed: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> Draw:
    """Draw from `[rows, columns]`. `token_ids` names the columns, if they are not the vocabulary."""
    if allowed is not None:
        logits = logits.masked_fill(~allowed.to(logits.device), -torch.inf)
    columns = _argmax(logits)
    for row, rule in enumerate(rules):
        if rule.temperature > 0:
            ids = torch.arange(logits.shape[1]) if token_ids is None else token_ids[row]
            # Shifted and clamped, so that a tiny temperature cannot overflow.
            scaled = (logits[row] - logits[row, columns[row]]) / max(rule.temperature, 1e-20)
            kept = _candidates(scaled, rule)
            noisy = scaled[kept] + _gumbel(ids.to(logits.device)[kept], rule.key)
            best = _argmax(noisy[None])[0]
            columns[row] = best if isinstance(kept, slice) else int(kept[best])
    return Draw(columns, logits)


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


def _gumbel(token_ids: Tensor, key: int) -> Tensor:
    bits = token_ids * _GOLDEN + key
    bits = (bits ^ _shifted(bits, 30)) * _MIX_A
    bits = (bits ^ _shifted(bits, 27)) * _MIX_B
    # Large noise comes from values near 0, where a float is finest, so rare tokens get their due.
    uniform = (_shifted(bits, 11).float() * 2.0**-53).clamp_(2.0**-54, 1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _shifted(bits: Tensor, count: int) -> Tensor:
    """A logical right shift."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
