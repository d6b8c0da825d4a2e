"""Log-probabilities, for the requests that ask for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from mercury_engines.runtime.request import Logprob
from mercury_engines.tensors import beside


class Odds(NamedTuple):
    """What is kept of one row's logits, as the model gave them."""

    top: tuple[tuple[int, float], ...]
    candidates: Mapping[int, float]

    def of(self, token: int) -> Logprob:
        return Logprob(self.candidates[token], self.top)


def odds_of(logits: Tensor, top: int, candidates: Sequence[Sequence[int]]) -> list[Odds]:
    """`candidates` holds, for each row, the tokens that may come to be written there."""
    logprobs = logits.float().log_softmax(dim=1)
    best = logprobs.topk(min(top, logits.shape[1]))
    own = logprobs.gather(1, beside(logits, candidates)).tolist()
    rows = zip(best.indices.tolist(), best.values.tolist(), candidates, own, strict=True)
    return [
        Odds(tuple(zip(ids, values, strict=True)), dict(zip(tokens, scores, strict=True)))
        for ids, values, tokens, scores in rows
    ]
