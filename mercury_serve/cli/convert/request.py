"""What both methods of `mercury convert` are given."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mercury_serve.config import Settings
from mercury_serve.text.datasets import PromptRow
from mercury_serve.text.model_text import ModelText


class ConvertRequest(NamedTuple):
    settings: Settings
    text: ModelText
    rows: Sequence[PromptRow]
    limit: int | None
    output: Path
    steps: int | None
    max_tokens: int
    block_size: int | None
    epochs: float
    seed: int
    start_from: str | None
