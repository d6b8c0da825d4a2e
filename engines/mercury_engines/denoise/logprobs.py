"""Log-probabilities, for the requests that ask for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines.state.request import Logprob


class RowLogprobs(NamedTuple):
    """What is kept of one row's logits, as the model gave them."""

    top: tuple[tuple[int, float], ...]
    candidates: Mapping[int, float]

    @classmethod
    def read(cls, row: Sequence[float], num_candidates: int, top: int) -> "RowLogprobs":
        """From a row of `logprob_table`, which may list more than `top` tokens."""
        pairs = list(zip(map(int, row[::2]), row[1::2], strict=True))
        return cls(tuple(pairs[num_candidates:][:top]), dict(pairs[:num_candidates]))

    def of(self, token: int) -> Logprob:
        return Logprob(self.candidates[token], self.top)


def logprob_table(logits: Tensor, top: int, candidates: Tensor) -> Tensor:
    """Ids and their logprobs in turn: each row's `candidates`, and then its likeliest tokens."""
    logprobs = logits.float().log_softmax(dim=1)
    ids = torch.cat([candidates, logprobs.topk(min(top, logits.shape[1])).indices], dim=1)
    return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=2).flatten(1)
