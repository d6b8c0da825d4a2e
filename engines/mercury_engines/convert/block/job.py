"""A block conversion: the teacher answers, the student is trained, and its ladder is found and measured."""

import gc
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mercury_engines.convert.block.batches import Masking
from mercury_engines.convert.block.examples import Demonstration, Lesson
from mercury_engines.convert.block.ladder import (
    HIGH_THRESHOLD,
    WHOLE_BLOCKS,
    find_thresholds,
    steps_per_window,
)
from mercury_engines.convert.block.running import agreement
from mercury_engines.convert.block.teacher import Teacher
from mercury_engines.convert.block.trainer import TrainingPlan, train
from mercury_engines.convert.threads import threads_beside
from mercury_engines.convert.workspace import Workspace, digest
from mercury_engines.devices import visible_gpus
from mercury_engines.engine import Engine, Result
from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.models.model import Model
from mercury_engines.models.sources.diffusion import DIFFUSION_WEIGHTS, DiffusionConfig
from mercury_engines.models.sources.drafts import require_teachable
from mercury_engines.models.sources.source import (
    MANIFEST,
    BlockConversion,
    ModelSource,
    write_manifest,
)
from mercury_engines.models.weights.trained import TrainedFile
from mercury_engines.progress import Progress, silent
from mercury_engines.sampling import RUNGS, Sampling

_MAX_KEPT_BACK = 96
_MIN_LESSONS = 3

Train = Callable[[TrainingPlan, Progress], None]


@dataclass(frozen=True, kw_only=True)
class BlockRecipe:
    """A conversion's settings. Its `repr` is hashed to identify the job."""

    mask_token_id: int
    block_size: int
    answer_tokens: int
    epochs: float
    rank: int | None
    """That of the LoRA. With None, all the weights are trained."""
    learning_rate: float
    steps: int | None = None
    batch_size: int = 16
    seed: int = 0


def train_here(plan: TrainingPlan, progress: Progress) -> None:
    train(plan, torch.device("cuda" if visible_gpus() else "cpu"), progress)


