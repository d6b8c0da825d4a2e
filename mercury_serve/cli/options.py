"""Arguments and options that several commands share. None means "not given"."""

import math
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mercury_engines import MercuryError
from mercury_engines.sampling import Quality
from mercury_serve.config.settings import Backend, Device, KvCacheDtype, LoadFormat, Precision

Model = Annotated[
    str | None,
    Argument(
        help="A hub id, a folder, an s3:// or gs:// URL, or a built-in model. Default: mercury-mini.",
        metavar="[MODEL]",
    ),
]
Config = Annotated[Path | None, Option("--config", help="A YAML file of settings.")]
Ttft = Annotated[float | None, Option(min=0.001, help="The objective for each first token.")]
Tpot = Annotated[
    float | None, Option(min=0.001, help="The objective for the mean time per output token.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ClientKey = Annotated[str | None, Option(envvar="MERCURY_API_KEY", help="The server's key.")]
MaxTokens = Annotated[int, Option(min=1, help="The longest answer, in tokens.")]
Temperature = Annotated[float, Option(min=0, max=2, help="0 always takes the likeliest token.")]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Make every answer full length.")]
Plot = Annotated[Path, Option(help="Where to draw the plot: a .png, .svg or .pdf file.")]

SETTINGS: dict[str, tuple[Any, str]] = {
    "served_model_name": (str, "The model's names in requests."),
    "revision": (str, "The hub branch, tag or commit."),
    "host": (str, "Default: 127.0.0.1."),
    "port": (int, "Default: 8000."),
    "root_path": (str, "Also serve under this path prefix."),
    "ssl_certfile": (Path, "Serve TLS with this certificate."),
    "ssl_keyfile": (Path, "The certificate's private key."),
    "ssl_ca_certs": (Path, "What signs clients' certificates."),
    "ssl_cert_reqs": (int, "A client's certificate is 0 ignored, 1 optional or 2 required."),
    "backend": (Backend, "What runs the model. Default: auto."),
    "device": (Device, "Default: auto, which is a GPU if there is one."),
    "precision": (Precision, "Default: auto, which is int8 on a CPU and bf16 on a GPU."),
    "method": (str, "masked, block, uniform, verify or autoregressive. Default: the model's own."),
    "load_format": (LoadFormat, "dummy: random weights, from the config alone."),
    "mask_token_id": (int, "For a model whose files do not name it."),
    "grow_canvas": (bool, "For masked models below high. Default: grow."),
    "min_replicas": (int, "Default: 1, or one for each GPU. With 0, an idle service sleeps."),
    "max_replicas": (int, "Default: enough for every GPU, or the minimum."),
    "tensor_parallel_size": (
        int,
        "GPUs that share each replica's model, on the torch back end. Default: 1.",
    ),
    "max_model_len": (str, "Prompt plus answer, such as 8192 or 8K. Default: the model's."),
    "chunk_size": (int, "Prompt tokens read in one step. Default: 256, or 2048 with GPU kernels."),
    "kv_cache_dtype": (KvCacheDtype, "int8 halves a 16-bit cache. Default: as the activations."),
    "adapter_dir": (Path, "A folder of LoRA adapters, each served by its name."),
    "merge_adapter": (Path, "A LoRA adapter to add to the weights as they load."),
    "draft_model": (str, "A DFlash or DSpark drafter, or a small model with the same vocabulary."),
    "chat_template": (str, "A Jinja file to use instead of the model's template."),
    "token_editing": (
        bool,
        "On for LLaDA2.1 and converted decoders, and off for LLaDA2.0. A LLaDA2 folder needs it.",
    ),
    "plans": (Path, "A folder from `mercury build --output`."),
    "deadline_ms": (float, "For requests that name none."),
    "ttft_ms": (float, "Time to first token, likewise."),
    "tpot_ms": (float, "Mean time per output token, likewise."),
    "min_quality": (Quality, "The lowest rung that those may force."),
    "calibration": (Path, "The ladder's file. Default: this model's, in the cache."),
    "threads": (int, "CPU threads for each replica. Default: an equal share."),
    "cache_dir": (Path, "Where built graphs are kept."),
    "api_key": (str, "Require this key. MERCURY_API_KEY keeps it out of `ps`."),
    "address": (str, "Deploy to this running Ray cluster."),
    "lite": (bool, "One process, without Ray."),
}
"""The type and the help of each setting that has a flag of its own, in the order of `mercury serve --help`."""
_METAVARS = {"max_model_len": "TOKENS"}


def settings(names: str, before: str | None = None) -> Callable[[Any], Any]:
    """Gives a command the flags of these `SETTINGS`, which it receives as `**flags`.

    Its help lists them last, or `before` the parameter of that name.
    """

    def add(command: Any) -> Any:
        own = [each for each in signature(command).parameters.values() if each.name != "flags"]
        at = [each.name for each in own].index(before) if before else len(own)
        command.__signature__ = Signature([*own[:at], *map(_flag, names.split()), *own[at:]])
        return command

    return add


def _flag(name: str) -> Parameter:
    kind, text = SETTINGS[name]
    option = Option(None, help=text, metavar=_METAVARS.get(name))
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=option, annotation=kind | None)


def require_finite(values: Mapping[str, object]) -> None:
    """Refuses NaN and infinity. Typer's bounds let NaN through, and infinity if there is no maximum."""
    for name, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise MercuryError(f"--{name.replace('_', '-')} must be a finite number")
