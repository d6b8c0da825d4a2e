"""Fits a denoiser to a frozen base model's recorded answers."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.torch.ops import TorchOps
from mercury_engines.convert.denoiser.batches import AnchoredExamples, Batch, make_batch
from mercury_engines.convert.denoiser.examples import Example
from mercury_engines.convert.denoiser.muon import Muon
from mercury_engines.convert.training_state import restore_state, save_state
from mercury_engines.drafters.denoiser import acceptance_logit, mask_duplicate_columns
from mercury_engines.models.denoiser import DenoiserConfig, Slot, denoise, denoiser_shapes, read_out
from mercury_engines.models.model import Model

_LEARNING_RATE = 6e-3
_FINE_TUNING_FACTOR = 0.3  # Scales the learning rate when training starts from an earlier denoiser.
_WEIGHT_DECAY = 0.05
_TEACHER_TEMPERATURE = 0.5
_CONFIDENCE_WEIGHT = 0.2
_REVEAL_SHARE = 0.15  # This share of blocks start partly revealed, as in later denoising passes.
_STRIDE = 4  # Tokens between an example's blocks in one step. Neighbouring blocks teach the same.
_BLOCKS_PER_STEP = 1024
_MIN_STEPS_PER_EPOCH = 32
_MUON_MODULES = ("input", "qkv", "out", "gate_up", "down")


class Trainer:
    """Trains a denoiser. A step's randomness depends only on the seed and its number, so resuming is exact."""

    def __init__(
        self,
        base: Model,
        config: DenoiserConfig,
        vocabulary: Tensor,
        examples: Sequence[Example],
        *,
        epochs: float,
        seed: int,
        device: torch.device,
        earlier: Model | None = None,
    ) -> None:
        """`vocabulary` is `[draft_vocab]` token ids. Training starts from the denoiser of `earlier`, if any."""
        self._rate = _LEARNING_RATE * (_FINE_TUNING_FACTOR if earlier else 1)
        self._base, self._config, self._examples = base.config, config, examples
        self._seed, self._device = seed, device
        self._vocabulary = vocabulary.to(device)
        self._columns = torch.full((base.config.vocab_size,), -1, device=device)
        self._columns[self._vocabulary] = torch.arange(len(vocabulary), device=device)
        self._plan = _plan_steps([len(example.hidden) - 1 for example in examples], epochs, seed)
        self.num_steps = len(self._plan)
        self.steps_done = 0

        generator = torch.Generator().manual_seed(seed)

        def start(name: str, shape: tuple[int, ...]) -> Tensor:
            if earlier:
                return _inherited(name, shape, earlier)
            return _initial(name, shape, base, generator)

        self.weights = {
            name: start(name, shape).to(device).requires_grad_()
            for name, shape in denoiser_shapes(base.config, config).items()
        }
        embed = base.read("embed.weight").to(device, torch.float32)
        head = embed if base.config.tied_head else base.read("head.weight").to(embed)
        self._frozen = {
            "embed.weight": embed,
            "head.weight": head,
            "denoiser.head.weight": head[self._vocabulary],
        }
        matrices = [name for name in self.weights if name.split(".")[-2] in _MUON_MODULES]
        others = [weight for name, weight in self.weights.items() if name not in matrices]
        self._optimisers = (
            Muon([self.weights[name] for name in matrices], _LEARNING_RATE, _WEIGHT_DECAY),
            torch.optim.AdamW(others, _LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.0),
        )

    def step(self) -> float:
        """Takes the next training step, and returns its loss."""
        anchored = [(self._examples[i], anchors) for i, anchors in self._plan[self.steps_done]]
        rng = random.Random(f"{self._seed} {self.steps_done}")
        loss = self._loss(self._batch(anchored, rng))
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.steps_done += 1
        # The learning rate warms up over the first 2% of steps, and decays linearly over the last 60%.
        progress = self.steps_done / (self.num_steps + 1)
        rate = self._rate * min(progress / 0.02, 1, (1 - progress) / 0.6)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        return loss.item()

    def save(self, path: Path) -> None:
        save_state(path, self.steps_done, self.weights, self._optimisers)

    def restore(self, path: Path) -> None:
        self.steps_done = restore_state(path, self.weights, self._optimisers)

    def _batch(self, anchored: AnchoredExamples, rng: random.Random) -> Batch:
        return make_batch(anchored, self._base, self._config, _REVEAL_SHARE, rng, self._device)

    def _denoise(self, batch: Batch) -> tuple[TorchOps, Tensor]:
        ops = TorchOps(self._frozen | self.weights, self._base.norm_eps, batch.attend)
        return ops, denoise(ops, self._base, self._config, batch.block)

    def _loss(self, batch: Batch) -> Tensor:
        """Distils the base model's top tokens, and teaches the confidence whether a draft is accepted."""
        ops, states = self._denoise(batch)
        slot = Slot(states[batch.scored], *batch.guides.T)
        logits, correction = read_out(ops, self._config, slot)
        logprobs = mask_duplicate_columns(logits, self._vocabulary, slot).log_softmax(dim=1)

        is_hint = (batch.top_ids == slot.hint[:, None]) & (slot.match > 0)[:, None]
        columns = torch.where(is_hint, len(self._vocabulary), self._columns[batch.top_ids])
        top_logprobs = logprobs.gather(1, columns.clamp(min=0)).where(columns >= 0, 0.0)
        teacher = (batch.top_logits / _TEACHER_TEMPERATURE).softmax(dim=1)
        distillation = -(teacher * top_logprobs).sum(dim=1)

        best = logprobs.detach().max(dim=1)
        accepted = (best.indices == columns[:, 0]).float()
        confidence = functional.binary_cross_entropy_with_logits(
            acceptance_logit(best.values.exp(), correction), accepted, reduction="none"
        )
        losses = distillation + _CONFIDENCE_WEIGHT * confidence
        return (losses * batch.weights).sum() / batch.weights.sum()


