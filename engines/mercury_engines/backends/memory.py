"""Shares memory among the weights, one step's work and the paged cache."""

from typing import cast

import torch

from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.cuda.packing import MOST_CAPTURED_ROWS, bucket
from mercury_engines.backends.registry import BACKENDS
from mercury_engines.devices import AMPERE, Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.machine import usable_memory
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions

PAGE_SIZE = 16
_FLASH_PAGE_SIZE = 256  # flash-attn takes no smaller one.
LOGIT_ROWS = 64
DEVICE_LOGIT_ROWS = 256
"""A GPU makes and samples this many rows of logits at a time."""
PASS_POSITIONS = 4096
"""On a GPU, sequences beyond this many positions wait for a later step."""
_CPU_CACHE_BYTES = 384 * 2**20
_LOGIT_COPIES = 12  # Alive at once in fp32 while top-p sorts a chunk, the sort's indices included.
_KV_COPIES = 3  # Of a pass's new keys: the fixed buffer, the caller's copy and the committed rows.
_LAYER_COPIES = 6  # Of a layer's widest activation.


def float_type(precision: str, on_gpu: bool) -> torch.dtype:
    """Of activations, keys and values. Packed weights leave it to the device."""
    return (
        torch.bfloat16 if precision == "bf16" or (on_gpu and precision != "fp32") else torch.float32
    )


def dtype_of(choice: BackendChoice) -> torch.dtype:
    if name := BACKENDS[choice.backend].kv_dtype:
        return cast(torch.dtype, getattr(torch, name))
    return float_type(choice.precision, any(gpu.capability >= AMPERE for gpu in choice.gpus[:1]))


def page_size(choice: BackendChoice) -> int:
    return _FLASH_PAGE_SIZE if choice.kernels == "flash-attn" else PAGE_SIZE


def holds_scores(choice: BackendChoice) -> bool:
    """Whether its attention needs memory for every pair of a query and a key."""
    return BACKENDS[choice.backend].holds_scores or choice.kernels == "plain"


def weight_bytes(model: Model, choice: BackendChoice) -> int:
    return model.nbytes(choice.precision, dtype_of(choice).itemsize)


def step_bytes(model: Model, choice: BackendChoice, options: EngineOptions) -> int:
    """An estimate of what the largest step needs besides the weights and the cache."""
    config, moe = model.config, model.config.moe
    positions = max(PASS_POSITIONS, options.context if options.method == "masked" else 0)
    widest = max(
        2 * config.mlp_size, moe.top_k * max(config.hidden_size, 2 * moe.expert_size) if moe else 0
    )
    per_position = _KV_COPIES * config.cache_width + _LAYER_COPIES * widest
    # CUDA graphs keep the activations of their largest pass in a pool of their own.
    rows = bucket(positions + options.prefill_tokens(choice.kernels)) + MOST_CAPTURED_ROWS
    activations = rows * per_position * dtype_of(choice).itemsize
    return activations + _LOGIT_COPIES * DEVICE_LOGIT_ROWS * config.vocab_size * 4


def cpu_cache_tokens(model: Model, choice: BackendChoice, options: EngineOptions) -> int:
    """One whole context at least, and never more than the batch could use.

    A model that does not fit is refused here, rather than killed while it loads.
    """
    affordable = _CPU_CACHE_BYTES // token_bytes(model, choice, options)
    tokens = options.kv_cache_tokens or max(
        options.context, min(affordable, options.context * options.max_sequences)
    )
    weights, cache = weight_bytes(model, choice), tokens * token_bytes(model, choice, options)
    if not choice.gpus and weights + cache > (memory := usable_memory()):
        smaller = "precision int8" if choice.precision in ("fp32", "bf16") else "a smaller model"
        way_out = (
            "lower max_model_len or kv_cache_tokens"
            if weights < memory
            else f"use {smaller} or a larger machine"
        )
        raise MercuryError(
            f"the model needs {weights / 1e9:.1f} GB in {choice.precision} and its cache {cache / 1e9:.1f} GB, "
            f"but this machine has {memory / 1e9:.1f} GB; {way_out}"
        )
    return tokens


def gpu_cache_tokens(
    model: Model, choice: BackendChoice, options: EngineOptions, free: int, taken: int = 0
) -> int:
    """What is left of `free` bytes. `taken` is the weights' real size, if they are loaded already."""
    weights, step = taken or weight_bytes(model, choice), step_bytes(model, choice, options)
    usable, per_token = (
        int(free * options.gpu_memory_utilization),
        token_bytes(model, choice, options),
    )
    affordable = (usable - weights - step) // per_token
    least = options.kv_cache_tokens or options.context
    if affordable < least:
        way_out = (
            "lower max_model_len or kv_cache_tokens"
            if affordable > 0
            else "raise tensor_parallel_size or use a larger GPU"
        )
        raise MercuryError(
            f"too little GPU memory: the weights need {weights / 1e9:.1f} GB, a step {step / 1e9:.1f} GB "
            f"and {least} cached tokens {least * per_token / 1e9:.1f} GB, but {usable / 1e9:.1f} GB is "
            f"usable of {free / 1e9:.1f} GB free; {way_out}"
        )
    return options.kv_cache_tokens or min(
        affordable, (options.context + page_size(choice)) * options.max_sequences
    )


def affordable_pages(
    model: Model, choice: BackendChoice, options: EngineOptions, gpu: Gpu | None = None
) -> int:
    tokens = (
        gpu_cache_tokens(model, choice, options, gpu.free_bytes())
        if gpu
        else cpu_cache_tokens(model, choice, options)
    )
    return pages_for(tokens, choice)


def pages_for(tokens: int, choice: BackendChoice) -> int:
    """With page 0, which is never handed out."""
    return 1 + -(-tokens // page_size(choice))


def token_bytes(model: Model, choice: BackendChoice, options: EngineOptions) -> int:
    """In the cache."""
    if options.variant.int8_cache:
        return 2 * sum(heads * (size + 2) for heads, size in model.config.layer_heads)
    return model.config.cache_width * dtype_of(choice).itemsize
