"""Denoises a canvas of random tokens, re-noising what is unsure: DiffusionGemma's method."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend
from mercury_engines.backends.memory import LOGIT_ROWS
from mercury_engines.denoise import pace
from mercury_engines.denoise.block import block_needs
from mercury_engines.denoise.constraints import allowed_next, num_passing
from mercury_engines.denoise.logits_processors import apply_processors, processor_for
from mercury_engines.denoise.logprobs import RowLogprobs, logprob_table
from mercury_engines.denoise.method import Advance, FixedWidth, Needs, Work, context_span
from mercury_engines.denoise.sampler import GREEDY, Rule, draw, masked
from mercury_engines.denoise.sampler_output import SamplerOutput
from mercury_engines.hooks import HIGH
from mercury_engines.models.config import DecoderConfig
from mercury_engines.sampling import STEP_WINDOW
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import beside

# The reference sampler's settings.
_STEPS, _ENTROPY_BOUND = 48, 0.1
_COLDEST, _HOTTEST = 0.4, 0.8
_CONFIDENT_ENTROPY = 0.005


@dataclass
class _Canvas:
    tokens: list[int]
    added: Tensor
    rung: str
    num_steps: int
    entropy_bound: float
    step: int = 0
    best: list[int] = field(default_factory=list)
    """The last step's likeliest tokens."""
    is_strict: bool = False
    """It holds a token that only `high` may write."""
    num_pending: float = 0.0
    """No token is settled until all are, so each step counts for an equal share of what is left."""


def noise(seed: int, start: int, step: int, count: int, vocab_size: int) -> list[int]:
    source = random.Random(f"{seed} {start} {step}")
    return [int(source.random() * vocab_size) for _ in range(count)]