def _inherited(name: str, shape: tuple[int, ...], earlier: Model) -> Tensor:
    """Reads a weight of an earlier denoiser. The slots that a longer block adds start as copies of the last."""
    weight = earlier.read(name).float()
    return weight[torch.arange(shape[0]).clamp(max=len(weight) - 1)]


def _initial(name: str, shape: tuple[int, ...], base: Model, generator: torch.Generator) -> Tensor:
    module = name.split(".")[-2]
    # The final norm is scaled so that the frozen head starts with logits of about 1.
    if name == "denoiser.norm.weight":
        return torch.ones(shape) / float(base.read("head.weight")[:4096].float().norm(dim=1).mean())
    if len(shape) == 1:
        return torch.ones(shape)
    if module in ("out", "down", "gates"):  # Each residual branch starts by adding nothing.
        return torch.zeros(shape)
    std = 0.3 if module.endswith("embed") else 0.5 / math.sqrt(shape[1])
    return torch.randn(shape, generator=generator) * std


def _plan_steps(
    num_anchors: Sequence[int], epochs: float, seed: int
) -> list[list[tuple[int, range]]]:
    """Returns each step's examples by index, each with the answer tokens after which to draft a block."""
    rng = random.Random(seed)
    per_step = min(_BLOCKS_PER_STEP, sum(num_anchors) / _MIN_STEPS_PER_EPOCH)
    steps: list[list[tuple[int, range]]] = []
    size = per_step
    for sweep in range(math.ceil(epochs * _STRIDE)):
        for index in rng.sample(range(len(num_anchors)), len(num_anchors)):
            if anchors := range((sweep + index) % _STRIDE, num_anchors[index], _STRIDE):
                if size >= per_step:
                    steps.append([])
                    size = 0
                steps[-1].append((index, anchors))
                size += len(anchors)
    return steps
