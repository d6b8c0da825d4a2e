"""`mercury convert --method verify`: tokenises the prompts, and trains a denoiser on the model's answers."""

from typing import Any

from mercury_engines.convert.denoiser import job
from mercury_serve.cli.convert.request import ConvertRequest
from mercury_serve.cli.output import note, progress_display

_BLOCK_SIZE = 3


def run(request: ConvertRequest) -> dict[str, Any]:
    settings, text = request.settings, request.text
    room = text.limits.max_model_len - request.max_tokens
    prompts = [prompt for row in request.rows for prompt in row.prompts(text.tokenizer, room)]
    fitting = [prompt for prompt in prompts if 0 < len(prompt) <= room]
    if len(fitting) < len(prompts):
        note(f"Leaving out {len(prompts) - len(fitting)} prompts that do not fit in {room} tokens")
    recipe = job.Recipe(
        steps=request.steps or 1,
        block_size=request.block_size or _BLOCK_SIZE,
        answer_tokens=request.max_tokens,
        epochs=request.epochs,
        seed=request.seed,
    )
    with progress_display() as progress:
        return job.convert(
            settings.model,
            fitting[: request.limit],
            request.output,
            recipe,
            start_from=request.start_from,
            revision=settings.revision,
            backend=settings.backend,
            precision=settings.precision,
            threads=settings.threads,
            cache_dir=settings.cache_dir,
            progress=progress,
        )
