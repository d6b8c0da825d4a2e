"""Runs a `Probe`, which reads logprobs and writes nothing, with any decoding method."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from mercury_engines.errors import RequestError
from mercury_engines.hooks import Decision
from mercury_engines.methods.method import Diffusion, Method, MethodOf, Needs, StepResult
from mercury_engines.runner.work import StepWork, context_span
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.state.request import Limits, Probe, Score
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import to_device_of

_ROWS_PER_STEP = 64  # Each needs the LM head, so a step takes fewer of them than of prefill tokens.


def with_probes(writer: Method, limits: Limits) -> MethodOf:
    """Chooses each sequence's method: the model's own, or for a probe the one that reads it."""
    reader = (_CanvasProbe if writer.reads_canvas else _PromptProbe)(writer, limits)
    return lambda sequence: reader if sequence.request.probe else writer


class _ProbeMethod(Method):
    """Reads the scores that a probe asks for. It writes nothing, so the policy has nothing to choose."""

    block_size, has_ladder = 1, False

    def __init__(self, writer: Method, limits: Limits) -> None:
        self._writer, self._limits = writer, limits

    def start(self, sequence: SequenceState) -> None:
        self._writer.start(sequence)
        if bool(_probe_of(sequence).canvas) != self._writer.reads_canvas:
            message = "only a causal method can score a prompt, and only diffusion has a canvas"
            raise RequestError(message, "probe", "unsupported_parameter")
        for _, tokens in _probe_of(sequence).reads:
            self._limits.check_ids(tokens, "probe")

    def view(self, sequence: SequenceState) -> None:
        return None

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[StepWork]:
        return [self._work(s, [position for position, _ in _unread(s)]) for s in sequences]

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        sequence = work.sequence
        for logits in sampled.logits(0, len(work.logit_rows)):
            wanted = [tokens for _, tokens in _unread(sequence)[: len(logits)]]
            sequence.readings += _scores(logits, wanted, _probe_of(sequence).top)
        if not _unread(sequence):
            sequence.finish_reason = "stop"
        return StepResult([], self._num_final(work))

    @abstractmethod
    def _work(self, sequence: SequenceState, positions: Sequence[int]) -> StepWork: ...

    @abstractmethod
    def _num_final(self, work: StepWork) -> int:
        """Returns how many of the span's first rows have final keys and values."""


class _PromptProbe(_ProbeMethod):
    """A causal model reads a prompt in chunks."""

    def needs(self, sequence: SequenceState) -> Needs:
        rows = self._next_rows(sequence)
        backlog = max(0, rows.start - sequence.num_cached)
        return Needs(backlog, len(sequence.tokens), rows.start, len(rows))

    def _work(self, sequence: SequenceState, positions: Sequence[int]) -> StepWork:
        done, end = sequence.num_cached, self._next_rows(sequence).stop
        rows = [position - 1 - done for position in positions if position <= end]
        return StepWork(sequence, context_span(sequence, end), rows)

    def _num_final(self, work: StepWork) -> int:
        return len(work.span.tokens)

    def _next_rows(self, sequence: SequenceState) -> range:
        """Returns the positions whose logits the next step computes. Each predicts the one after it."""
        left = _unread(sequence)
        first = left[0][0] - 1 if left else 0
        return range(first, min(first + _ROWS_PER_STEP, left[-1][0] if left else 1))


class _CanvasProbe(_ProbeMethod):
    """A diffusion model reads all of a canvas in one pass."""

    _writer: Diffusion

    def needs(self, sequence: SequenceState) -> Needs:
        usual, canvas = self._writer.needs(sequence), _probe_of(sequence).canvas
        return usual._replace(width=usual.width + len(canvas)) if usual.reusable else usual

    def _work(self, sequence: SequenceState, positions: Sequence[int]) -> StepWork:
        span, first_row = self._writer.canvas_span(sequence, _probe_of(sequence).canvas)
        return StepWork(
            sequence, span, [first_row + at - sequence.prompt_length for at in positions]
        )

    def _num_final(self, work: StepWork) -> int:
        """Only what could come from the prefix cache has keys that do not depend on the canvas."""
        sequence = work.sequence
        if self._writer.needs(sequence).reusable <= 0:
            return 0
        return max(0, sequence.grid.block_start(len(sequence.tokens)) - sequence.num_cached)


def _unread(sequence: SequenceState) -> Sequence[tuple[int, Sequence[int]]]:
    return _probe_of(sequence).reads[len(sequence.readings) :]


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
