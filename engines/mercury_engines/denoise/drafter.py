"""Runs a converted model's denoiser to fill the blocks that `verify` checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.base import Backend, Span
from mercury_engines.denoise.sampler import Rule, draw
from mercury_engines.hooks import Decision
from mercury_engines.models.denoiser import REVEALED, Block, DenoiserConfig, Slot
from mercury_engines.state.ngrams import NgramIndex
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import beside

_REFUSED = 1e4
_SUREST = 1e-4  # How near to 0 or 1 a probability may come.
_STEEPEST = 50.0


def slot_inputs(
    ngrams: NgramIndex, chosen: int, revealed: Sequence[int], size: int
) -> list[tuple[int, int]]:
    """Each slot's token and state: revealed slots first, then seeded or masked ones."""
    seeds = ngrams.seed(size - len(revealed), revealed)
    return [(token, REVEALED) for token in revealed] + [
        (token if match else chosen, match) for token, match in seeds
    ]


def drop_twins(logits: Tensor, vocabulary: Tensor, slot: Slot[Tensor]) -> Tensor:
    """Leave each token one column: the hint's own if there is a hint, and no such column if not."""
    hinted = (slot.match > 0)[:, None]
    twins = torch.cat([hinted & (vocabulary == slot.hint[:, None]), ~hinted], dim=1)
    return logits.masked_fill(beside(logits, twins, torch.bool), -torch.inf)


def corrected(probability: Tensor, correction: Tensor) -> Tensor:
    """Log-odds that a draft is kept, from its probability and the denoiser's learnt correction."""
    return torch.logit(probability, eps=_SUREST) + correction[:, 0]


@dataclass
class _Draft:
    sequence: SequenceState
    decision: Decision
    steps_left: int
    drafts: list[int] = field(default_factory=list)
    survival: float = 1.0
    """The chance that every draft so far is kept."""
    closed: bool = False
    quota: int = 0
    """How many more drafts this pass reveals."""

    @property
    def is_plain(self) -> bool:
        sequence = self.sequence
        return not (sequence.sampling.temperature or sequence.constraint or sequence.undraftable)

    def add_forced(self) -> None:
        if self.sequence.constraint and not self.closed:
            self.drafts += self.sequence.constraint.forced(self.drafts)
            del self.drafts[self.decision.width :]
            self.closed = len(self.drafts) == self.decision.width


