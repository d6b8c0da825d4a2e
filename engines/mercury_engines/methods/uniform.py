"""The `uniform` method: denoises a canvas of random tokens, randomising the uncertain ones again each step."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.memory import CPU_LOGIT_ROWS
from mercury_engines.errors import RequestError
from mercury_engines.hooks import HIGH, Decision
from mercury_engines.methods import pace
from mercury_engines.methods.method import Diffusion, StepResult
from mercury_engines.models.config import DecoderConfig
from mercury_engines.runner.work import StepWork, context_span
from mercury_engines.sample.constraints import allowed_next, feed_constraint
from mercury_engines.sample.draw import RowSampling, masked
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.logprobs import RowLogprobs, logprob_table
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sample.processors import (
    apply_processors,
    pack_processors,
    processors_for,
)
from mercury_engines.sample.table import ENTROPY, TOKEN, reduce
from mercury_engines.sampling import STEP_WINDOW
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import to_device_of, uploaded

# The reference sampler's settings.
_STEPS, _ENTROPY_BOUND = 48, 0.1
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.4, 0.8
_CONFIDENT_ENTROPY = 0.005


@dataclass
class _Canvas:
    tokens: list[int]
    added: Tensor  # `[block_size, hidden]`: self-conditioning on the last step's predictions.
    rung: str
    num_steps: int
    entropy_bound: float
    step: int = 0
    best: list[int] = field(default_factory=list)
    """The last step's likeliest tokens."""
    is_strict: bool = False
    """Whether the canvas holds a token that only `high` may write."""
    num_pending: float = 0.0
    """No token is final until all are, so each step counts as an equal share of the remaining progress."""


def noise(seed: int, start: int, step: int, count: int, vocab_size: int) -> list[int]:
    source = random.Random(f"{seed} {start} {step}")
    return [int(source.random() * vocab_size) for _ in range(count)]