class UniformDiffusion(FixedWidth):
    def __init__(self, backend: Backend, config: DecoderConfig) -> None:
        self._backend = backend
        self._config = config
        self.block_size = config.decoding.block_size or 1
        self._fewest_steps = -(-STEP_WINDOW // self.block_size)

    def start(self, sequence: SequenceState) -> None:
        pace.check_settings(sequence.sampling, "uniform", ["steps_per_block"], self._fewest_steps)
        sequence.grid = Grid(self.block_size, sequence.prompt_length)
        sequence.rung = pace.rung_of(sequence.sampling, sequence.sampling.steps_per_block)

    def needs(self, sequence: SequenceState) -> Needs:
        return block_needs(sequence)

    def update(self, work: Work, hidden: Tensor, picks: SamplerOutput) -> Advance:
        sequence, canvas, start = work.sequence, work.sequence.block, len(work.sequence.tokens)
        assert isinstance(canvas, _Canvas)
        temperature = _COLDEST + (_HOTTEST - _COLDEST) * (1 - canvas.step / canvas.num_steps)
        drawn: list[int] = []
        best, entropies, added = [], [], []
        for chunk in picks.logits(0, len(work.read)):
            positions = range(start + len(drawn), start + len(drawn) + len(chunk))
            chunk = _steered(sequence, chunk, canvas.best, len(drawn))
            result = draw(
                chunk / temperature,
                [Rule.at(sequence.sampling, sequence.seed, p, canvas.step) for p in positions],
            )
            drawn += result.columns.tolist()
            best += draw(chunk, [GREEDY] * len(chunk)).columns.tolist()
            entropies += result.entropy.tolist()
            added.append(self._backend.expected_embedding(result.logprobs.exp()))

        canvas.num_pending += (len(best) - canvas.num_pending) / (canvas.num_steps - canvas.step)
        canvas.step += 1
        settled = best == canvas.best and sum(entropies) < _CONFIDENT_ENTROPY * len(best)
        if canvas.rung != HIGH and sequence.request.is_strict:
            kept = sequence.until_end(best, start)
            if any(sequence.is_strict(kept[:at], token) for at, token in enumerate(kept)):
                full = self._open(sequence, HIGH)
                canvas.num_steps, canvas.entropy_bound = (
                    max(canvas.step, full.num_steps),
                    full.entropy_bound,
                )
                canvas.rung, canvas.is_strict = HIGH, True
        if settled or canvas.step == canvas.num_steps:
            sequence.block = None
            tokens = self._constrained(sequence, best, hidden)
            self._note_logprobs(sequence, tokens, hidden)
            return Advance(tokens, sequence.num_uncached)

        canvas.best = best
        canvas.added = torch.cat(added)
        canvas.tokens = self._noise(sequence, canvas.step)
        surest = sorted(range(len(best)), key=entropies.__getitem__)
        for offset, before in zip(
            surest, accumulate((entropies[i] for i in surest), initial=0.0), strict=False
        ):
            if before <= canvas.entropy_bound:
                canvas.tokens[offset] = drawn[offset]
        return Advance([], sequence.num_uncached, best)

    def _work(self, sequence: SequenceState, rung: str) -> Work:
        if not isinstance(sequence.block, _Canvas):
            sequence.block = self._open(sequence, rung)
        canvas = sequence.block
        if canvas.is_strict:
            rung = HIGH
        if rung != canvas.rung:  # The part that is left gets that rung's share of steps.
            wanted, left = self._open(sequence, rung), 1 - canvas.step / canvas.num_steps
            canvas.num_steps = canvas.step + max(1, round(left * wanted.num_steps))
            canvas.rung, canvas.entropy_bound = rung, wanted.entropy_bound
        span = context_span(sequence, len(sequence.tokens), canvas.tokens, canvas.added)
        return Work(sequence, span, range(sequence.num_uncached, len(span.tokens)), canvas.rung)

    def _open(self, sequence: SequenceState, rung: str) -> _Canvas:
        lower = pace.LADDER.get(rung)
        steps = lower.canvas_steps if lower else sequence.sampling.steps_per_block or _STEPS
        if rung != HIGH and (cap := pace.step_cap(sequence.sampling, self._fewest_steps)):
            done = sequence.num_generated
            steps = min(
                steps,
                pace.steps_between(
                    cap, done, done + self.block_size, done + sequence.num_remaining
                ),
            )
        blank = torch.zeros(self.block_size, self._config.hidden_size)
        return _Canvas(
            self._noise(sequence, 0),
            blank,
            rung,
            steps,
            lower.entropy_bound if lower else _ENTROPY_BOUND,
        )

    def _noise(self, sequence: SequenceState, step: int) -> list[int]:
        return noise(
            sequence.seed, len(sequence.tokens), step, self.block_size, self._config.vocab_size
        )

    def _constrained(self, sequence: SequenceState, tokens: list[int], hidden: Tensor) -> list[int]:
        """The first token that the constraint refuses becomes the likeliest that it allows.

        The canvas ends there, since the rest was written to follow the refused token.
        """
        run = sequence.until_end(tokens, len(sequence.tokens))
        done = num_passing(sequence, run)
        if done == len(run):
            return run
        logits = masked(self._backend.head(hidden[done : done + 1]), allowed_next(sequence))
        (token,) = draw(_steered(sequence, logits, run, done), [GREEDY]).columns.tolist()
        if not num_passing(sequence, [token]):
            return run[:done]
        forced = sequence.constraint.forced() if sequence.constraint else ()
        kept = sequence.until_end([*run[:done], token, *forced], len(sequence.tokens))[
            : len(tokens)
        ]
        return kept[: done + 1 + num_passing(sequence, kept[done + 1 :])]

    def _note_logprobs(self, sequence: SequenceState, tokens: list[int], hidden: Tensor) -> None:
        if (top := sequence.sampling.logprobs) is None:
            return
        for first in range(0, len(tokens), LOGIT_ROWS):
            part = tokens[first : first + LOGIT_ROWS]
            logits = self._backend.head(hidden[first : first + len(part)])
            table = logprob_table(logits, top, beside(logits, part)[:, None]).tolist()
            for at, row in enumerate(table, first):
                sequence.logprobs[len(sequence.tokens) + at] = RowLogprobs.read(row, 1, top).of(
                    tokens[at]
                )


def _steered(sequence: SequenceState, logits: Tensor, guesses: list[int], first: int) -> Tensor:
    """Each row, from offset `first` of the canvas, counts the `guesses` to its left as written."""
    start = len(sequence.tokens)
    offsets = range(first, first + len(logits))
    rows = [
        row for at in offsets for row in processor_for(sequence, start, guesses[:at], [start + at])
    ]
    return apply_processors(logits, rows)
