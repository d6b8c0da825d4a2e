"""The GPU's version of `sampler.draw`, which draws all rows at once and never waits for the device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury_engines import kernels, noise
from mercury_engines.sample.draw import TINY, Draw, RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.tensors import HostArrays, power_of_two

_ALL_TOKENS = 2**24  # A top-k that no vocabulary reaches, and that fp32 holds exactly.


def pack_rules(rules: Sequence[RowSampling]) -> HostArrays:
    """Returns `settings` and `keys`, both `[rows, 3]`, as `kernels/sampling.py` describes them."""
    distinct = {rule: index for index, rule in enumerate(dict.fromkeys(rules))}
    settings = [(rule.temperature, _top_k(rule), rule.top_p) for rule in distinct]
    keys = [(*noise.halves(rule.key), rule.temperature > 0) for rule in distinct]
    rows = np.array([distinct[rule] for rule in rules])
    return {
        "settings": np.array(settings, np.float32).clip(min=TINY)[rows],
        "keys": np.array(keys, np.int32)[rows],
    }


class BatchedDraw(NamedTuple):
    """What the launches of a draw depend on. All else is in the arrays of `pack_rules`."""

    is_fused: bool
    """Whether Triton kernels draw. They need none of the shortcuts below, and so fewer CUDA graphs."""
    takes_noise: bool
    measures: frozenset[str]
    widest: int
    """At least the top-k of every row where top-k or top-p matters, or 0 if there is none."""

    @classmethod
    def of(cls, inputs: SamplerInput, device: torch.device) -> "BatchedDraw":
        # A cut cannot change a greedy row's token, so it matters there only for scoring a draft.
        rules = {rule for rule in inputs.rules if rule.temperature or inputs.drafts}
        cuts = [_top_k(rule) for rule in rules if _top_k(rule) < _ALL_TOKENS or rule.top_p < 1]
        if kernels.are_available(device):
            return cls(True, True, frozenset(), _ALL_TOKENS if cuts else 0)
        widest = power_of_two(max(cuts)) if cuts else 0
        return cls(False, any(r.temperature for r in rules), frozenset(inputs.measures), widest)

    def draw(
        self, logits: Tensor, arrays: Mapping[str, Tensor], banned: int | None, tempered: bool
    ) -> dict[str, Tensor]:
        """Draws from `[rows, vocab]` logits, and returns `Draw.fields`."""
        settings, keys = arrays["settings"], arrays["keys"]
        if self.is_fused:
            from mercury_engines.kernels import sampling

            floors = sampling.floors(logits, settings, banned) if self.widest else None
            table = sampling.draw(logits, settings, keys, floors, banned, tempered)
            return dict(zip(sampling.MEASURES, table.unbind(dim=1), strict=True))
        scores, measured = logits, logits
        if banned is not None:
            scores = logits.clone()
            scores[:, banned].fill_(-torch.inf)
        if self.takes_noise:
            high, low, is_hot = keys.split(1, dim=1)
            scaled = (scores - scores.amax(dim=1, keepdim=True)) / settings[:, :1]
            if self.widest:
                scaled = scaled.where(scores >= self._floors(scores, settings)[:, None], -torch.inf)
            is_random = is_hot.bool() & (settings[:, 1:2] > 1)
            ids = noise.hash_vocabulary(logits.shape[1], logits.device)
            scores = scaled + noise.gumbel(ids, high, low).where(is_random, 0.0)
            measured = scaled.where(is_hot.bool(), logits) if tempered else logits
        return Draw(scores.argmax(dim=1), measured).fields(logits, self.measures)

    def are_candidates(
        self, logits: Tensor, arrays: Mapping[str, Tensor], columns: Tensor
    ) -> Tensor:
        """Does `RowDraw.are_candidates`."""
        own = logits.gather(1, columns[:, None])[:, 0]
        return own >= self._floors(logits, arrays["settings"]) if self.widest else own > -torch.inf

    def _floors(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Returns `[rows]`: the lowest logit of each row that top-k and then top-p keep."""
        if self.is_fused:
            from mercury_engines.kernels.sampling import floors

            return floors(logits, settings, None)
        size, (temperature, top_k, top_p) = logits.shape[1], settings.split(1, dim=1)
        values = logits.topk(min(self.widest, size)).values
        within = torch.arange(values.shape[1], device=logits.device) < top_k
        peak, last = values[:, :1], values.where(within, torch.inf).amin(dim=1, keepdim=True)
        # Top-p's shares are of all that top-k keeps, which includes ties that `values` may lack.
        total = ((logits - peak) / temperature).exp().where(logits >= last, 0.0).sum(dim=1)
        shares = ((values - peak) / temperature).exp() / total[:, None]
        within &= (shares.cumsum(dim=1) - shares < top_p) | (top_p == 1)
        least = values.where(within, torch.inf).amin(dim=1)
        return least.where(((top_k < size) | (top_p < 1))[:, 0], -torch.inf)


def _top_k(rule: RowSampling) -> int:
    return min(rule.top_k or _ALL_TOKENS, _ALL_TOKENS)
