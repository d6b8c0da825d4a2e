"""Takes the flags and config keys of `vllm serve`: as our settings, as needless, or as impossible here."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.config.settings import Settings
from mercury_serve.config.vllm_advice import NEEDLESS, ON_BY_DEFAULT, advice_for

Values = dict[str, Any]
Meaning = tuple[Values, str]
"""The settings that one option stands for, and any note about it."""

SHORT_FLAGS = {
    "tp": "tensor_parallel_size", "dp": "data_parallel_size", "pp": "pipeline_parallel_size",
    "q": "quantization", "sc": "speculative_config", "cc": "compilation_config", "O": "optimization_level",
    "ac": "attention_config", "dc": "diffusion_config", "ep": "enable_expert_parallel", "n": "nnodes",
    "r": "node_rank", "asc": "api_server_count", "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size", "dpn": "data_parallel_rank", "dpr": "data_parallel_start_rank",
    "dpl": "data_parallel_size_local", "dpa": "data_parallel_address", "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend", "dph": "data_parallel_hybrid_lb", "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
}  # fmt: skip
_RENAMED = {
    "max_num_seqs": "max_sequences",
    "max_num_batched_tokens": "chunk_size",
    "max_loras": "max_adapters",
    "shutdown_timeout": "drain_seconds",
    "device_memory_utilization": "gpu_memory_utilization",
}
_DOTTED = {
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}
_READ_FROM_CHECKPOINT = (
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "modelopt",
)
_READS_SAFETENSORS = ("safetensors", "fastsafetensors", "runai_streamer", "hf")
_DRAFT_TUNING = (
    "num_speculative_tokens",
    "prompt_lookup_",
    "suffix_decoding_",
    "draft_tensor_parallel_size",
)
_SIXTEEN_BITS = ("bfloat16", "float16", "half")
_USE_PRECISION = "use --precision, which is fp32, bf16, fp8, int8 or int4"
_OTLP_OVER_HTTP = (
    "traces are sent over HTTP and not gRPC, and a collector's usual port for that is 4318"
)


class _Impossible(Exception):
    """Its message says what to do instead."""


@dataclass
class Translation:
    settings: Values = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def option_name(written: str) -> str:
    """Dashes and underscores are the same in a name, but not in the keys that follow a dot."""
    name, dot, keys = written.partition(".")
    return name.replace("-", "_") + dot + keys


def is_switch(name: str) -> bool:
    """Whether the option is known to be a flag that takes no value."""
    if name in Settings.model_fields:
        return Settings.model_fields[name].annotation in (bool, bool | None)
    if name in NEEDLESS:
        return any(value is True for value in NEEDLESS[name].values)
    return name == "enforce_eager" or name.startswith("no_")


def takes_value(name: str) -> bool:
    """Whether the option is known to need a value. A refused one may be of either kind."""
    known = (Settings.model_fields, NEEDLESS, _RENAMED, _DOTTED, _CONVERTERS)
    return "." in name or (any(name in names for names in known) and not is_switch(name))


def translate(given: Mapping[str, Any], spelt: Callable[[str], str]) -> Translation:
    """Our own names pass through. Raises one error that lists all that cannot be honoured, as `spelt`."""
    result, refusals = Translation(), []
    options = _nested(given, spelt)
    for name, value in options.items():
        try:
            settings, note = _meaning(name, value, options)
            if twice := [
                key for key in settings if result.settings.get(key, settings[key]) != settings[key]
            ]:
                raise _Impossible(f"it sets {twice[0]} a second time; give only one")
        except _Impossible as instead:
            refusals.append(f"{spelt(name)}: {instead}")
            continue
        result.settings |= settings
        if note:
            result.notes.append(f"{spelt(name)}: {note}")
    if refusals:
        raise MercuryError(
            "\n  ".join(["these cannot be used:", *refusals]) if refusals[1:] else refusals[0]
        )
    return result


def _nested(given: Mapping[str, Any], spelt: Callable[[str], str]) -> Values:
    """Gathers dotted names, such as `speculative_config.method`, into the object that they are parts of."""
    options: Values = {}
    for written, value in given.items():
        name, *keys = _DOTTED.get(written, written).split(".")
        for key in reversed(keys):
            value = {key: value}
        try:
            options = _merged(options, {name: value})
        except _Impossible as instead:
            raise MercuryError(f"{spelt(written)}: {instead}") from None
    return options


def _merged(first: Any, second: Any) -> Values:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise _Impossible("it is given twice, and takes one value")
    shared = {key: _merged(first[key], second[key]) for key in first.keys() & second.keys()}
    return first | second | shared


def _meaning(name: str, value: Any, options: Values) -> Meaning:
    if name.startswith("no_") and isinstance(value, bool):
        name, value = name.removeprefix("no_"), not value
    if name == "dtype" and options.get("quantization") and _type_name(value) in _SIXTEEN_BITS:
        return {}, "not needed, as quantised weights are multiplied in bf16 on a GPU"
    if name in _CONVERTERS and value is not None:
        return _CONVERTERS[name](value)
    if name in _RENAMED or name in Settings.model_fields:
        return {_RENAMED.get(name, name): value}, ""
    needless, advice = NEEDLESS.get(name), advice_for(name)
    if needless and value is not None and (not needless.values or value in needless.values):
        return {}, f"not needed, as {needless.reason}"
    asks_nothing = value is None or (value is False and name not in ON_BY_DEFAULT)
    if asks_nothing and (needless or advice or name in _CONVERTERS):
        return {}, ""
    if needless:
        raise _Impossible(advice or f"leave it out, as {needless.reason}")
    raise _Impossible(advice or f"unknown setting; {_guess(name)}")


def _guess(name: str) -> str:
    known = [*Settings.model_fields, *_RENAMED, *_CONVERTERS, *NEEDLESS]
    close = get_close_matches(name, known, n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else "docs/configuration.md lists them"


def _parsed(value: Any, kind: type) -> Any:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, kind):
        raise _Impossible(f"give a JSON {'object' if kind is dict else 'list'}")
    return parsed


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(value: Any) -> Meaning:
    name = _type_name(value)
    if name == "auto":
        return {}, ""
    if name in ("float32", "float"):
        return {"precision": "fp32"}, ""
    if name in _SIXTEEN_BITS:
        note = "the weights are held in bf16; leave it out for a quantised checkpoint, or for speed on a CPU"
        return {"precision": "bf16"}, note
    raise _Impossible(_USE_PRECISION)


def _quantization(kind: Any) -> Meaning:
    if kind == "fp8":
        return {"precision": "fp8"}, ""
    if kind in _READ_FROM_CHECKPOINT:
        return {}, "not needed, as it is read from the checkpoint"
    raise _Impossible(_USE_PRECISION)


def _kv_cache_dtype(kind: Any) -> Meaning:
    if str(kind).startswith("fp8"):
        return {"kv_cache_dtype": "int8"}, "the 8-bit KV cache here is int8"
    return {"kv_cache_dtype": kind}, ""


def _load_format(kind: Any) -> Meaning:
    if kind in ("auto", "dummy"):
        return {"load_format": kind}, ""
    if kind in _READS_SAFETENSORS:
        return {}, "not needed, as safetensors are read from a folder, the hub or an object store"
    raise _Impossible(
        "give auto or dummy; the model must be in safetensors, as transformers saves it"
    )


def _enforce_eager(is_on: Any) -> Meaning:
    if not isinstance(is_on, bool):
        raise _Impossible("give true or false")
    return {"cuda_graphs": not is_on}, ""


def _optimization_level(level: Any) -> Meaning:
    if str(level) == "0":
        return {"cuda_graphs": False}, ""
    if str(level) in ("1", "2", "3"):
        return {}, "not needed, as the server chooses what to compile"
    raise _Impossible("give a level from 0 to 3")


def _compilation(value: Any) -> Meaning:
    """Its other keys steer torch.compile, which is never used, or choose among graphs."""
    config = {} if str(value).isdigit() else _parsed(value, dict)
    if config.get("cudagraph_mode") in ("NONE", "none", 0):
        return {"cuda_graphs": False}, ""
    return {}, "not needed, as the server chooses what to compile"


def _structured_outputs(value: Any) -> Meaning:
    config = _parsed(value, dict)
    if asked := [
        key for key in config if config[key] and key not in ("backend", "reasoning_parser")
    ]:
        raise _Impossible(f"leave out {asked[0]}, since a format depends only on its request")
    return {}, "not needed, as formats are always on"


def _generation_config(value: Any) -> Meaning:
    if value not in ("auto", "none", "vllm"):
        raise _Impossible(
            "give auto or vllm, and put your own values in --override-generation-config"
        )
    return {"generation_config": "auto" if value == "auto" else "none"}, ""


def _generation_overrides(value: Any) -> Meaning:
    """`max_new_tokens` is both the default and a limit for every request."""
    defaults = dict(_parsed(value, dict))
    if (limit := defaults.pop("max_new_tokens", None)) is None:
        return {"sampling_defaults": defaults}, ""
    return {"sampling_defaults": {"max_tokens": limit} | defaults, "max_output_tokens": limit}, ""


def _traces(url: Any) -> Meaning:
    if str(url).rstrip("/").endswith(":4317") or not str(url).startswith(("http://", "https://")):
        raise _Impossible(f"give an http:// or https:// URL for OTLP/HTTP; {_OTLP_OVER_HTTP}")
    return {"otlp_endpoint": url}, _OTLP_OVER_HTTP if ":4318" not in url else ""


def _api_key(value: Any) -> Meaning:
    if len(keys := _listed(value)) != 1:
        raise _Impossible("give one key, or list several under `keys`; `mercury key` makes them")
    return {"api_key": keys[0]}, ""


def _adapters(value: Any) -> Meaning:
    pairs = [_adapter(entry) for entry in _listed(value)]
    if len(dict(pairs)) < len(pairs):
        raise _Impossible("two adapters have one name")
    return {"adapters": dict(pairs)}, ""


def _adapter(entry: Any) -> tuple[str, str]:
    if isinstance(entry, str) and not entry.startswith("{"):
        name, _, path = entry.partition("=")
    else:
        name, path = (_parsed(entry, dict).get(key) for key in ("name", "path"))
    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        raise _Impossible("give each adapter as NAME=FOLDER")
    return name, path


def _speculation(value: Any) -> Meaning:
    config = dict(_parsed(value, dict))
    method, model, revision = (config.pop(key, None) for key in ("method", "model", "revision"))
    is_lookup = (method or model) in ("ngram", "suffix")
    if not (is_lookup or (model and method in (None, "draft_model", "dflash", "dspark"))):
        raise _Impossible(
            "give --draft-model a DFlash or DSpark drafter, or a small model of the same family"
        )
    if others := [key for key in config if not str(key).startswith(_DRAFT_TUNING)]:
        raise _Impossible(f"leave out {others[0]}; a draft model takes only its revision")
    if is_lookup:
        return {}, "not needed, as drafts from earlier text are always on"
    settings = (
        {"draft_model": model, "draft_revision": revision} if revision else {"draft_model": model}
    )
    return settings, "the number of draft tokens is chosen at each step"


def _models(value: Any) -> Meaning:
    """An entry of `models` takes the same names as the top level."""
    if not all(isinstance(entry, dict) for entry in _listed(value)):
        raise _Impossible("give a list of entries, each with its `model`")
    entries, notes = [], []
    for number, entry in enumerate(_listed(value), 1):
        own = {option_name(str(name)): each for name, each in entry.items()}
        try:
            translation = translate(own, "setting {}".format)
        except MercuryError as error:
            raise _Impossible(f"entry {number} of models: {error}") from None
        entries.append(translation.settings)
        notes += translation.notes
    return {"models": entries}, "; ".join(notes)


_CONVERTERS: dict[str, Callable[[Any], Meaning]] = {
    "allowed_origins": lambda value: ({"cors_origins": _parsed(value, list)}, ""),
    "api_key": _api_key,
    "compilation_config": _compilation,
    "data_parallel_size": lambda count: ({"min_replicas": count, "max_replicas": count}, ""),
    "default_chat_template_kwargs": lambda value: (
        {"default_chat_template_kwargs": _parsed(value, dict)},
        "",
    ),
    "dtype": _dtype,
    "enforce_eager": _enforce_eager,
    "generation_config": _generation_config,
    "kv_cache_dtype": _kv_cache_dtype,
    "load_format": _load_format,
    "lora_modules": _adapters,
    "models": _models,
    "optimization_level": _optimization_level,
    "otlp_traces_endpoint": _traces,
    "override_generation_config": _generation_overrides,
    "quantization": _quantization,
    "served_model_aliases": lambda names: ({"served_model_aliases": _listed(names)}, ""),
    "speculative_config": _speculation,
    "structured_outputs_config": _structured_outputs,
}