@dataclass(frozen=True, kw_only=True)
class BlockJob:
    """What to convert, and how. `run` does it."""

    base: ModelSource
    teacher: ModelSource
    earlier: ModelSource | None = None
    """A block conversion of the same base, whose weights train on."""
    recipe: BlockRecipe
    output: Path
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    is_strict: Callable[[Sequence[int], int], bool] | None = None
    train: Train = train_here
    progress: Progress = silent

    def run(
        self, data_id: str, make_lessons: Callable[[Teacher], Sequence[Lesson]]
    ) -> dict[str, Any]:
        """Makes `output` a servable model, resuming any earlier work. Returns the manifest's training record.

        `data_id` identifies what `make_lessons` returns.
        """
        base, recipe = Model(self.base), self.recipe
        teacher_id, started_from = Model(self.teacher).fingerprint, self._checked(base)
        job_id = digest(base.fingerprint, teacher_id, data_id, recipe, started_from)
        workspace = Workspace(self.output)
        if workspace.is_finished(job_id):
            return dict(read_json(self.output / MANIFEST)["training"])
        with workspace.locked(teacher_id, job_id):
            teacher = Teacher(partial(self._load, self.teacher), workspace, self.progress)
            examples = self._examples(make_lessons(teacher), teacher)
            teacher.rest()
            split = min(_MAX_KEPT_BACK, max(2, len(examples) // 10))
            kept_back, examples = examples[:split], examples[split:]
            before = self._same_token(self.earlier or self.base, kept_back)
            conversion = self._train(examples, base, workspace)
            after = self._same_token(replace(self.base, block_conversion=conversion), kept_back)
            conversion, table = self._measure(
                conversion, [each.prompt for each in kept_back], teacher
            )
            record = {
                "job": job_id,
                "recipe": asdict(recipe),
                "teacher": self.teacher.name,
                "teacher_fingerprint": teacher_id,  # A converted teacher has its base's name.
                **({"started_from": started_from} if started_from else {}),
                "prompts": len(examples),
                "answer_tokens": sum(len(example.answer) for example in examples),
                "held_out_prompts": len(kept_back),
                "same_token_before": before,
                "same_token_after": after,
                "ladder": table,
            }
            write_manifest(conversion, record)
        return record

    def _checked(self, base: Model) -> str | None:
        """Refuses models that do not go together. Returns the fingerprint of the one to start from."""
        if base.config.decoding.methods != ("autoregressive",):
            raise MercuryError(f"{self.base.name} is already a diffusion model; serve it as it is")
        if self.base.is_quantised:
            raise MercuryError(
                f"{self.base.name} is quantised; convert the original, and optimize that"
            )
        if (window := base.config.attention[0].window) and self._context > window:
            raise MercuryError(
                f"each prompt and its answer must fit the model's window of {window} tokens"
            )
        require_teachable(self.teacher, self.base)
        if self.earlier is None:
            return None
        trained, earlier = self.earlier.block_conversion, Model(self.earlier)
        if trained is None or earlier.trained is None:
            raise MercuryError("--start-from needs a folder that `convert --method block` wrote")
        if trained.base.fingerprint != base.base_fingerprint:
            raise MercuryError(f"{trained.folder} was trained from another base model")
        had, rank = earlier.trained.rank, self.recipe.rank
        if had != rank and not (had and rank and had < rank):
            wanted = f"--rank {had} or more" if had else "--full"
            raise MercuryError(f"{trained.folder} was trained at another rank; give {wanted}")
        return earlier.fingerprint

    @property
    def _context(self) -> int:
        return int(self.engine_options.get("max_model_len") or 0)

    def _load(self, source: ModelSource, **options: Any) -> Engine:
        gc.collect()
        options = {**self.engine_options, **options}
        if options.get("backend", "auto") == "auto" and visible_gpus():
            # Compiling TensorRT plans for one pass over the prompts would take longer than it saves.
            options["backend"] = "torch"
        if source.block_conversion and source is self.teacher:
            options["method"] = "autoregressive"
        return Engine.load(source, progress=self.progress, **options)

    def _examples(self, lessons: Sequence[Lesson], teacher: Teacher) -> list[Demonstration]:
        """Returns them shuffled, with one for each prompt, so that none that is kept back is trained on."""
        lessons = list({tuple(lesson.prompt): lesson for lesson in lessons}.values())
        mask = self.recipe.mask_token_id
        if any(mask in (*lesson.prompt, *(lesson.answer or ())) for lesson in lessons):
            raise MercuryError(f"the data holds the token {mask}, so that cannot be the mask")
        greedy = Sampling(max_new_tokens=self.recipe.answer_tokens, temperature=0)
        open_lessons = [lesson for lesson in lessons if lesson.answer is None]
        written = teacher.write("Answering", [(lesson.prompt, greedy) for lesson in open_lessons])
        examples = [
            Demonstration.given(p, answer, prefix) for p, answer, prefix in lessons if answer
        ]
        for lesson, (tokens, ids, logprobs) in zip(open_lessons, written, strict=True):
            examples.append(
                Demonstration(lesson.prompt, tokens.tolist(), ids, logprobs, lesson.prefix)
            )
        examples = [example for example in examples if mask not in example.answer]
        if len(examples) < _MIN_LESSONS:
            raise MercuryError(f"conversion needs at least {_MIN_LESSONS} different prompts")
        return random.Random(self.recipe.seed).sample(examples, len(examples))

    def _same_token(self, source: ModelSource, examples: Sequence[Demonstration]) -> float:
        """Returns how often the model, reading each answer causally, would have written its next token."""
        engine = self._load(source, method="autoregressive")
        prompts, answers = [each.prompt for each in examples], [each.answer for each in examples]
        return agreement(engine, prompts, answers)

    def _train(
        self, examples: Sequence[Demonstration], base: Model, workspace: Workspace
    ) -> BlockConversion:
        recipe, output = self.recipe, self.output.resolve()
        gc.collect()
        torch.cuda.empty_cache()
        plan = TrainingPlan(
            base=self.base,
            earlier=self.earlier.trained_files[-1].resolve() if self.earlier else None,
            examples=examples,
            masking=Masking(recipe.mask_token_id, recipe.block_size),
            rank=recipe.rank,
            epochs=recipe.epochs,
            learning_rate=recipe.learning_rate,
            batch_size=recipe.batch_size,
            seed=recipe.seed,
            threads=self.engine_options.get("threads"),
            state=workspace.training_state.resolve(),
            output=output / DIFFUSION_WEIGHTS,
        )
        self.train(plan, self.progress)
        config = DiffusionConfig(
            digest=TrainedFile(plan.output).digest().hex(),
            mask_token_id=recipe.mask_token_id,
            block_size=recipe.block_size,
            thresholds=dict.fromkeys(RUNGS, HIGH_THRESHOLD),
        )
        return BlockConversion(output, workspace.keep_base(base), config)

    def _measure(
        self, conversion: BlockConversion, prompts: Sequence[Sequence[int]], teacher: Teacher
    ) -> tuple[BlockConversion, dict[str, dict[str, float]]]:
        """Finds the ladder on half of the prompts, and measures it on the others."""
        tuning, reported = prompts[::2], prompts[1::2]
        engine = self._load(replace(self.base, block_conversion=conversion))
        thresholds = find_thresholds(
            lambda value: self._answer(engine, tuning, threshold=value),
            self.recipe.steps,
            self.progress,
        )
        diffusion = replace(conversion.diffusion, thresholds=thresholds, steps=self.recipe.steps)
        conversion = replace(conversion, diffusion=diffusion)
        source = replace(self.base, block_conversion=conversion)
        engine = self._load(source, method="autoregressive")
        answers = {"autoregressive": self._answer(engine, reported)}
        engine = self._load(source)
        answers |= {rung: self._answer(engine, reported, quality=rung) for rung in RUNGS}
        engine.close()
        table = {}
        for done, (name, results) in enumerate(answers.items(), 1):
            table[name] = {
                "steps_per_32_tokens": round(steps_per_window(results), 1),
                "agreement": agreement(teacher.engine, reported, [r.token_ids for r in results]),
            }
            self.progress("Measuring the ladder", done, len(answers))
        return conversion, table

    def _answer(
        self, engine: Engine, prompts: Sequence[Sequence[int]], **pace: Any
    ) -> list[Result]:
        greedy = Sampling(max_new_tokens=self.recipe.answer_tokens, temperature=0, **pace)
        with threads_beside(engine):
            return engine.generate(prompts, greedy, is_strict=self.is_strict, policy=WHOLE_BLOCKS)
