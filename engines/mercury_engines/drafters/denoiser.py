"""Runs a converted model's denoiser, which is its draft model, to propose tokens for speculative decoding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.base import Backend, CapturableCall, Span
from mercury_engines.drafters.base import Draft, Drafter, DraftWork, LoadedModel
from mercury_engines.drafters.device_hints import DeviceHints, pack_histories
from mercury_engines.hooks import Decision
from mercury_engines.models.denoiser import REVEALED, Block, Slot
from mercury_engines.models.model import Model
from mercury_engines.sample.draw import GREEDY, RowSampling, draw
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.table import CONFIDENCE, TOKEN, Sampler
from mercury_engines.state.ngrams import NgramIndex
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import to_device_of

_BAN_PENALTY = 1e4  # Subtracted from the logits of tokens that a constraint forbids.
_PROBABILITY_EPS = 1e-4  # How near to 0 or 1 a probability may come.
_MAX_EXPONENT = 50.0  # Keeps `math.exp` from overflowing.


def slot_inputs(
    ngrams: NgramIndex, chosen: int, revealed: Sequence[int], size: int
) -> list[tuple[int, int]]:
    """Returns each slot's token and state: revealed slots first, then those seeded by n-grams or masked."""
    seeds = ngrams.seed(size - len(revealed), revealed)
    return [(token, REVEALED) for token in revealed] + [
        (token if match else chosen, match) for token, match in seeds
    ]


def mask_duplicate_columns(logits: Tensor, vocabulary: Tensor, slot: Slot[Tensor]) -> Tensor:
    """Masks `[slots, draft_vocab + 1]` logits so that each token has only one column.

    The columns are `vocabulary`, `[draft_vocab]`, and then the hint. With a hint, its twin in `vocabulary` is
    masked. Without one, the last column is.
    """
    hinted = (slot.match > 0)[:, None]
    twins = torch.cat([hinted & (vocabulary == slot.hint[:, None]), ~hinted], dim=1)
    return logits.masked_fill(to_device_of(logits, twins, torch.bool), -torch.inf)


def acceptance_logit(probability: Tensor, correction: Tensor) -> Tensor:
    """Returns `[slots]` log-odds of acceptance, from `[slots]` probabilities and learnt `[slots, 1]` shifts."""
    return torch.logit(probability, eps=_PROBABILITY_EPS) + correction[:, 0]


@dataclass
class _OpenDraft:
    sequence: SequenceState
    decision: Decision
    steps_left: int
    draft: Draft = field(default_factory=Draft)
    closed: bool = False
    quota: int = 0
    """How many more draft tokens the current denoiser pass reveals."""

    @property
    def drafts(self) -> list[int]:
        return self.draft.tokens

    @property
    def is_plain(self) -> bool:
        sequence = self.sequence
        return not (sequence.sampling.temperature or sequence.constraint or sequence.undraftable)

    @property
    def wants_more(self) -> bool:
        return self.quota > 0 and not self.closed

    def add(self, token: int, confidence: float) -> None:
        """Adds a draft token, or closes the block if it is too unlikely to be accepted."""
        # This is also true for NaN.
        if not self.draft.survival * confidence >= self.decision.min_confidence:
            self.closed = True
            return
        self.draft.add(token, confidence)
        self.closed = len(self.drafts) == self.decision.width or self.sequence.stops_at(token)
        self.add_forced()
        threshold = self.sequence.sampling.threshold
        if threshold is None or confidence < threshold:
            self.quota -= 1

    def add_forced(self) -> None:
        if self.sequence.constraint and not self.closed:
            room = self.decision.width - len(self.drafts)
            for token in self.sequence.constraint.forced(self.drafts)[:room]:
                self.draft.add(token)
            self.closed = len(self.drafts) == self.decision.width


