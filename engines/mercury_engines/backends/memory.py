"""Divides memory among the weights, one step's activations and the KV cache."""

import math
from typing import cast

import torch

from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.cuda.packing import MAX_CAPTURED_ROWS, bucket
from mercury_engines.backends.registry import BACKENDS
from mercury_engines.devices import AMPERE, Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.machine import usable_memory, used_memory
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions

PAGE_SIZE = 16
_FLASH_PAGE_SIZE = 256  # flash-attn accepts no smaller page.
CPU_LOGIT_ROWS = 64
DEVICE_LOGIT_ROWS = 256
"""A GPU computes and samples this many rows of logits at a time, and a CPU at most `CPU_LOGIT_ROWS`."""
MAX_STEP_TOKENS = 4096
"""A step's token budget on a GPU. Sequences that do not fit wait for a later step."""
_SHRINK_CACHE = "lower max_model_len or kv_cache_tokens"
_ADD_GPU_MEMORY = "raise tensor_parallel_size or use a larger GPU"
_CPU_CACHE_BYTES = 384 * 2**20
# These count the copies of each tensor that a step holds at once.
_LOGIT_COPIES = 12  # A chunk of fp32 logits while top-p sorts it, counting the sort's indices.
_KV_COPIES = 3  # New keys and values: the fixed buffer, the caller's copy and the committed rows.
_LAYER_COPIES = 6  # A layer's widest activation.
_CPU_ROWS_PER_SEQUENCE = 4  # In a full batch, a CPU verifies few draft tokens.
_CPU_LOGIT_COPIES = 4
_SCORE_COPIES, _SCORED_KEYS = 3, 4096
_ADVISED_MARGIN = 1.05  # What the processes use differs a little from start to start.
_MIN_ADVISED_CONTEXT = 256


def activation_dtype(precision: str, on_gpu: bool) -> torch.dtype:
    """Returns the dtype of activations, keys and values. With quantised weights, the device decides."""
    is_bf16 = precision == "bf16" or (on_gpu and precision != "fp32")
    return torch.bfloat16 if is_bf16 else torch.float32


def dtype_of(choice: BackendChoice) -> torch.dtype:
    if name := BACKENDS[choice.backend].kv_dtype:
        return cast(torch.dtype, getattr(torch, name))
    has_bf16 = any(gpu.capability >= AMPERE for gpu in choice.gpus[:1])
    return activation_dtype(choice.precision, has_bf16)


def page_size(choice: BackendChoice) -> int:
    return _FLASH_PAGE_SIZE if choice.kernels == "flash-attn" else PAGE_SIZE


def materialises_scores(choice: BackendChoice) -> bool:
    """Returns whether attention materialises its scores, needing memory for every query-key pair."""
    return BACKENDS[choice.backend].materialises_scores or choice.kernels == "plain"


def weight_bytes(model: Model, choice: BackendChoice) -> int:
    is_multiplied_out = (choice.backend, choice.precision) == ("native", "fp8")
    precision = "bf16" if is_multiplied_out else choice.precision
    return model.nbytes(precision, dtype_of(choice).itemsize)


def step_bytes(model: Model, choice: BackendChoice, options: EngineOptions) -> int:
    """Estimates the memory that a GPU's largest step needs besides the weights and the KV cache."""
    config = model.config
    positions = max(MAX_STEP_TOKENS, options.context if options.method == "masked" else 0)
    per_position = _KV_COPIES * config.cache_width + _LAYER_COPIES * _widest_activation(model)
    # CUDA graphs keep the activations of their largest forward pass in a memory pool of their own.
    rows = bucket(positions + options.prefill_tokens(choice.kernels)) + MAX_CAPTURED_ROWS
    activations = rows * per_position * dtype_of(choice).itemsize
    return activations + _LOGIT_COPIES * DEVICE_LOGIT_ROWS * config.vocab_size * 4


def cpu_step_bytes(model: Model, choice: BackendChoice, options: EngineOptions) -> int:
    """Estimates the same for a CPU's step with a full batch and a prefill chunk, or with one whole canvas."""
    config, chunk = model.config, options.prefill_tokens(choice.kernels)
    rows = chunk + _CPU_ROWS_PER_SEQUENCE * options.max_sequences
    rows = max(rows, options.context if options.method == "masked" else 0)
    floats = rows * (config.cache_width + 2 * _widest_activation(model))
    floats += _CPU_LOGIT_COPIES * min(CPU_LOGIT_ROWS, chunk) * config.vocab_size
    if materialises_scores(choice):
        keys = min(options.context, _SCORED_KEYS)
        floats += _SCORE_COPIES * config.attention[0].num_heads * chunk * keys
    return 4 * floats


