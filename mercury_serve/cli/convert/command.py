"""`mercury convert`: reads the training prompts, and runs the job of the chosen method."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from mercury_engines import MercuryError
from mercury_serve.cli import options
from mercury_serve.cli.output import note, show, show_table
from mercury_serve.config import load_settings
from mercury_serve.text.datasets import PromptRow, read_rows, starter_prompts


@options.settings("revision backend precision threads cache_dir", before="as_json")
def convert(
    source: Annotated[
        str, Option("--input", help="A Llama or Qwen checkpoint: a hub id or a folder.")
    ],
    output: Annotated[Path, Option(help="The folder to make. Repeat the command to resume.")],
    method: Annotated[
        Literal["verify", "block"],
        Option(help="verify trains a denoiser that drafts, and block the model itself."),
    ] = "verify",
    steps: Annotated[
        int | None,
        Option(
            min=1,
            help="The default pace: passes over each block, or for block, steps per 32 tokens.",
        ),
    ] = None,
    data: Annotated[
        list[Path] | None,
        Option(help="Prompts or text; may be repeated. Default: built-in questions."),
    ] = None,
    limit: Annotated[int | None, Option(min=2, help="Use only the first so many prompts.")] = None,
    max_tokens: options.MaxTokens = 96,
    block_size: Annotated[
        int | None, Option(min=1, max=32, help="Positions in a block. Default: 3, or 6 for block.")
    ] = None,
    epochs: Annotated[
        float, Option(min=0.01, max=1000, help="Passes over the recorded answers.")
    ] = 2.0,
    seed: Annotated[
        int, Option(min=0, max=2**32, help="Fixes the starting weights and the order of the data.")
    ] = 0,
    start_from: Annotated[
        str | None, Option(help="A converted model of the same base and method, which trains on.")
    ] = None,
    teacher: Annotated[
        str | None, Option(help="For block: the model that answers. Default: the input.")
    ] = None,
    questions: Annotated[
        int | None,
        Option(min=0, help="For block: further questions about the system prompts. Default: 1000."),
    ] = None,
    exclude: Annotated[
        list[Path] | None,
        Option(help="For block: test rows, whose questions and their like are not trained on."),
    ] = None,
    rank: Annotated[
        int | None,
        Option(min=1, max=1024, help="For block: the LoRA's. Default: --start-from's, or 32."),
    ] = None,
    full: Annotated[
        bool | None, Option("--full", help="For block: train all the weights, and no LoRA.")
    ] = None,
    learning_rate: Annotated[
        float | None,
        Option(min=1e-8, max=1, help="For block. Default: 0.0015, or 0.00002 with --full."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=8, help="For block: answers in a step. Default: 16, or 8 a worker.")
    ] = None,
    mask_token_id: Annotated[
        int | None, Option(min=0, help="For block: a token that no text has. Default: a spare one.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="For block: train on so many GPUs or nodes, with Ray Train.")
    ] = None,
    address: Annotated[
        str | None, Option(help="For block: the Ray cluster that has the workers.")
    ] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Make a servable diffusion model from an autoregressive one."""
    for_block: dict[str, Any] = {
        "teacher": teacher,
        "questions": questions,
        "exclude": exclude,
        "rank": rank,
        "full": full,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
        "mask_token_id": mask_token_id,
        "workers": workers,
        "address": address,
    }
    given = {name: value for name, value in for_block.items() if value is not None}
    if given and method != "block":
        raise MercuryError(f"--{next(iter(given)).replace('_', '-')} needs --method block")
    rows = [row for path in data or [] for row in read_rows(path)]
    if not rows:
        note(
            "No --data was given, so built-in questions are used. Prompts like your own traffic yield more."
        )
        rows = [PromptRow.asking(prompt) for prompt in starter_prompts()]

    from mercury_serve.cli.convert import block, denoiser
    from mercury_serve.cli.convert.request import ConvertRequest
    from mercury_serve.text.model_text import ModelText

    settings = load_settings(flags | {"model": source}).only_model()
    text = ModelText.load(settings)
    if max_tokens >= text.limits.max_model_len:
        raise MercuryError(
            f"--max-tokens must be below the model's context of {text.limits.max_model_len}"
        )
    request = ConvertRequest(
        settings,
        text,
        rows[:limit],
        limit,
        output.expanduser(),
        steps,
        max_tokens,
        block_size,
        epochs,
        seed,
        start_from,
    )
    record = (
        block.run(request, block.BlockFlags(**given))
        if method == "block"
        else denoiser.run(request)
    )
    table = {} if as_json else record.pop("ladder", {})
    show({"output": str(output)} | record, as_json)
    if table:
        show_table("rung", table, list(table["high"]))
