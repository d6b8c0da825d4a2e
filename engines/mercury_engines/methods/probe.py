"""Runs a `Probe`, which reads logprobs and writes nothing, with any decoding method."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.errors import RequestError
from mercury_engines.methods.method import FixedWidth, Method, Needs, StepResult, StepWork
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.state.request import Limits, Probe, Score
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import to_device_of

_ROWS_PER_STEP = 64  # Each needs the LM head, so a step takes fewer of them than of prefill tokens.


class Prober:
    """A causal method reads a prompt in chunks. A diffusion method reads all of a canvas in one pass."""

    def __init__(self, method: Method, limits: Limits) -> None:
        self._method, self._limits = method, limits
        self._diffusion = method if isinstance(method, FixedWidth) else None

    def start(self, sequence: SequenceState) -> None:
        probe = _probe_of(sequence)
        if bool(probe.canvas) != bool(self._diffusion):
            message = "only a causal method can score a prompt, and only diffusion has a canvas"
            raise RequestError(message, "probe", "unsupported_parameter")
        for _, tokens in probe.reads:
            self._limits.check_ids(tokens, "probe")

    def needs(self, sequence: SequenceState) -> Needs:
        if self._diffusion:
            usual, canvas = self._method.needs(sequence), _probe_of(sequence).canvas
            return usual._replace(width=usual.width + len(canvas) * bool(usual.reusable))
        rows = self._next_rows(sequence)
        backlog = max(0, rows.start - sequence.num_cached)
        return Needs(backlog, len(sequence.tokens), rows.start, len(rows))

    def work(self, sequence: SequenceState) -> StepWork:
        probe, done = _probe_of(sequence), sequence.num_cached
        positions = [position for position, _ in probe.reads[len(sequence.readings) :]]
        if self._diffusion:
            span, first_row = self._diffusion.canvas_span(sequence, probe.canvas)
            rows = [first_row + position - sequence.prompt_length for position in positions]
            return StepWork(sequence, span, rows)
        end, adapter = self._next_rows(sequence).stop, sequence.request.adapter
        span = Span.causal(sequence.tokens[done:end], sequence.pages, done, adapter)
        return StepWork(sequence, span, [at - 1 - done for at in positions if at <= end])

    def update(self, work: StepWork, sampled: SamplerOutput) -> StepResult:
        sequence, probe = work.sequence, _probe_of(work.sequence)
        for logits in sampled.logits(0, len(work.logit_rows)):
            reads = probe.reads[len(sequence.readings) :][: len(logits)]
            sequence.readings += _scores(logits, [tokens for _, tokens in reads], probe.top)
        if len(sequence.readings) == len(probe.reads):
            sequence.finish_reason = "stop"
        if not self._diffusion:
            return StepResult([], len(work.span.tokens))
        # Only what could come from the prefix cache has keys that do not depend on the canvas.
        return StepResult([], max(0, self._num_exact(sequence) - sequence.num_cached))

    def _num_exact(self, sequence: SequenceState) -> int:
        has_cache = self._method.needs(sequence).reusable > 0
        return sequence.grid.block_start(len(sequence.tokens)) * has_cache

    def _next_rows(self, sequence: SequenceState) -> range:
        """Returns the positions whose logits the next step computes. Each predicts the one after it."""
        left = _probe_of(sequence).reads[len(sequence.readings) :]
        first = left[0][0] - 1 if left else 0
        return range(first, min(first + _ROWS_PER_STEP, left[-1][0] if left else 1))


def _probe_of(sequence: SequenceState) -> Probe:
    assert sequence.request.probe is not None
    return sequence.request.probe


def _scores(logits: Tensor, wanted: Sequence[Sequence[int]], top: int) -> list[list[Score]]:
    """Scores each row of `[rows, vocab]` logits, with one copy to the host."""
    logprobs, width = logits.float().log_softmax(dim=1), max(map(len, wanted))
    asked = to_device_of(logits, [[*tokens, *[0] * (width - len(tokens))] for tokens in wanted])
    ids = torch.cat([asked, logprobs.topk(min(top, logits.shape[1])).indices], dim=1)
    values = logprobs.gather(1, ids)
    ranks = torch.stack([(logprobs > each[:, None]).sum(dim=1) + 1 for each in values.T], dim=1)
    table = torch.stack([ids.float(), values, ranks.float()], dim=2).tolist()
    return [
        [
            Score(int(token), value, int(rank))
            for token, value, rank in row[: len(own)] + row[width:]
        ]
        for own, row in zip(wanted, table, strict=True)
    ]
