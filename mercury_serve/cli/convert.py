"""`mercury convert`: tokenises the training prompts, and runs a convert job."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mercury_engines import MercuryError
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display, show
from mercury_serve.config import load_settings
from mercury_serve.text.datasets import PromptRow, read_rows, starter_prompts


@options.settings("revision backend precision cache_dir", before="as_json")
def convert(
    source: Annotated[
        str, Option("--input", help="A Llama or Qwen checkpoint: a hub id or a folder.")
    ],
    output: Annotated[Path, Option(help="The folder to make. Repeat the command to resume.")],
    steps: Annotated[int, Option(min=1, help="Denoising passes over each block, by default.")] = 1,
    data: Annotated[
        list[Path] | None,
        Option(help="Prompts or text; may be repeated. Default: built-in questions."),
    ] = None,
    limit: Annotated[int | None, Option(min=2, help="Use only the first so many prompts.")] = None,
    max_tokens: options.MaxTokens = 96,
    block_size: Annotated[int, Option(min=1, max=32, help="Drafts in a block.")] = 3,
    epochs: Annotated[
        float, Option(min=0.01, max=1000, help="Passes over the recorded answers.")
    ] = 2.0,
    seed: Annotated[
        int, Option(min=0, max=2**32, help="Fixes the starting weights and the order of the data.")
    ] = 0,
    start_from: Annotated[
        str | None, Option(help="A converted model of the same base, whose denoiser trains on.")
    ] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Make a servable diffusion model by training a denoiser for an autoregressive one."""
    rows = [row for path in data or [] for row in read_rows(path)]

    from mercury_engines.convert import job
    from mercury_serve.text.model_text import ModelText

    settings = load_settings(flags | {"model": source}).only_model()
    text = ModelText.load(settings)
    if not rows:
        note(
            "No --data was given, so built-in questions are used. Prompts like your own traffic yield more."
        )
        rows = [PromptRow.asking(prompt) for prompt in starter_prompts()]
    room = text.limits.max_model_len - max_tokens
    if room < 1:
        raise MercuryError(
            f"--max-tokens must be below the model's context of {text.limits.max_model_len}"
        )
    prompts = [prompt for row in rows[:limit] for prompt in row.prompts(text.tokenizer, room)]
    fitting = [prompt for prompt in prompts if 0 < len(prompt) <= room]
    if len(fitting) < len(prompts):
        note(f"Leaving out {len(prompts) - len(fitting)} prompts that do not fit in {room} tokens")

    recipe = job.Recipe(
        steps=steps, block_size=block_size, answer_tokens=max_tokens, epochs=epochs, seed=seed
    )
    with progress_display() as progress:
        record = job.convert(
            source,
            fitting[:limit],
            output.expanduser(),
            recipe,
            start_from=start_from,
            revision=settings.revision,
            backend=settings.backend,
            precision=settings.precision,
            threads=settings.threads,
            cache_dir=settings.cache_dir,
            progress=progress,
        )
    show({"output": str(output)} | record, as_json)
