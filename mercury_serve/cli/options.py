"""Arguments and options that several commands share. None means "not given"."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mercury_engines import MercuryError
from mercury_serve.config import settings

Model = Annotated[
    str | None,
    Argument(
        help="A hub id, a folder, an s3:// or gs:// URL, or mercury-mini (the default).",
        metavar="[MODEL]",
    ),
]
Config = Annotated[Path | None, Option("--config", help="A YAML file of settings.")]
Revision = Annotated[str | None, Option(help="The hub branch, tag or commit.")]
Backend = Annotated[settings.Backend | None, Option(help="What runs the model. Default: auto.")]
Device = Annotated[
    settings.Device | None, Option(help="Default: auto, which is a GPU if there is one.")
]
Precision = Annotated[
    settings.Precision | None,
    Option(help="Default: auto, which is int8 on a CPU and bf16 on a GPU."),
]
Method = Annotated[
    str | None,
    Option(help="masked, block, uniform, verify or autoregressive. Default: the model's own."),
]
LoadFormat = Annotated[
    settings.LoadFormat | None, Option(help="dummy: random weights, from the config alone.")
]
CacheDir = Annotated[Path | None, Option(help="Where built graphs are kept.")]
Ttft = Annotated[float | None, Option(min=0.001, help="The objective for each first token.")]
Tpot = Annotated[
    float | None, Option(min=0.001, help="The objective for the mean time per output token.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ClientKey = Annotated[str | None, Option(envvar="MERCURY_API_KEY", help="The server's key.")]
MaxTokens = Annotated[int, Option(min=1, help="The longest answer, in tokens.")]
Temperature = Annotated[float, Option(min=0, max=2, help="0 always takes the likeliest token.")]
MaxModelLen = Annotated[
    str | None,
    Option(help="Prompt plus answer, such as 8192 or 8K. Default: the model's.", metavar="TOKENS"),
]
ChunkSize = Annotated[
    int | None,
    Option(help="Prompt tokens read in one step. Default: 256, or 2048 with GPU kernels."),
]
TensorParallelSize = Annotated[
    int | None,
    Option(help="GPUs that share each replica's model, on the torch back end. Default: 1."),
]
KvCacheDtype = Annotated[
    settings.KvCacheDtype | None,
    Option(help="int8 halves a 16-bit cache. Default: as the activations."),
]
DraftModel = Annotated[
    str | None,
    Option(help="A DFlash or DSpark drafter, or a small model with the same vocabulary."),
]
ChatTemplate = Annotated[
    str | None, Option(help="A Jinja file to use instead of the model's template.")
]
TokenEditing = Annotated[
    bool | None,
    Option(
        "--token-editing/--no-token-editing",
        help="On for LLaDA2.1 and off for LLaDA2.0. Default: by hub id, so a folder needs it.",
    ),
]
MergeAdapter = Annotated[
    Path | None, Option(help="A LoRA adapter to add to the weights as they load.")
]
AdapterDir = Annotated[
    Path | None, Option(help="A folder of LoRA adapters, each served by its name.")
]
Plans = Annotated[Path | None, Option(help="A folder from `mercury build --output`.")]
Calibration = Annotated[
    Path | None, Option(help="The ladder's file. Default: this model's, in the cache.")
]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Make every answer full length.")]
Plot = Annotated[Path, Option(help="Where to draw the plot: a .png, .svg or .pdf file.")]


def require_finite(values: Mapping[str, object]) -> None:
    """Refuses NaN and infinity. Typer's bounds let NaN through, and infinity if there is no maximum."""
    for name, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise MercuryError(f"--{name.replace('_', '-')} must be a finite number")