class DenoiserDrafter(Drafter):
    """Drafts with the denoiser, from left to right: a draft counts only if all before it are accepted."""

    settings = ("block_size", "steps_per_block", "threshold")

    def __init__(self, backend: Backend, model: Model) -> None:
        assert model.denoiser is not None
        self._backend = backend
        self._config = config = model.denoiser
        self._vocabulary = vocabulary = model.draft_vocabulary
        """`[draft_vocab]`: the ids of the tokens that the denoiser can draft."""
        self._device_vocabulary = vocabulary
        self._vocab_size = model.config.vocab_size
        self._tokens: list[int] = vocabulary.tolist()
        self._columns = {token: column for column, token in enumerate(self._tokens)}
        self.block_size = config.block_size

    @classmethod
    def for_model(cls, loaded: LoadedModel) -> Drafter | None:
        return cls(loaded.backend, loaded.model) if loaded.model.denoiser else None

    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        steps = self._config.steps
        blocks = [_OpenDraft(s, d, s.sampling.steps_per_block or steps) for s, d, _ in works]
        for block in blocks:
            block.add_forced()
        while unfinished := [block for block in blocks if not block.closed]:
            states = self._denoise(unfinished)
            for block in unfinished:
                block.quota = -(-(block.decision.width - len(block.drafts)) // block.steps_left)
                block.steps_left -= 1
            if not states.is_cpu:
                self._reveal_on_device(unfinished, states.unflatten(0, (len(unfinished), -1)))
            while rows := [i for i, block in enumerate(unfinished) if block.wants_more]:
                slots = [row * self.block_size + self._slot(unfinished[row], 0) for row in rows]
                self._reveal([unfinished[row] for row in rows], states[to_device_of(states, slots)])
        return [block.draft for block in blocks]

    def _denoise(self, blocks: Sequence[_OpenDraft]) -> Tensor:
        """Runs the denoiser once over every slot of every block. Returns `[blocks * block_size, hidden]`."""
        size, page_size = self.block_size, self._backend.kv_cache.page_size
        spans, ids, hidden = [], [], []
        for block in blocks:
            sequence, chosen = block.sequence, block.sequence.tokens[-1]
            assert sequence.last_hidden is not None
            sequence.ngrams.extend(sequence.tokens[sequence.ngrams.length :])
            inputs = slot_inputs(sequence.ngrams, chosen, block.drafts[: size - 1], size)
            ids += [(chosen, token, state, slot) for slot, (token, state) in enumerate(inputs)]
            hidden.append(sequence.last_hidden)

            skipped = -(-max(0, sequence.num_cached - self._config.window) // page_size)
            seen = max(0, sequence.num_cached - skipped * page_size)
            positions = range(sequence.num_cached, sequence.num_cached + size)
            tokens = [token for token, _ in inputs]
            pages = sequence.pages[skipped:]
            spans.append(Span(tokens, positions, [seen + size] * size, pages, seen))
        states = torch.stack(hidden)[:, None].expand(-1, size, -1).flatten(0, 1)
        batch = Block(states.contiguous(), *map(torch.from_numpy, np.array(ids).T))
        return self._backend.denoise(spans, batch)

    def _slot(self, block: _OpenDraft, ahead: int) -> int:
        """A draft past the block's end is read from its last slot."""
        return min(len(block.drafts) + ahead, self.block_size - 1)

    def _reveal_on_device(self, blocks: Sequence[_OpenDraft], states: Tensor) -> None:
        """Drafts from `[blocks, slots, hidden]` with one read. A constraint needs the host after each token."""
        free = [block for block in blocks if not block.sequence.constraint]
        if not free:
            return
        ahead = range(max(block.decision.width - len(block.drafts) for block in free))
        excluded = [block.sequence.undraftable for block in blocks]
        inputs = [
            SamplerInput([_rule(b, at) for b in blocks], measures=["confidence"], excluded=excluded)
            for at in ahead
        ]
        samplers, arrays = Sampler.in_turn(inputs, states)
        arrays["slots"] = np.array([[self._slot(block, at) for at in ahead] for block in blocks])
        arrays |= pack_histories([b.sequence.ngrams for b in blocks], [b.drafts for b in blocks])
        self._device_vocabulary = self._device_vocabulary.to(states.device)
        drawn = self._backend.run(CapturableCall(self._read_out_all, (samplers,), states, arrays))
        for block, own in zip(blocks, drawn.tolist(), strict=True):
            for token, confidence in own:
                if block.wants_more and not block.sequence.constraint:
                    block.add(int(token), confidence)

    def _read_out_all(
        self, samplers: Sequence[Sampler], states: Tensor, arrays: Mapping[str, Tensor]
    ) -> Tensor:
        """Returns `[blocks, drafts, 2]`: each draft token, and the probability that it is accepted."""
        hints, vocabulary, drawn = DeviceHints(arrays), self._device_vocabulary, list[Tensor]()
        states = states.take_along_dim(arrays["slots"][..., None], dim=1)
        for sampler, state in zip(samplers, states.unbind(dim=1), strict=True):
            slot = Slot(state, hints.previous, *hints.hint())
            logits, correction = self._backend.read_out(slot)
            whole = logits.new_full((len(logits), self._vocab_size), -torch.inf)
            whole.index_copy_(1, vocabulary, logits[:, :-1])
            hint = slot.hint[:, None]
            is_hinted = slot.match[:, None] > 0
            whole.scatter_(1, hint, logits[:, -1:].where(is_hinted, whole.gather(1, hint)))
            table = sampler.table(whole, arrays)
            hints.append(table[:, TOKEN].long())
            drawn += table[:, TOKEN], acceptance_logit(table[:, CONFIDENCE], correction).sigmoid()
        return torch.stack(drawn, dim=1).view(len(states), -1, 2)

    def _reveal(self, blocks: Sequence[_OpenDraft], states: Tensor) -> None:
        """Drafts each block's next token from `[blocks, hidden]`, sampling it on the host."""
        ids = [
            ((block.drafts or block.sequence.tokens)[-1], *block.sequence.ngrams.hint(block.drafts))
            for block in blocks
        ]
        slot = Slot(states, *map(torch.from_numpy, np.array(ids).T))
        logits, correction = (output.cpu() for output in self._backend.read_out(slot))
        if all(block.is_plain for block in blocks):
            drawn = self._likeliest(logits, correction, ids)
        else:
            drawn = self._drawn(blocks, logits, correction, slot)
        for block, (token, confidence) in zip(blocks, drawn, strict=True):
            block.add(token, confidence)

    def _drawn(
        self, blocks: Sequence[_OpenDraft], logits: Tensor, correction: Tensor, slot: Slot[Tensor]
    ) -> list[tuple[int, float]]:
        """Returns each block's next draft token, and the probability that it is accepted."""
        token_ids = torch.cat([self._vocabulary.expand(len(blocks), -1), slot.hint[:, None]], dim=1)
        logits = mask_duplicate_columns(logits, self._vocabulary, slot)
        for row, block in enumerate(blocks):
            for token in block.sequence.undraftable:
                logits[row, token_ids[row] == token] = -torch.inf
            constraint = block.sequence.constraint
            if constraint and (allowed := constraint.mask_after(block.drafts)) is not None:
                # The penalty is finite, so that a row with no allowed token still has a softmax.
                logits[row] -= _BAN_PENALTY * ~allowed[token_ids[row]]
        drawn = draw(logits, [_rule(block) for block in blocks], token_ids=token_ids)
        acceptance = acceptance_logit(drawn.confidence, correction).sigmoid()
        copied = torch.stack([drawn.columns.float(), acceptance], dim=1).tolist()
        return [
            (int(ids[int(column)]), kept)
            for ids, (column, kept) in zip(token_ids, copied, strict=True)
        ]

    def _likeliest(
        self, logits: Tensor, correction: Tensor, ids: Sequence[tuple[int, int, int]]
    ) -> list[tuple[int, float]]:
        """Does `_drawn` in numpy for greedy blocks, where torch's overhead exceeds the read-out."""
        drawn = []
        rows = zip(logits.numpy(), correction.tolist(), ids, strict=True)
        for row, (shift,), (_, hint, match) in rows:
            if (twin := self._columns.get(hint) if match else -1) is not None:
                row[twin] = -np.inf
            best = int(row.argmax())
            rest = min(
                max(float(np.exp(row - row[best]).sum()) - 1, _PROBABILITY_EPS),
                1 / _PROBABILITY_EPS,
            )
            token = self._tokens[best] if best < len(self._tokens) else hint
            drawn.append((token, 1 / (1 + rest * math.exp(min(-shift, _MAX_EXPONENT)))))
        return drawn


def _rule(block: _OpenDraft, ahead: int = 0) -> RowSampling:
    """Uses the noise that the model will use at this position, so that the two samples often agree."""
    sequence = block.sequence
    if not sequence.sampling.temperature:
        return GREEDY
    position = len(sequence.tokens) + len(block.drafts) + ahead
    # Top-p is turned off, since the denoiser is less confident than the model and its nucleus differs.
    return RowSampling.at(sequence.sampling, sequence.seed, position)._replace(top_p=1.0)