def _widest_activation(model: Model) -> int:
    config, moe = model.config, model.config.moe
    experts = moe.top_k * max(config.hidden_size, 2 * moe.expert_size) if moe else 0
    return max(2 * config.mlp_size, experts)


def cpu_cache_tokens(model: Model, choice: BackendChoice, options: EngineOptions) -> int:
    """Sizes the KV cache: by default at least one whole context, and no more than a full batch can use.

    A model that does not fit is refused here. Linux would kill it, or else keep evicting its mapped weights.
    """
    per_token = token_bytes(model, choice, options)
    least = options.kv_cache_tokens or options.context
    useful = min(_CPU_CACHE_BYTES // per_token, options.context * options.max_sequences)
    wanted = options.kv_cache_tokens or max(least, useful)
    if choice.gpus:
        return wanted
    weights, memory = weight_bytes(model, choice), usable_memory()
    rest = used_memory() + options.reserved_bytes + cpu_step_bytes(model, choice, options)
    affordable = (memory - weights - rest) // per_token
    if affordable >= least:
        return min(wanted, affordable)
    cache = least * per_token
    needed = math.ceil(10 * _ADVISED_MARGIN * (weights + cache + rest) / 2**30) / 10
    raise MercuryError(
        f"the model needs {weights / 1e9:.1f} GB in {choice.precision} and {cache / 1e9:.1f} GB for "
        f"{least} cached tokens, besides {rest / 1e9:.1f} GB for a step, any draft model and the running "
        f"processes, but this machine has {memory / 1e9:.1f} GB; "
        f"{_cpu_advice(choice, affordable)}, or give it {needed} GiB"
    )


def _cpu_advice(choice: BackendChoice, affordable: int) -> str:
    if affordable >= 2 * _MIN_ADVISED_CONTEXT:
        tokens = (affordable // _MIN_ADVISED_CONTEXT - 1) * _MIN_ADVISED_CONTEXT
        return f"{_SHRINK_CACHE} to {tokens}"
    return "use precision int8" if choice.precision in ("fp32", "bf16") else "use a smaller model"


def gpu_budget(gpu: Gpu, free: int, options: EngineOptions) -> int:
    """Returns the bytes that a model may take: a share of the GPU's whole memory, as far as that is `free`.

    The share includes what this process already holds there, such as a draft model.
    """
    share = int((gpu.total_bytes or free) * options.gpu_memory_utilization)
    held = torch.cuda.memory_reserved(gpu.device) if gpu.device.type == "cuda" else 0
    return max(0, min(free, share - held))


def gpu_cache_tokens(
    model: Model,
    choice: BackendChoice,
    options: EngineOptions,
    free: int,
    loaded: int = 0,
    gpu: Gpu | None = None,
) -> int:
    """Sizes the KV cache for a GPU that has `free` bytes. `loaded` is the weights' measured size, if known."""
    weights, step = loaded or weight_bytes(model, choice), step_bytes(model, choice, options)
    usable = gpu_budget(gpu or choice.gpus[0], free, options)
    per_token = token_bytes(model, choice, options)
    affordable = (usable - weights - step) // per_token
    least = options.kv_cache_tokens or options.context
    if affordable < least:
        advice = _SHRINK_CACHE if affordable > 0 else _ADD_GPU_MEMORY
        raise MercuryError(
            f"too little GPU memory: the weights need {weights / 1e9:.1f} GB, a step {step / 1e9:.1f} GB "
            f"and {least} cached tokens {least * per_token / 1e9:.1f} GB, but {usable / 1e9:.1f} GB is "
            f"usable of {free / 1e9:.1f} GB free, at gpu_memory_utilization "
            f"{options.gpu_memory_utilization}; {advice}"
        )
    useful = (options.context + page_size(choice)) * options.max_sequences
    return options.kv_cache_tokens or min(affordable, useful)


def affordable_pages(
    model: Model, choice: BackendChoice, options: EngineOptions, gpu: Gpu | None = None
) -> int:
    if gpu:
        tokens = gpu_cache_tokens(model, choice, options, gpu.free_bytes(), gpu=gpu)
        return pages_for(tokens, choice)
    return pages_for(cpu_cache_tokens(model, choice, options), choice)


def pages_for(tokens: int, choice: BackendChoice) -> int:
    """Counts the pages that hold `tokens`, plus page 0, which is never allocated."""
    return 1 + -(-tokens // page_size(choice))


def token_bytes(model: Model, choice: BackendChoice, options: EngineOptions) -> int:
    """Returns the size of one token in the KV cache. In int8, each head has a two-byte scale."""
    if options.variant.int8_cache:
        return 2 * sum(heads * (size + 2) for heads, size in model.config.layer_heads)
    return model.config.cache_width * dtype_of(choice).itemsize
