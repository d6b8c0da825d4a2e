"""`mercury convert --method block`: sets up the job, and gives it the text that it trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.convert.block.examples import GROUP_SIZE, Lesson
from mercury_engines.convert.block.job import BlockJob, BlockRecipe, Train, train_here
from mercury_engines.convert.block.teacher import Teacher
from mercury_engines.convert.workspace import digest
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import ModelSource, locate
from mercury_engines.sampling import STEP_WINDOW
from mercury_serve.cli.convert.request import ConvertRequest
from mercury_serve.cli.output import note, progress_display
from mercury_serve.distil.lessons import lessons_of, spare_token, unlike
from mercury_serve.distil.questions import LONGEST_REQUEST, write_questions
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.strict import StrictText

_BLOCK_SIZE, _RANK, _BATCH_SIZE = 6, 32, 16
_LORA_RATE, _FULL_RATE = 1.5e-3, 2e-5


@dataclass(frozen=True)
class BlockFlags:
    teacher: str | None = None
    questions: int = 1000
    exclude: Sequence[Path] = ()
    rank: int | None = None
    full: bool = False
    learning_rate: float | None = None
    batch_size: int | None = None
    mask_token_id: int | None = None
    workers: int | None = None
    address: str | None = None


def run(request: ConvertRequest, flags: BlockFlags) -> dict[str, Any]:
    settings, text, answer_tokens = request.settings, request.text, request.max_tokens
    excluded = [row for path in flags.exclude for row in read_rows(path)]
    rows = unlike(request.rows, excluded)
    if len(rows) < len(request.rows):
        note(f"Leaving out {len(request.rows) - len(rows)} rows that are like the excluded ones")
    given = lessons_of(rows, text, answer_tokens)[: request.limit]
    if len(given) < len(rows):
        note(f"Leaving out {len(rows) - len(given)} prompts that leave no room for an answer")
    lengths = (len(each.prompt) + max(answer_tokens, len(each.answer or ())) for each in given)
    longest = max(lengths, default=0)
    context = min(longest + LONGEST_REQUEST, text.limits.max_model_len)
    text = replace(text, limits=replace(text.limits, max_model_len=context))

    def make_lessons(teacher: Teacher) -> list[Lesson]:
        written = write_questions(teacher, text, rows, flags.questions, request.seed)
        return lessons_of(unlike(written, excluded), text, answer_tokens) + given

    base = replace(text.source, conversion=None)
    earlier = locate(request.start_from) if request.start_from else None
    options = settings.model_dump(include={"backend", "precision", "threads", "cache_dir"})
    with progress_display() as progress:
        job = BlockJob(
            base=base,
            teacher=locate(flags.teacher) if flags.teacher else base,
            earlier=earlier,
            recipe=_recipe(request, flags, earlier),
            output=request.output,
            engine_options=options
            | {"max_model_len": context, "stop_token_ids": text.limits.stop_token_ids},
            is_strict=StrictText(text.tokenizer.decode).after(()),
            train=_trainer(request, flags),
            progress=progress,
        )
        return job.run(
            digest(given, flags.questions, [row.question for row in excluded]), make_lessons
        )


def _recipe(request: ConvertRequest, flags: BlockFlags, earlier: ModelSource | None) -> BlockRecipe:
    if flags.full and flags.rank:
        raise MercuryError("--full trains no LoRA, so leave out --rank")
    trained = earlier.block_conversion.diffusion if earlier and earlier.block_conversion else None
    block_size = request.block_size or (trained.block_size if trained else _BLOCK_SIZE)
    fewest = -(-STEP_WINDOW // block_size)
    if request.steps and not fewest <= request.steps <= STEP_WINDOW:
        raise MercuryError(
            f"--steps must be from {fewest} to {STEP_WINDOW} with blocks of {block_size}"
        )
    mask_token_id = flags.mask_token_id
    if mask_token_id is None:
        mask_token_id = trained.mask_token_id if trained else spare_token(request.text)
    request.text.limits.check_ids([mask_token_id], "--mask-token-id")
    weights = Model(earlier).trained if earlier and trained else None
    return BlockRecipe(
        mask_token_id=mask_token_id,
        block_size=block_size,
        answer_tokens=request.max_tokens,
        epochs=request.epochs,
        rank=None if flags.full else flags.rank or (weights and weights.rank) or _RANK,
        learning_rate=flags.learning_rate or (_FULL_RATE if flags.full else _LORA_RATE),
        steps=request.steps,
        batch_size=flags.batch_size or max(_BATCH_SIZE, GROUP_SIZE * (flags.workers or 1)),
        seed=request.seed,
    )


def _trainer(request: ConvertRequest, flags: BlockFlags) -> Train:
    if not (flags.workers or flags.address):
        return train_here
    from mercury_serve.deploy.training import train_on_ray

    settings = request.settings.model_copy(update={"address": flags.address})
    return partial(train_on_ray, settings, flags.workers)
