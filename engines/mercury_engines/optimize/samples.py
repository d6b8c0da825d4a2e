"""Calibration samples: prompts and their answers, laid out as the model sees them while decoding."""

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
_MIN_MASKED_SHARE = 0.1


class Sample(NamedTuple):
    """One sequence to run, and the predictions in it that are scored."""

    span: Span
    rows: Sequence[int]  # The positions that predict a token of the answer, in order.
    targets: Sequence[int]  # The token that each of those should predict.


def generate_samples(
    engine: Engine,
    config: DecoderConfig,
    prompts: Sequence[Sequence[int]],
    samplings: Sequence[Sampling],
    progress: Progress,
    task: str,
) -> list[Sample]:
    """Has the engine answer each prompt, seeded by its index, and returns the answers as samples."""
    samples, mask_id = [], engine.loop.limits.mask_token_id
    for start in range(0, len(prompts), BATCH):
        progress(task, start, len(prompts))
        batch = dict(enumerate(prompts[start : start + BATCH], start))
        results = engine.generate([*batch.values()], [replace(samplings[i], seed=i) for i in batch])
        for (seed, prompt), result in zip(batch.items(), results, strict=True):
            answer = result.token_ids
            samples.append(sample_of(config, engine.method, mask_id, prompt, answer, seed))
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
    """Builds a sample. For a diffusion model, a random share of the answer is masked, and is what is scored."""
    tokens, decoding, start = [*prompt, *answer], config.decoding, len(prompt)
    if is_causal(method):
        return Sample(Span.causal(tokens[:-1], [], 0), range(start - 1, len(tokens) - 1), answer)
    rng, end = random.Random(seed), len(tokens)
    count = max(1, round(rng.uniform(_MIN_MASKED_SHARE, 1) * len(answer)))
    masked = sorted(rng.sample(range(start, end), count))
    targets = [tokens[at] for at in masked]
    for at in masked:
        tokens[at] = rng.randrange(config.vocab_size) if mask_id is None else mask_id
    until = [end] * end
    if method != "masked":
        origin = start if decoding.blocks_from_prompt else 0
        grid = Grid(decoding.block_size or 1, origin, causal=False)
        opened = grid.block_start(start) if decoding.causal_context else 0
        until = [at + 1 if at < opened else min(end, grid.visible_until(at)) for at in range(end)]
    added = torch.zeros(len(answer), config.hidden_size) if method == "uniform" else None
    rows = [at - 1 for at in masked] if decoding.shifted else masked
    return Sample(Span(tokens, range(end), until, [], 0, added), rows, targets)