class UniformDiffusion(Diffusion):
    """Uniform-state diffusion, as in DiffusionGemma. A canvas is one block, and is output all at once."""

    def __init__(self, backend: Backend, config: DecoderConfig) -> None:
        self._backend = backend
        self._config = config
        self.block_size = config.decoding.block_size or 1
        self._fewest_steps = -(-STEP_WINDOW // self.block_size)

    def start(self, sequence: SequenceState) -> None:
        pace.check_settings(sequence.sampling, "uniform", ["steps_per_block"], self._fewest_steps)
        if (probe := sequence.request.probe) and len(probe.canvas) > self.block_size:
            message = f"these questions do not fit this model's canvas of {self.block_size} tokens"
            raise RequestError(message, "questions")
        sequence.grid = Grid(self.block_size, sequence.prompt_length)
        sequence.rung = pace.rung_of(sequence.sampling, sequence.sampling.steps_per_block)

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        sequence, canvas, start = work.sequence, work.sequence.block, len(work.sequence.tokens)
        assert isinstance(canvas, _Canvas)
        left = 1 - canvas.step / canvas.num_steps
        temperature = _MIN_TEMPERATURE + (_MAX_TEMPERATURE - _MIN_TEMPERATURE) * left
        drawn: list[int] = []
        best: list[int] = []
        entropies, added = [], []
        for chunk in sampled.logits(0, len(work.logit_rows)):
            positions = range(start + len(drawn), start + len(drawn) + len(chunk))
            chunk = _processed(sequence, chunk, canvas.best, len(drawn))
            rules = [
                RowSampling.at(sequence.sampling, sequence.seed, p, canvas.step) for p in positions
            ]
            tempered = chunk / temperature
            table = reduce(tempered, SamplerInput(rules, measures=["entropy"]))
            columns = torch.stack([table[:, TOKEN], chunk.argmax(dim=1).float(), table[:, ENTROPY]])
            sampled_tokens, likeliest, own_entropies = columns.tolist()
            drawn += map(int, sampled_tokens)
            best += map(int, likeliest)
            entropies += own_entropies
            added.append(self._backend.expected_embedding(tempered.softmax(dim=1)))

        canvas.num_pending += (len(best) - canvas.num_pending) / (canvas.num_steps - canvas.step)
        canvas.step += 1
        settled = best == canvas.best and sum(entropies) < _CONFIDENT_ENTROPY * len(best)
        if canvas.rung != HIGH and sequence.request.is_strict:
            kept = sequence.until_end(best, start)
            if any(sequence.is_strict(kept[:at], token) for at, token in enumerate(kept)):
                full = self._open(sequence, HIGH)
                canvas.num_steps = max(canvas.step, full.num_steps)
                canvas.entropy_bound = full.entropy_bound
                canvas.rung, canvas.is_strict = HIGH, True
        if settled or canvas.step == canvas.num_steps:
            sequence.block = None
            tokens = self._constrained(sequence, best, hidden)
            self._record_logprobs(sequence, tokens, hidden)
            return StepResult(tokens, sequence.num_uncached)

        canvas.best = best
        canvas.added = torch.cat(added)
        canvas.tokens = self._noise(sequence, canvas.step)
        surest = sorted(range(len(best)), key=entropies.__getitem__)
        entropy_before = accumulate((entropies[i] for i in surest), initial=0.0)
        for offset, before in zip(surest, entropy_before, strict=False):
            if before <= canvas.entropy_bound:
                canvas.tokens[offset] = drawn[offset]
        return StepResult([], sequence.num_uncached, best)

    def canvas_span(
        self, sequence: SequenceState, canvas: Sequence[int | None]
    ) -> tuple[Span, int]:
        opened = self._open(sequence, HIGH)
        padded = [*canvas, *[canvas[-1]] * self.block_size]
        tokens = [
            n if given is None else given for given, n in zip(padded, opened.tokens, strict=False)
        ]
        span = context_span(sequence, len(sequence.tokens), tokens, opened.added)
        return span, sequence.num_uncached

    def _work(self, sequence: SequenceState, decision: Decision) -> StepWork:
        rung = decision.rung
        if not isinstance(sequence.block, _Canvas):
            sequence.block = self._open(sequence, rung)
        canvas = sequence.block
        if canvas.is_strict:
            rung = HIGH
        if rung != canvas.rung:
            # The unfinished fraction gets that fraction of the new rung's steps.
            wanted, left = self._open(sequence, rung), 1 - canvas.step / canvas.num_steps
            canvas.num_steps = canvas.step + max(1, round(left * wanted.num_steps))
            canvas.rung, canvas.entropy_bound = rung, wanted.entropy_bound
        span = context_span(sequence, len(sequence.tokens), canvas.tokens, canvas.added)
        return StepWork(sequence, span, range(sequence.num_uncached, len(span.tokens)), canvas.rung)

    def _open(self, sequence: SequenceState, rung: str) -> _Canvas:
        lower = pace.LADDER.get(rung)
        steps = lower.canvas_steps if lower else sequence.sampling.steps_per_block or _STEPS
        if rung != HIGH and (cap := pace.step_cap(sequence.sampling, self._fewest_steps)):
            done, total = sequence.num_generated, sequence.num_generated + sequence.num_remaining
            steps = min(steps, pace.steps_between(cap, done, done + self.block_size, total))
        blank = torch.zeros(self.block_size, self._config.hidden_size)
        entropy_bound = lower.entropy_bound if lower else _ENTROPY_BOUND
        return _Canvas(self._noise(sequence, 0), blank, rung, steps, entropy_bound)

    def _noise(self, sequence: SequenceState, step: int) -> list[int]:
        start = len(sequence.tokens)
        return noise(sequence.seed, start, step, self.block_size, self._config.vocab_size)

    def _constrained(self, sequence: SequenceState, tokens: list[int], hidden: Tensor) -> list[int]:
        """Replaces the first token that the constraint rejects with the likeliest one that it allows.

        The canvas ends there, apart from forced tokens, since the rest was written to follow the rejected
        token.
        """
        run = sequence.until_end(tokens, len(sequence.tokens))
        done = feed_constraint(sequence, run)
        if done == len(run):
            return run
        logits = masked(self._backend.head(hidden[done : done + 1]), allowed_next(sequence))
        token = int(_processed(sequence, logits, run, done).argmax())
        if not feed_constraint(sequence, [token]):
            return run[:done]
        forced = sequence.constraint.forced() if sequence.constraint else ()
        kept = [*run[:done], token, *forced][: len(tokens)]
        kept = sequence.until_end(kept, len(sequence.tokens))
        return kept[: done + 1 + feed_constraint(sequence, kept[done + 1 :])]

    def _record_logprobs(self, sequence: SequenceState, tokens: list[int], hidden: Tensor) -> None:
        if (top := sequence.sampling.logprobs) is None:
            return
        for first in range(0, len(tokens), CPU_LOGIT_ROWS):
            part = tokens[first : first + CPU_LOGIT_ROWS]
            logits = self._backend.head(hidden[first : first + len(part)])
            table = logprob_table(logits, top, to_device_of(logits, part)[:, None]).tolist()
            for at, row in enumerate(table, first):
                logprob = RowLogprobs.read(row, 1, top).of(tokens[at])
                sequence.logprobs[len(sequence.tokens) + at] = logprob


def _processed(sequence: SequenceState, logits: Tensor, guesses: list[int], first: int) -> Tensor:
    """Processes the canvas's logits from offset `first`. Each row treats earlier `guesses` as written."""
    start, rows = len(sequence.tokens), []
    for at in range(first, first + len(logits)):
        rows += processors_for(sequence, start, guesses[:at], [start + at])
    return apply_processors(logits, uploaded(logits, pack_processors(rows)))
