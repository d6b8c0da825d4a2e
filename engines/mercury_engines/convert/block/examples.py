"""What a block conversion learns from: prompts, their answers, and the teacher's likeliest tokens."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

TOP_TOKENS = 8
GROUP_SIZE = 8
"""This many examples are computed together, and their common prefix only once."""


class Lesson(NamedTuple):
    """A prompt to train on. Without an `answer`, the teacher writes one."""

    prompt: Sequence[int]
    answer: Sequence[int] | None = None
    prefix: int = 0
    """How many of the prompt's first tokens many others share, as they do a system prompt."""


class Demonstration(NamedTuple):
    prompt: Sequence[int]
    answer: Sequence[int]
    top_ids: Tensor
    """`[answer, top]`: the likeliest tokens at each position, best first."""
    top_logprobs: Tensor
    prefix: int = 0

    @classmethod
    def given(
        cls, prompt: Sequence[int], answer: Sequence[int], prefix: int = 0
    ) -> "Demonstration":
        """An answer that came with its prompt is taken as certain."""
        logprobs = torch.full((len(answer), TOP_TOKENS), -torch.inf)
        logprobs[:, 0] = 0.0
        return cls(
            prompt, answer, torch.tensor(answer)[:, None].expand_as(logprobs), logprobs, prefix
        )


def common_length(sequences: Iterable[Sequence[int]]) -> int:
    """Returns the length of their common prefix."""
    are_same = (len(set(tokens)) == 1 for tokens in zip(*sequences, strict=False))
    return sum(takewhile(bool, are_same))


def grouped(examples: Sequence[Demonstration], rng: random.Random) -> list[list[Demonstration]]:
    """Shuffles the examples into groups, each with one `prefix` as far as there are enough."""
    by_prefix = defaultdict(list)
    for example in rng.sample(examples, len(examples)):
        by_prefix[tuple(example.prompt[: example.prefix])].append(example)
    groups, alone = [], []
    for alike in by_prefix.values():
        if len(alike) > 1:
            groups += _split(alike)
        else:
            alone += alike
    groups += _split(alone)
    return rng.sample(groups, len(groups))


def shared_out(groups: Sequence[Sequence[Demonstration]], workers: int) -> list[list[int]]:
    """Returns the indices of each worker's groups, so that the workers finish a step at about the same time."""
    # An answer's token is computed once as it is, about once as a mask, and each time by the head as well.
    costs = [
        group[0].prefix
        + sum(len(each.prompt) - each.prefix + 3 * len(each.answer) for each in group)
        for group in groups
    ]
    shares: list[list[int]] = [[] for _ in range(workers)]
    for index in sorted(range(len(groups)), key=costs.__getitem__, reverse=True):
        min(shares, key=lambda share: sum(costs[own] for own in share)).append(index)
    return shares


def _split(examples: list[Demonstration]) -> list[list[Demonstration]]:
    count = -(-len(examples) // GROUP_SIZE)
    return [examples[first::count] for first in range(count)]
