"""Prompts and their answers, laid out as the model sees them while it decodes."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mercury_engines.backends.base import Span
from mercury_engines.engine import Engine
from mercury_engines.models.config import DecoderConfig
from mercury_engines.progress import Progress
from mercury_engines.sampling import Sampling
from mercury_engines.state.grid import Grid

BATCH = 128
_LEAST_HIDDEN = 0.1


class Sample(NamedTuple):
    span: Span
    rows: Sequence[int]
    """Those that predict a token of the answer, in order."""
    targets: Sequence[int]


def answered(
    engine: Engine,
    config: DecoderConfig,
    prompts: Sequence[Sequence[int]],
    samplings: Sequence[Sampling],
    progress: Progress,
    task: str,
) -> list[Sample]:
    samples = []
    for start in range(0, len(prompts), BATCH):
        progress(task, start, len(prompts))
        batch = dict(enumerate(prompts[start : start + BATCH], start))
        results = engine.generate([*batch.values()], [replace(samplings[i], seed=i) for i in batch])
        for (seed, prompt), result in zip(batch.items(), results, strict=True):
            mask_id = engine.loop.limits.mask_token_id
            samples.append(
                sample_of(config, engine.method, mask_id, prompt, result.token_ids, seed)
            )
    progress(task, len(prompts), len(prompts))
    return samples


def is_causal(method: str) -> bool:
    return method in ("verify", "autoregressive")


def sample_of(
    config: DecoderConfig,
    method: str,
    mask_id: int | None,
    prompt: Sequence[int],
    answer: Sequence[int],
    seed: int,
) -> Sample:
    """A diffusion model gets the answer partly hidden, by a share that differs between samples."""
    tokens, decoding, start = [*prompt, *answer], config.decoding, len(prompt)
    if is_causal(method):
        return Sample(Span.causal(tokens[:-1], [], 0), range(start - 1, len(tokens) - 1), answer)
    chance, end = random.Random(seed), len(tokens)
    count = max(1, round(chance.uniform(_LEAST_HIDDEN, 1) * len(answer)))
    hidden = sorted(chance.sample(range(start, end), count))
    targets = [tokens[at] for at in hidden]
    for at in hidden:
        tokens[at] = chance.randrange(config.vocab_size) if mask_id is None else mask_id
    until = [end] * end
    if method != "masked":
        grid = Grid(decoding.block_size or 1, start * decoding.blocks_from_prompt, causal=False)
        opened = grid.block_start(start) if decoding.causal_context else 0
        until = [at + 1 if at < opened else min(end, grid.visible_until(at)) for at in range(end)]
    added = torch.zeros(len(answer), config.hidden_size) if method == "uniform" else None
    rows = [at - decoding.shifted for at in hidden]
    return Sample(Span(tokens, range(end), until, [], 0, added), rows, targets)
