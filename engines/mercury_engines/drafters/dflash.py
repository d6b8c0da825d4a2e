"""Drafts with a DFlash or DSpark drafter, which proposes a whole block in one forward pass."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.base import CapturableCall, DFlashBackend, Span
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS
from mercury_engines.drafters.acceptance import ModelAcceptance, room_in
from mercury_engines.drafters.base import Draft, Drafter, DraftWork, LoadedModel
from mercury_engines.drafters.pass_times import PassTimes
from mercury_engines.models.dflash import sequential_outputs
from mercury_engines.models.weights.dflash_checkpoint import DFlashCheckpoint
from mercury_engines.sample.draw import RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.processors import LogitsProcessor, processors_for
from mercury_engines.sample.table import CONFIDENCE, TOKEN, Sampler, sample_states
from mercury_engines.state.sequence import SequenceState

_USUAL_CHANCE = 0.75


class DFlashDrafter(Drafter):
    """Runs only when its block is expected to be worth its time. Its keys are in the sequence's own pages."""

    def __init__(self, backend: DFlashBackend, checkpoint: DFlashCheckpoint) -> None:
        self._backend, self._config = backend, checkpoint.config
        self._vocabulary = checkpoint.vocabulary
        self._acceptance = ModelAcceptance(_USUAL_CHANCE)
        self._times = PassTimes()

    @classmethod
    def for_model(cls, loaded: LoadedModel) -> Drafter | None:
        backend, checkpoint = loaded.backend, loaded.model.dflash_checkpoint
        return (
            cls(backend, checkpoint) if checkpoint and isinstance(backend, DFlashBackend) else None
        )

    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        fresh = [work._replace(draft=Draft()) for work in works]
        self._acceptance.begin(fresh)
        self._times.drift()
        gains = [self._gain(work) if work.sequence.num_uncached == 1 else 0.0 for work in works]
        wanting = [work for work, gain in zip(fresh, gains, strict=True) if gain > 0]
        cost = self._times.expected(len(wanting)) * works[0].decision.tokens_per_second
        if sum(gain for gain in gains if gain > 0) > cost:
            self._denoise(wanting)
        return [work.draft for work in fresh]

    def release(self, sequence: SequenceState) -> None:
        self._acceptance.release(sequence)

    def _denoise(self, wanting: Sequence[DraftWork]) -> None:
        started = time.perf_counter()
        states = self._backend.denoise_block([self._span(work.sequence) for work in wanting])
        states = states.unflatten(0, (len(wanting), -1))[:, -self._config.num_drafts :]
        step = max(1, DEVICE_LOGIT_ROWS // self._config.num_drafts)
        for at in range(0, len(wanting), step):
            self._read_out(wanting[at : at + step], states[at : at + step])
        self._times.record(time.perf_counter() - started, len(wanting))

    def _worthwhile(self, work: DraftWork, chance: float) -> list[float]:
        """Returns what each position would gain in turn, if every draft had `chance`."""
        count = min(work.decision.width, self._config.num_drafts)
        gains = (chance ** (index + 1) - work.decision.price(index) for index in range(count))
        return [gain for gain in gains if gain > 0]

    def _gain(self, work: DraftWork) -> float:
        """Returns the tokens by which its block is expected to beat the work's draft."""
        own = sum(self._worthwhile(work, self._acceptance.average))
        return own - work.draft.gain(work.decision.price)

    def _span(self, sequence: SequenceState) -> Span:
        """The block always has its trained size, however few of its drafts are wanted."""
        start, size = sequence.num_cached, self._config.block_size
        tokens = [sequence.tokens[-1], *[self._config.mask_token_id] * (size - 1)]
        return Span(
            tokens, range(start, start + size), [start + size] * size, sequence.pages, start
        )

    def _read_out(self, works: Sequence[DraftWork], states: Tensor) -> None:
        """Samples `[works, drafts, hidden]` with the target's noise, and adds the drafts that would pay."""
        width = max(len(self._worthwhile(work, 1.0)) for work in works)
        if sequential_outputs(self._config):
            drawn = self._draw_in_turn(works, states[:, :width])
        else:
            inputs, rows = _sampler_input(works, range(width)), states[:, :width].flatten(0, 1)
            table = sample_states(self._backend, self._head, rows, inputs)
            drawn = table.unflatten(0, (len(works), width))
        for work, own in zip(works, drawn.tolist(), strict=True):
            constraint = work.sequence.constraint
            for token, confidence in ((row[TOKEN], row[CONFIDENCE]) for row in own):
                allowed = constraint.mask_after(work.draft.tokens) if constraint else None
                is_valid = confidence > 0 and (allowed is None or allowed[int(token)])
                if not (room_in(work) and is_valid):
                    break
                if not self._acceptance.extend(work, int(token), confidence):
                    break

    def _draw_in_turn(self, works: Sequence[DraftWork], states: Tensor) -> Tensor:
        """DSpark's heads read the token to the left. It stays on the device, so the draft is one graph."""
        inputs = [_sampler_input(works, [index]) for index in range(states.shape[1])]
        samplers, arrays = Sampler.in_turn(inputs, states)
        arrays["previous"] = np.array([work.sequence.tokens[-1] for work in works])
        return self._backend.run(CapturableCall(self._dspark, (samplers,), states, arrays))

    def _dspark(
        self, samplers: Sequence[Sampler], states: Tensor, arrays: Mapping[str, Tensor]
    ) -> Tensor:
        """Turns `[works, drafts, hidden]` into each draft's row of the sampler's table."""
        logits = self._backend.draft_head(states.flatten(0, 1)).unflatten(0, states.shape[:2])
        previous, tables = arrays["previous"], []
        for index, sampler in enumerate(samplers):
            heads = self._backend.sequential_heads(states[:, index], previous)
            table = sampler.table(self._widened(logits[:, index] + heads.get("bias", 0)), arrays)
            if "confidence" in heads:
                table[:, CONFIDENCE] = heads["confidence"][:, 0].sigmoid()
            previous = table[:, TOKEN].long().clamp(0, self._config.layers.vocab_size - 1)
            tables.append(table)
        return torch.stack(tables, dim=1)

    def _head(self, states: Tensor) -> Tensor:
        return self._widened(self._backend.draft_head(states))

    def _widened(self, logits: Tensor) -> Tensor:
        """Turns `[rows, draft_vocab]` into `[rows, vocab]`."""
        if self._vocabulary is None:
            return logits
        self._vocabulary = self._vocabulary.to(logits.device)
        whole = logits.new_full((len(logits), self._config.layers.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._vocabulary, logits)


def _sampler_input(works: Sequence[DraftWork], offsets: Sequence[int]) -> SamplerInput:
    """Returns how to sample the drafts at `offsets` of each block in turn."""
    rules, processors = list[RowSampling](), list[LogitsProcessor | None]()
    for sequence in (work.sequence for work in works):
        end = len(sequence.tokens)
        positions = [end + offset for offset in offsets]
        rules += [RowSampling.at(sequence.sampling, sequence.seed, at) for at in positions]
        processors += processors_for(sequence, end, (), positions) or [None] * len(positions)
    return SamplerInput(rules, None, True, ["confidence"], processors=processors)
