"""Drafts with a DFlash or DSpark drafter, which proposes a whole block in one forward pass."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from mercury_engines.backends.base import DFlashBackend, Span
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS
from mercury_engines.denoise.acceptance import AcceptanceRates
from mercury_engines.denoise.logits_processors import LogitsProcessor, processors_for
from mercury_engines.denoise.sampler import RowSampling
from mercury_engines.denoise.sampler_output import SampledRow, SamplerInput, reduce
from mercury_engines.models.dflash import sequential_outputs
from mercury_engines.models.dflash_checkpoint import DFlashCheckpoint
from mercury_engines.runtime.draft_model import DraftWork
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import to_device_of

_USUAL_CHANCE, _RETURN_RATE, _DECAY = 0.75, 0.002, 0.9
_TOKEN, _CONFIDENCE = map(SampledRow._fields.index, ("token", "confidence"))


class DFlashDrafter:
    """Runs only when its block is expected to be worth its time. It keeps nothing for a sequence."""

    continues_drafts = False

    def __init__(self, backend: DFlashBackend, checkpoint: DFlashCheckpoint) -> None:
        self._backend, self._config = backend, checkpoint.config
        self._vocabulary = checkpoint.vocabulary
        self._chance = _USUAL_CHANCE
        """The average chance of its draft tokens, which predicts that of the next."""
        self._pass_seconds: dict[int, float] = {}
        """By the bit length of the number of sequences in a forward pass."""

    def release(self, sequence: SequenceState) -> None:
        """Its keys and values are in the sequence's own pages."""

    def extend(self, works: Sequence[DraftWork], rates: AcceptanceRates) -> None:
        # Unused estimates drift back, or one bad spell would turn the drafter off for good.
        self._chance += _RETURN_RATE * max(0.0, _USUAL_CHANCE - self._chance)
        self._pass_seconds = {n: s * (1 - _RETURN_RATE) for n, s in self._pass_seconds.items()}
        wanting = [w for w in works if w.sequence.num_uncached == 1 and self._gain(w) > 0]
        size = len(wanting).bit_length()
        usual = self._pass_seconds.get(size, 0.0)
        if (
            not wanting
            or sum(map(self._gain, wanting)) <= usual * works[0].decision.tokens_per_second
        ):
            return
        started = time.perf_counter()
        states = self._backend.denoise_block([self._span(work.sequence) for work in wanting])
        states = states.unflatten(0, (len(wanting), -1))[:, -self._config.num_drafts :]
        step = max(1, DEVICE_LOGIT_ROWS // self._config.num_drafts)
        for at in range(0, len(wanting), step):
            self._read_out(wanting[at : at + step], states[at : at + step], rates)
        seconds = time.perf_counter() - started
        self._pass_seconds[size] = (
            _DECAY * usual + (1 - _DECAY) * min(seconds, 2 * usual) if usual else seconds
        )

    def _worthwhile(self, work: DraftWork, chance: float) -> list[float]:
        """Returns what each position would gain in turn, if every draft had `chance`."""
        count = min(work.decision.width, self._config.num_drafts)
        gains = (chance ** (index + 1) - work.decision.price(index) for index in range(count))
        return [gain for gain in gains if gain > 0]

    def _gain(self, work: DraftWork) -> float:
        return sum(self._worthwhile(work, self._chance)) - work.rival_gain

    def _span(self, sequence: SequenceState) -> Span:
        """The block always has its trained size, however few of its drafts are wanted."""
        start, size = sequence.num_cached, self._config.block_size
        tokens = [sequence.tokens[-1], *[self._config.mask_token_id] * (size - 1)]
        return Span(
            tokens, range(start, start + size), [start + size] * size, sequence.pages, start
        )

    def _read_out(self, works: Sequence[DraftWork], states: Tensor, rates: AcceptanceRates) -> None:
        """Samples `[works, drafts, hidden]` with the target's noise, and adds the drafts that would pay."""
        width = max(len(self._worthwhile(work, 1.0)) for work in works)
        states = states[:, :width]
        logits = self._backend.draft_head(states.flatten(0, 1)).unflatten(0, (len(works), width))
        if sequential_outputs(self._config):
            drawn = self._draw_in_turn(works, states, logits)
        else:
            drawn = self._draw(works, logits, 0)
        for work, own in zip(works, drawn.tolist(), strict=True):
            constraint = work.sequence.constraint
            for token, confidence in own:
                allowed = constraint.mask_after(work.proposal.tokens) if constraint else None
                if not (work.room and confidence > 0 and (allowed is None or allowed[int(token)])):
                    break
                kind, chance = work.chance_of(confidence, rates)
                self._chance += (chance - self._chance) / 50
                if work.proposal.survival * chance < work.price:
                    break
                work.proposal.add(int(token), kind, chance)

    def _draw_in_turn(self, works: Sequence[DraftWork], states: Tensor, logits: Tensor) -> Tensor:
        """DSpark's heads read the token to the left. It stays on the device, which is never waited for."""
        previous, columns = to_device_of(logits, [work.sequence.tokens[-1] for work in works]), []
        for index in range(logits.shape[1]):
            heads = self._backend.sequential_heads(states[:, index], previous)
            drawn = self._draw(works, (logits[:, index] + heads.get("bias", 0))[:, None], index)
            if "confidence" in heads:
                drawn[..., 1] = heads["confidence"].sigmoid()
            previous = drawn[:, 0, 0].long().clamp(0, self._config.layers.vocab_size - 1)
            columns.append(drawn)
        return torch.cat(columns, dim=1)

    def _draw(self, works: Sequence[DraftWork], logits: Tensor, first: int) -> Tensor:
        """Turns `[works, rows, draft_vocab]` into `[works, rows, 2]`: each token and its probability."""
        rules, processors = list[RowSampling](), list[LogitsProcessor | None]()
        for sequence in (work.sequence for work in works):
            end = len(sequence.tokens)
            positions = range(end + first, end + first + logits.shape[1])
            rules += [RowSampling.at(sequence.sampling, sequence.seed, at) for at in positions]
            processors += processors_for(sequence, end, (), positions) or [None] * len(positions)
        rows = logits.flatten(0, 1)
        if self._vocabulary is not None:
            self._vocabulary = self._vocabulary.to(rows.device)
            whole = rows.new_full((len(rows), self._config.layers.vocab_size), -torch.inf)
            rows = whole.index_copy_(1, self._vocabulary, rows)
        table = reduce(rows, SamplerInput(rules, None, True, ["confidence"], processors=processors))
        return torch.stack([table[:, _TOKEN], table[:, _CONFIDENCE]], dim=1).view(len(works), -1, 2)
