"""A convert job: records answers, trains and saves the denoiser, and measures its tokens per step."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mercury_engines.convert.denoiser.collect import collect
from mercury_engines.convert.denoiser.examples import Example, common_tokens, load_shard, save_shard
from mercury_engines.convert.denoiser.trainer import Trainer
from mercury_engines.convert.threads import threads_beside, torch_threads
from mercury_engines.convert.workspace import Workspace, digest
from mercury_engines.devices import visible_gpus
from mercury_engines.engine import Engine
from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.denoiser import DenoiserConfig
from mercury_engines.models.model import Model, save_denoiser
from mercury_engines.models.sources.source import (
    MANIFEST,
    Conversion,
    locate,
    write_manifest,
)
from mercury_engines.progress import Progress, silent
from mercury_engines.sampling import Sampling

Prompts = Sequence[Sequence[int]]

_MAX_HELD_OUT = 32
_ANSWER_SAVE_SECONDS = 10.0
_SAVE_SECONDS = 30.0  # The training state is far larger than a few answers.
_DRAFT_VOCABULARY = 6144
_WINDOW = 384
_CACHE_DEPTHS = (0.6, 0.87)  # The layers whose KV cache is read, as shares of the base's depth.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A conversion's settings. Its `repr` is hashed to identify the job, so a rename orphans earlier work."""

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
    threads: int | None = None,
    cache_dir: Path | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Makes `output` a servable model, resuming any earlier work. Returns the manifest's training record."""
    if len(prompts) < 2:
        raise MercuryError(
            "conversion needs at least two prompts: one to train on and one to measure with"
        )
    source = replace(locate(model, revision), conversion=None)
    folder, base = source.folder, Model(source)
    if base.config.decoding.methods != ("autoregressive",):
        raise MercuryError(f"{model} is already a diffusion model; serve it as it is")
    config = recipe.denoiser_config(base.config)
    prompt_lists = [list(prompt) for prompt in prompts]
    answers_id = digest(base.fingerprint, prompt_lists, recipe.answer_tokens)
    earlier = _starting_model(start_from, base, config) if start_from else None
    job_id = digest(answers_id, recipe, *([earlier.fingerprint] if earlier else []))
    workspace = Workspace(output)
    if workspace.is_finished(job_id):
        return dict(read_json(output / MANIFEST)["training"])

    context = max(map(len, prompts)) + recipe.answer_tokens
    if backend == "auto" and visible_gpus():
        # Compiling TensorRT plans for one pass over the prompts would take longer than it saves.
        backend = "torch"
    load = partial(
        Engine.load,
        backend=backend,
        precision=precision,
        max_model_len=context,
        threads=threads,
        cache_dir=cache_dir,
        progress=progress,
    )
    split = len(prompts) - min(_MAX_HELD_OUT, -(-len(prompts) // 10))
    with workspace.locked(answers_id, job_id), torch_threads(threads):
        load_base = partial(load, folder, method="autoregressive")
        examples = _record_examples(load_base, prompts[:split], config, recipe, workspace, progress)
        _train(base, earlier, config, examples, recipe, workspace, progress)
        conversion = Conversion(output, workspace.keep_base(base), config)
        engine = load(replace(source, conversion=conversion))
        greedy = Sampling(max_new_tokens=recipe.answer_tokens, temperature=0)
        with threads_beside(engine):
            progress("Measuring the yield", 0, 1)
            results = engine.generate(prompts[split:], greedy)
            progress("Measuring the yield", 1, 1)
        tokens_per_step = sum(len(r.token_ids) for r in results) / sum(r.steps for r in results)
        record = {
            "job": job_id,
            "recipe": asdict(recipe),
            **({"started_from": earlier.fingerprint} if earlier else {}),
            "prompts": split,
            "answer_tokens": sum(len(example.hidden) for example in examples),
            "held_out_prompts": len(results),
            "held_out_tokens_per_step": round(tokens_per_step, 3),
        }
        del examples  # They memory-map files that are about to be deleted.
        write_manifest(conversion, record)
    return record


def _starting_model(name: str | Path, base: Model, config: DenoiserConfig) -> Model:
    earlier = Model(locate(name))
    if earlier.denoiser is None:
        raise MercuryError(f"{name} has no denoiser to start from; give a converted model")
    if earlier.original.fingerprint != base.base_fingerprint:
        raise MercuryError(f"the denoiser of {name} was trained for another base model")
    if replace(earlier.denoiser, block_size=config.block_size, steps=config.steps) != config:
        raise MercuryError(f"the denoiser of {name} has other sizes than this release trains")
    return earlier


def _record_examples(
    load: Callable[[], Engine],
    prompts: Prompts,
    config: DenoiserConfig,
    recipe: Recipe,
    workspace: Workspace,
    progress: Progress,
) -> list[Example]:
    """Returns the examples in the order of their prompts, so that an interruption changes no result."""
    task, length = "Writing answer tokens", recipe.answer_tokens
    saved = Counter(example.prompt for example in _saved_examples(workspace))
    missing = list((Counter(map(tuple, prompts)) - saved).elements())
    if missing:
        engine, unsaved, last_save = load(), list[Example](), time.monotonic()
        before, total = saved.total() * length, len(prompts) * length
        with threads_beside(engine):
            for tokens, finished in collect(engine, missing, config.cache_layers, length):
                unsaved += finished
                is_due = time.monotonic() - last_save >= _ANSWER_SAVE_SECONDS
                if unsaved and (is_due or before + tokens == total):
                    save_shard(workspace.next_shard(), unsaved)
                    unsaved, last_save = [], time.monotonic()
                progress(task, before + tokens, total)
    places = {tuple(prompt): index for index, prompt in enumerate(prompts)}
    examples = sorted(_saved_examples(workspace), key=lambda example: places[example.prompt])
    if not examples:
        raise MercuryError(
            "the model ended every answer at once, so there is nothing to learn; try other prompts"
        )
    return examples


def _saved_examples(workspace: Workspace) -> list[Example]:
    return [example for path in workspace.shards() for example in load_shard(path)]


def _train(
    base: Model,
    earlier: Model | None,
    config: DenoiserConfig,
    examples: Sequence[Example],
    recipe: Recipe,
    workspace: Workspace,
    progress: Progress,
) -> None:
    torch.cuda.empty_cache()  # Frees the memory of the engine that recorded the answers.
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
