"""Fits a student to the teacher's answers, in one process or in several that share their gradients."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import distributed

from mercury_engines.convert.block.batches import GroupBatch, Masking
from mercury_engines.convert.block.examples import GROUP_SIZE, Demonstration, grouped, shared_out
from mercury_engines.convert.block.student import Student
from mercury_engines.convert.threads import torch_threads
from mercury_engines.convert.training_state import restore_state, save_state
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.models.weights.trained import TrainedFile, save_trained
from mercury_engines.progress import Progress

_SAVE_SECONDS = 60.0
_LOGIT_ROWS = 128  # The logits of a whole group would not fit in any cache.
_TEACHER_TEMPERATURE = 0.5
_MASK_WEIGHT = 0.7
_DISTANCE_DECAY = 0.8  # A further mask is filled in less often.


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """All that a worker needs. Its paths must lead to the same files on every worker's machine."""

    base: ModelSource
    earlier: Path | None
    """The trained weights to go on from."""
    examples: Sequence[Demonstration]
    masking: Masking
    rank: int | None
    epochs: float
    learning_rate: float
    batch_size: int
    seed: int
    threads: int | None
    state: Path
    output: Path


def train(plan: TrainingPlan, device: torch.device, progress: Progress) -> None:
    """Trains from the saved state, if there is one, and writes the weights. Only the first worker writes."""
    is_first = not distributed.is_initialized() or distributed.get_rank() == 0
    with torch_threads(plan.threads):
        trainer = BlockTrainer(plan, device)
        if plan.state.exists():
            trainer.restore(plan.state)
        saved, total = time.monotonic(), len(trainer.steps)
        while trainer.steps_done < total:
            trainer.step()
            if is_first and (
                time.monotonic() - saved >= _SAVE_SECONDS or trainer.steps_done == total
            ):
                trainer.save(plan.state)
                saved = time.monotonic()
            progress("Training", trainer.steps_done, total)
    if is_first:
        weights = trainer.student.weights
        stored = weights if plan.rank else {name: each.bfloat16() for name, each in weights.items()}
        save_trained(plan.output, stored, packs=bool(plan.rank))


class BlockTrainer:
    """A step depends only on the seed and its number, and not on resumes or on the number of workers."""

    def __init__(self, plan: TrainingPlan, device: torch.device) -> None:
        earlier = TrainedFile(plan.earlier) if plan.earlier else None
        self.student = Student(Model(plan.base), plan.rank, earlier, plan.seed, device)
        self._plan, self.steps, self.steps_done = plan, _plan_steps(plan), 0
        weights = self.student.weights.values()
        self._optimiser = torch.optim.AdamW(
            weights, betas=(0.9, 0.95), weight_decay=0.0, fused=True
        )

    def step(self) -> None:
        groups, student = self.steps[self.steps_done], self.student
        is_shared = distributed.is_initialized()
        worker, workers = (
            (distributed.get_rank(), distributed.get_world_size()) if is_shared else (0, 1)
        )
        tokens = sum(len(example.answer) for group in groups for example in group)
        for index in shared_out(groups, workers)[worker]:
            rng = random.Random(f"{self._plan.seed} {self.steps_done} {index}")
            shape, masking = student.config.attention[0], self._plan.masking
            batch = GroupBatch(groups[index], masking, shape, rng, student.device)
            _backward(student, batch, 1 / tokens)
        weights = list(student.weights.values())
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if is_shared:
                distributed.all_reduce(weight.grad)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        self.steps_done += 1
        # The learning rate warms up over the first 3% of steps, and decays linearly over the last 70%.
        done = self.steps_done / (len(self.steps) + 1)
        rate = self._plan.learning_rate * min(done / 0.03, 1, (1 - done) / 0.7)
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def save(self, path: Path) -> None:
        save_state(path, self.steps_done, self.student.weights, [self._optimiser])

    def restore(self, path: Path) -> None:
        self.steps_done = restore_state(path, self.student.weights, [self._optimiser])


def _backward(student: Student, batch: GroupBatch, scale: float) -> None:
    """The loss is the cross-entropy against the teacher's likeliest tokens, for causal rows and for masks."""
    of_masks = _MASK_WEIGHT * _DISTANCE_DECAY ** (batch.distances - 1).clamp(min=0)
    weights = scale * of_masks.where(batch.distances >= 0, 1.0)
    wanted = (batch.top_logprobs / _TEACHER_TEMPERATURE).softmax(dim=1) * weights[:, None]
    hidden, head = student.forward(batch)
    states = hidden.detach().requires_grad_()
    for start in range(0, len(states), _LOGIT_ROWS):
        rows = slice(start, start + _LOGIT_ROWS)
        logprobs = head(states[rows]).log_softmax(dim=1, dtype=torch.float32)
        torch.autograd.backward(-(wanted[rows] * logprobs.gather(1, batch.top_ids[rows])).sum())
    torch.autograd.backward(hidden, states.grad)


def _plan_steps(plan: TrainingPlan) -> list[list[list[Demonstration]]]:
    """Returns the groups of each step."""
    rng = random.Random(plan.seed)
    epochs = [grouped(plan.examples, rng) for _ in range(math.ceil(plan.epochs))]
    groups = [group for epoch in epochs for group in epoch][
        : math.ceil(plan.epochs * len(epochs[0]))
    ]
    size = -(-plan.batch_size // GROUP_SIZE)
    return [groups[start : start + size] for start in range(0, len(groups), size)]
