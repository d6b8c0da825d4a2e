"""Computes logprobs for the requests that ask for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines.state.request import Logprob


class RowLogprobs(NamedTuple):
    """The logprobs kept from one row's unprocessed logits: its top tokens, and those that may be written."""

    top: tuple[tuple[int, float], ...]
    candidates: Mapping[int, float]

    @classmethod
    def read(cls, row: Sequence[float], num_candidates: int, top: int) -> "RowLogprobs":
        """Parses a row of `logprob_table`, which may list more than `top` tokens."""
        pairs = list(zip(map(int, row[::2]), row[1::2], strict=True))
        return cls(tuple(pairs[num_candidates:][:top]), dict(pairs[:num_candidates]))

    def of(self, token: int) -> Logprob:
        return Logprob(self.candidates[token], self.top)


def logprob_table(logits: Tensor, top: int, candidates: Tensor) -> Tensor:
    """Turns `[rows, vocab]` logits and `[rows, n]` candidate ids into a table, `[rows, 2 * (n + top)]`.

    Token ids alternate with their logprobs: first the candidates, and then the likeliest tokens.
    """
    logprobs = logits.float().log_softmax(dim=1)
    ids = torch.cat([candidates, logprobs.topk(min(top, logits.shape[1])).indices], dim=1)
    return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=2).flatten(1)
