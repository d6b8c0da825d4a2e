"""Takes the flags and config keys of `vllm serve`: as our settings, as needless, or as impossible here."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.config.settings import Settings

Values = dict[str, Any]

_ALWAYS_ON = "it is always on"
_FROM_TEMPLATE = "the form is read from the model's chat template"
_AUTOMATIC = "the server chooses this itself"
_LOGS = "requests are logged with log_format json, and never with their text"
NEEDLESS = {
    **dict.fromkeys(
        [
            "enable_prefix_caching", "enable_chunked_prefill", "enable_auto_tool_choice", "async_scheduling",
            "enable_request_id_headers", "enable_prompt_tokens_details", "enable_ssl_refresh",
        ],
        _ALWAYS_ON,
    ),
    **dict.fromkeys(["tool_call_parser", "reasoning_parser", "chat_template_content_format"], _FROM_TEMPLATE),
    **dict.fromkeys(
        [
            "block_size", "distributed_executor_backend", "disable_custom_all_reduce", "enforce_eager",
            "compilation_config", "guided_decoding_backend", "structured_outputs_config", "tokenizer_mode",
            "num_scheduler_steps", "max_seq_len_to_capture", "disable_frontend_multiprocessing", "device",
        ],
        _AUTOMATIC,
    ),
    **dict.fromkeys(
        [
            "enable_log_requests", "no_enable_log_requests", "disable_log_requests", "disable_log_stats",
            "disable_uvicorn_access_log", "uvicorn_log_level", "max_log_len",
        ],
        _LOGS,
    ),
    **dict.fromkeys(["enable_lora", "max_lora_rank", "max_cpu_loras"], "adapters of any rank need no switch"),
    "trust_remote_code": "a checkpoint's own code is never run",
    "swap_space": "a preempted sequence is recomputed",
    "scheduling_policy": "a request's priority always applies",
    "max_logprobs": "a request may ask for 20",
    "seed": "each request takes its own seed",
    "disable_fastapi_docs": "there are no such pages",
}  # fmt: skip
_INSTEAD = {
    "pipeline_parallel_size": "use --tensor-parallel-size within a node, and replicas across nodes",
    "enable_expert_parallel": "use --tensor-parallel-size, which divides the experts too",
    "cpu_offload_gb": "use --precision int8 or int4 to fit the model",
    "download_dir": "set HF_HOME",
    "hf_token": "set HF_TOKEN",
    "tokenizer": "put the tokenizer's files in the model's folder",
    "hf_overrides": "edit config.json in a copy of the model",
    "rope_scaling": "edit config.json in a copy of the model",
    "no_enable_prefix_caching": "tenants never share the cache, and a request's cache_salt divides it further",
    "no_enable_chunked_prefill": "raise --chunk-size",
    "limit_mm_per_prompt": "leave it out, since the models read only text",
    "kv_transfer_config": "leave it out, since each replica does its own prefill",
    "task": "leave it out; /v1/decisions classifies, and there are no embeddings",
    "runner": "leave it out; /v1/decisions classifies, and there are no embeddings",
    "middleware": "put a proxy in front, or use content_filter's hook",
    "logits_processors": "send logit_bias or allowed_token_ids in requests",
    "uds": "use --host and --port",
    "api_server_count": "set gateways",
}
SWITCHES = {
    *(name for name in (*NEEDLESS, *_INSTEAD) if name.startswith(("enable_", "disable_", "no_"))),
    "async_scheduling", "enforce_eager", "trust_remote_code",
}  # fmt: skip
"""The flags that take no value."""
SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
}
_RENAMED = {
    "max_num_seqs": "max_sequences",
    "max_num_batched_tokens": "chunk_size",
    "max_loras": "max_adapters",
    "otlp_traces_endpoint": "otlp_endpoint",
    "shutdown_timeout": "drain_seconds",
}
_READ_FROM_CHECKPOINT = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors")


class _Impossible(Exception):
    """Its message says what to do instead."""


@dataclass
class Translation:
    settings: Values = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def translate(given: Mapping[str, Any], spelt: Callable[[str], str]) -> Translation:
    """Our own names pass through. Raises one error that lists all that cannot be honoured, as `spelt`."""
    result, refusals = Translation(), []
    for name, value in given.items():
        try:
            settings, note = _translated(name, value)
            if twice := sorted(settings.keys() & result.settings.keys()):
                raise _Impossible(f"it sets {twice[0]} a second time; give only one")
        except _Impossible as instead:
            refusals.append(f"{spelt(name)}: {instead}")
            continue
        result.settings |= settings
        result.notes += [f"{spelt(name)}: {note}"] * bool(note)
    if refusals:
        raise MercuryError(
            "\n  ".join(["these cannot be used:", *refusals]) if refusals[1:] else refusals[0]
        )
    return result


def _translated(name: str, value: Any) -> tuple[Values, str]:
    """Returns the settings that one option stands for, and any note about it."""
    match name, value:
        case "pipeline_parallel_size", 1 | "1":
            return {}, ""
        case "enable_prefix_caching", False:
            raise _Impossible(_INSTEAD["no_enable_prefix_caching"])
        case "data_parallel_size", count:
            return {"min_replicas": count, "max_replicas": count}, ""
        case "dtype", "auto":
            return {}, ""
        case "dtype", "float32" | "float":
            return {"precision": "fp32"}, ""
        case "dtype", "bfloat16" | "float16" | "half":
            return (
                {},
                "a GPU computes in bf16 by default, and a CPU in int8; --precision changes that",
            )
        case "quantization", "fp8":
            return {"precision": "fp8"}, ""
        case "quantization", kind if kind in _READ_FROM_CHECKPOINT:
            return {}, "not needed, as it is read from the checkpoint"
        case "dtype" | "quantization", _:
            raise _Impossible("use --precision, which is fp32, bf16, fp8, int8 or int4")
        case "kv_cache_dtype", str(kind) if kind.startswith("fp8"):
            return {"kv_cache_dtype": "int8"}, "the 8-bit KV cache here is int8"
        case "load_format", "safetensors":
            return {}, ""
        case "generation_config", "vllm":
            return {"generation_config": "none"}, ""
        case "override_generation_config", _:
            values = _parsed(value, dict)
            return {"sampling_defaults": {k.replace("_new", ""): v for k, v in values.items()}}, ""
        case "allowed_origins", _:
            return {"cors_origins": _parsed(value, list)}, ""
        case "lora_modules", _:
            return {
                "adapters": dict(map(_adapter, value if isinstance(value, list) else [value]))
            }, ""
        case "speculative_config", _:
            return _speculation(_parsed(value, dict))
        case "served_model_name" | "api_key", [only]:
            return {name: only}, ""
        case "served_model_name", list():
            raise _Impossible(
                "give one name; `models` in a config file serves a model under several"
            )
        case "api_key", list():
            raise _Impossible(
                "give one key, or list several under `keys`; `mercury key` makes them"
            )
    if name in NEEDLESS:
        return {}, f"not needed, as {NEEDLESS[name]}"
    if name in _RENAMED or name in Settings.model_fields:
        return {_RENAMED.get(name, name): value}, ""
    close = get_close_matches(name, [*Settings.model_fields, *_RENAMED], n=1, cutoff=0.75)
    guess = f"did you mean {close[0]}?" if close else "docs/configuration.md lists them"
    raise _Impossible(_INSTEAD.get(name, f"unknown setting; {guess}"))


def _parsed(value: Any, kind: type) -> Any:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, kind):
        raise _Impossible(f"give a JSON {'object' if kind is dict else 'list'}")
    return parsed


def _adapter(entry: Any) -> tuple[str, str]:
    if isinstance(entry, str) and not entry.startswith("{"):
        name, _, path = entry.partition("=")
    else:
        name, path = (_parsed(entry, dict).get(key) for key in ("name", "path"))
    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        raise _Impossible("give each adapter as NAME=FOLDER")
    return name, path


def _speculation(config: Values) -> tuple[Values, str]:
    method = config.get("method")
    if method in ("ngram", "suffix"):
        return {}, "not needed, as drafts from earlier text are always on"
    if method in (None, "draft_model", "dflash", "dspark") and config.get("model"):
        return {"draft_model": config["model"]}, "the number of draft tokens is chosen at each step"
    raise _Impossible(
        "give --draft-model a DFlash or DSpark drafter, or a small model of the same family"
    )
