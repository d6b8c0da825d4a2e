"""One conversion from start to end: record answers, train, save, and measure the yield."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from mercury_engines.convert.collect import collect
from mercury_engines.convert.examples import Example, common_tokens, load_shard, save_shard
from mercury_engines.convert.trainer import Trainer
from mercury_engines.convert.workspace import Workspace
from mercury_engines.devices import visible_gpus
from mercury_engines.engine import Engine
from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.machine import usable_cores
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.denoiser import DenoiserConfig
from mercury_engines.models.hub import hub_snapshot
from mercury_engines.models.model import Model, save_denoiser
from mercury_engines.models.source import (
    MANIFEST,
    BaseReference,
    Conversion,
    ModelSource,
    locate,
    write_manifest,
)
from mercury_engines.progress import Progress, silent
from mercury_engines.sampling import Sampling

Prompts = Sequence[Sequence[int]]

_PROMPTS_PER_SHARD = 128
_MOST_HELD_OUT = 32
_SAVE_SECONDS = 30.0
_DRAFT_VOCABULARY = 6144
_WINDOW = 384
_CACHE_DEPTHS = (0.6, 0.87)  # Of the way through the base model.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int
    block_size: int
    answer_tokens: int
    epochs: float
    seed: int = 0

    def denoiser_config(self, base: DecoderConfig) -> DenoiserConfig:
        return DenoiserConfig(
            block_size=self.block_size,
            steps=self.steps,
            cache_layers=tuple(int(depth * base.num_layers) for depth in _CACHE_DEPTHS),
            mlp_size=64 * -(-base.hidden_size // 48),
            vocab_size=min(_DRAFT_VOCABULARY, base.vocab_size),
            window=_WINDOW,
        )


def convert(
    model: str | Path,
    prompts: Prompts,
    output: Path,
    recipe: Recipe,
    *,
    start_from: str | Path | None = None,
    revision: str | None = None,
    backend: str = "auto",
    precision: str = "auto",
    cache_dir: Path | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Make `output` a servable model, or finish making it. Returns the manifest's training record."""
    if len(prompts) < 2:
        raise MercuryError(
            "conversion needs at least two prompts: one to train on and one to measure with"
        )
    folder = locate(model, revision).folder
    base = Model(ModelSource(folder))
    if base.config.decoding.methods != ("autoregressive",):
        raise MercuryError(f"{model} is already a diffusion model; serve it as it is")
    config = recipe.denoiser_config(base.config)
    answers = _digest(base.fingerprint, [list(prompt) for prompt in prompts], recipe.answer_tokens)
    earlier = _earlier(start_from, base, config) if start_from else None
    job = _digest(answers, recipe, *([earlier.fingerprint] if earlier else []))
    workspace = Workspace(output)
    if workspace.is_finished(job):
        return dict(read_json(output / MANIFEST)["training"])

    context = max(map(len, prompts)) + recipe.answer_tokens
    load = partial(
        Engine.load,
        # Compiling plans for one pass over the prompts would take longer than it saves.
        backend="torch"
        if backend == "auto" and precision != "int8" and visible_gpus()
        else backend,
        precision=precision,
        max_model_len=context,
        cache_dir=cache_dir,
        progress=progress,
    )
    split = len(prompts) - min(_MOST_HELD_OUT, -(-len(prompts) // 10))
    with workspace.working(answers, job):
        examples = _record(
            partial(load, folder), prompts[:split], config, recipe, workspace, progress
        )
        _train(base, earlier, config, examples, recipe, workspace, progress)
        conversion = Conversion(output, _reference(folder, base, workspace), config)
        engine = load(ModelSource(folder, conversion))
        progress("Measuring the yield", 0, 1)
        results = engine.generate(
            prompts[split:], Sampling(max_new_tokens=recipe.answer_tokens, temperature=0)
        )
        progress("Measuring the yield", 1, 1)
        record = {
            "job": job,
            "recipe": asdict(recipe),
            **({"started_from": earlier.fingerprint} if earlier else {}),
            "prompts": split,
            "answer_tokens": sum(len(example.hidden) for example in examples),
            "held_out_prompts": len(results),
            "held_out_tokens_per_step": round(
                sum(len(r.token_ids) for r in results) / sum(r.steps for r in results), 3
            ),
        }
        del examples  # They map files that are about to be deleted.
        write_manifest(conversion, record)
    return record


def _earlier(name: str | Path, base: Model, config: DenoiserConfig) -> Model:
    earlier = Model(locate(name))
    if earlier.denoiser is None:
        raise MercuryError(f"{name} has no denoiser to start from; give a converted model")
    if earlier.original.fingerprint != base.base_fingerprint:
        raise MercuryError(f"the denoiser of {name} was trained for another base model")
    if replace(earlier.denoiser, block_size=config.block_size, steps=config.steps) != config:
        raise MercuryError(f"the denoiser of {name} has other sizes than this release trains")
    return earlier


def _record(
    load: Callable[[], Engine],
    prompts: Prompts,
    config: DenoiserConfig,
    recipe: Recipe,
    workspace: Workspace,
    progress: Progress,
) -> list[Example]:
    engine = cache(load)  # Not needed at all if every shard is there.
    examples: list[Example] = []
    for index, start in enumerate(range(0, len(prompts), _PROMPTS_PER_SHARD)):
        progress("Answering prompts", start, len(prompts))
        if not workspace.shard(index).exists():
            if engine().backend != "torch":
                # Its idle threads would spin on the cores that do the work.
                torch.set_num_threads(1)
            shard = prompts[start : start + _PROMPTS_PER_SHARD]
            save_shard(
                workspace.shard(index),
                collect(engine(), shard, config.cache_layers, recipe.answer_tokens),
            )
        examples += load_shard(workspace.shard(index))
    progress("Answering prompts", len(prompts), len(prompts))
    if not examples:
        raise MercuryError(
            "the model ended every answer at once, so there is nothing to learn; try other prompts"
        )
    return examples


def _train(
    base: Model,
    earlier: Model | None,
    config: DenoiserConfig,
    examples: Sequence[Example],
    recipe: Recipe,
    workspace: Workspace,
    progress: Progress,
) -> None:
    torch.set_num_threads(usable_cores())
    torch.cuda.empty_cache()  # The base model is gone from the GPU by now.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    known = earlier.draft_vocabulary if earlier else None
    vocabulary = common_tokens(examples, base.config.vocab_size, config.vocab_size, known)
    trainer = Trainer(
        base,
        config,
        vocabulary,
        examples,
        epochs=recipe.epochs,
        seed=recipe.seed,
        device=device,
        earlier=earlier,
    )
    if workspace.training_state.exists():
        trainer.restore(workspace.training_state)
    saved = time.monotonic()
    while trainer.steps_done < trainer.num_steps:
        trainer.step()
        if time.monotonic() - saved >= _SAVE_SECONDS or trainer.steps_done == trainer.num_steps:
            trainer.save(workspace.training_state)
            saved = time.monotonic()
        progress("Training the denoiser", trainer.steps_done, trainer.num_steps)
    save_denoiser(workspace.output, trainer.weights, vocabulary)


def _reference(folder: Path, base: Model, workspace: Workspace) -> BaseReference:
    """A base from the hub is named by its commit. Any other is kept beside the denoiser."""
    if snapshot := hub_snapshot(folder):
        return BaseReference(*snapshot, base.base_fingerprint)
    return BaseReference(workspace.keep_base(folder), None, base.base_fingerprint)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