class DenoiserDrafter:
    """Slots are revealed from the left, since a draft counts only if all before it are kept."""

    full_passes = 0
    settings: Sequence[str] = ("block_size", "steps_per_block", "threshold")

    def __init__(self, backend: Backend, config: DenoiserConfig, vocabulary: Tensor) -> None:
        self._backend = backend
        self._config = config
        self._vocabulary = vocabulary
        self._tokens: list[int] = vocabulary.tolist()
        self._columns = {token: column for column, token in enumerate(self._tokens)}
        self.block_size = config.block_size

    def draft(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[list[int]]:
        blocks = [
            _Draft(s, d, s.sampling.steps_per_block or self._config.steps, closed=d.width == 0)
            for s, d in zip(sequences, decisions, strict=True)
        ]
        for block in blocks:
            block.add_forced()
        while unfinished := [block for block in blocks if not block.closed]:
            states = self._denoise(unfinished)
            for block in unfinished:
                block.quota = -(-(block.decision.width - len(block.drafts)) // block.steps_left)
                block.steps_left -= 1
            while rows := [
                i for i, block in enumerate(unfinished) if block.quota and not block.closed
            ]:
                # A draft past the block's end is read from its last slot.
                slots = [
                    row * self.block_size + min(len(unfinished[row].drafts), self.block_size - 1)
                    for row in rows
                ]
                self._reveal([unfinished[row] for row in rows], states[beside(states, slots)])
        return [block.drafts for block in blocks]

    def _denoise(self, blocks: Sequence[_Draft]) -> Tensor:
        """One pass over every slot of every block, `[blocks * block_size, hidden]`."""
        size, page_size = self.block_size, self._backend.kv_cache.page_size
        spans, ids, hidden = [], [], []
        for block in blocks:
            sequence, chosen = block.sequence, block.sequence.tokens[-1]
            assert sequence.last_hidden is not None
            sequence.ngrams.extend(sequence.tokens[sequence.ngrams.length :])
            inputs = slot_inputs(sequence.ngrams, chosen, block.drafts[: size - 1], size)
            ids += [(chosen, token, state, slot) for slot, (token, state) in enumerate(inputs)]
            hidden += [sequence.last_hidden] * size

            skipped = -(-max(0, sequence.num_cached - self._config.window) // page_size)
            seen = max(0, sequence.num_cached - skipped * page_size)
            positions = range(sequence.num_cached, sequence.num_cached + size)
            tokens = [token for token, _ in inputs]
            spans.append(
                Span(tokens, positions, [seen + size] * size, sequence.pages[skipped:], seen)
            )
        return self._backend.denoise(
            spans, Block(torch.stack(hidden), *map(torch.from_numpy, np.array(ids).T))
        )

    def _reveal(self, blocks: Sequence[_Draft], states: Tensor) -> None:
        """Fill each block's next slot, or close the block if that draft is not worth checking."""
        ids = [
            ((block.drafts or block.sequence.tokens)[-1], *block.sequence.ngrams.hint(block.drafts))
            for block in blocks
        ]
        slot = Slot(states, *map(torch.from_numpy, np.array(ids).T))
        logits, correction = self._backend.read_out(slot)
        if logits.is_cpu and all(block.is_plain for block in blocks):
            drawn = self._likeliest(logits, correction, ids)
        else:
            drawn = self._drawn(blocks, logits, correction, slot)

        for block, (token, confidence) in zip(blocks, drawn, strict=True):
            block.survival *= confidence
            if not block.survival >= block.decision.min_confidence:  # Also true for NaN.
                block.closed = True
                continue
            block.drafts.append(token)
            block.closed = len(block.drafts) == block.decision.width or block.sequence.stops_at(
                token
            )
            block.add_forced()
            threshold = block.sequence.sampling.threshold
            if threshold is None or confidence < threshold:
                block.quota -= 1

    def _drawn(
        self, blocks: Sequence[_Draft], logits: Tensor, correction: Tensor, slot: Slot[Tensor]
    ) -> list[tuple[int, float]]:
        """Each block's next draft, and the chance that it is kept."""
        token_ids = torch.cat([self._vocabulary.expand(len(blocks), -1), slot.hint[:, None]], dim=1)
        logits = drop_twins(logits, self._vocabulary, slot)
        for row, block in enumerate(blocks):
            for token in block.sequence.undraftable:
                logits[row, token_ids[row] == token] = -torch.inf
            constraint = block.sequence.constraint
            if constraint and (allowed := constraint.mask_after(block.drafts)) is not None:
                # Finite, so that a row with no token left still has a softmax.
                logits[row] -= _REFUSED * beside(logits, ~allowed[token_ids[row]], logits.dtype)
        drawn = draw(logits, [_rule(block) for block in blocks], token_ids=token_ids)
        odds = corrected(drawn.confidence, correction).sigmoid()
        copied = torch.stack([drawn.columns.float(), odds], dim=1).tolist()
        return [
            (int(ids[int(column)]), kept)
            for ids, (column, kept) in zip(token_ids, copied, strict=True)
        ]

    def _likeliest(
        self, logits: Tensor, correction: Tensor, ids: Sequence[tuple[int, int, int]]
    ) -> list[tuple[int, float]]:
        """`_drawn` for greedy blocks on a CPU, where torch's overhead would exceed the read-out's time."""
        drawn = []
        for row, (shift,), (_, hint, match) in zip(
            logits.numpy(), correction.tolist(), ids, strict=True
        ):
            if (twin := self._columns.get(hint) if match else -1) is not None:
                row[twin] = -np.inf
            best = int(row.argmax())
            rest = min(max(float(np.exp(row - row[best]).sum()) - 1, _SUREST), 1 / _SUREST)
            token = self._tokens[best] if best < len(self._tokens) else hint
            drawn.append((token, 1 / (1 + rest * math.exp(min(-shift, _STEEPEST)))))
        return drawn


def _rule(block: _Draft) -> Rule:
    """The noise that the model itself will use at this position, so that the two draws often agree."""
    sequence = block.sequence
    rule = Rule.at(sequence.sampling, sequence.seed, len(sequence.tokens) + len(block.drafts))
    # The denoiser is less sure than the model: its nucleus differs.
    return replace(rule, top_p=1.0)
