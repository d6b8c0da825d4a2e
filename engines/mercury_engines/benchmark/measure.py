"""The benchmark's measurements. Each one synchronises the device before reading the clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mercury_engines.backends.memory import dtype_of, weight_bytes
from mercury_engines.engine import Engine, Result
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.sampling import Sampling
from mercury_engines.state.request import EngineRequest

_WARM_RUNS, _TIMED_RUNS, _RUN_STEPS = 2, 3, 8
_COPY_BYTES = {"cuda": 2**30, "cpu": 2**28}  # Far larger than any hardware cache.


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def bandwidth(device: torch.device) -> float:
    """Returns the memory bandwidth in bytes read and written per second, from the fastest of five copies."""
    source = torch.ones(_COPY_BYTES[device.type] // 4, device=device)
    target = torch.zeros_like(source)
    fastest = min(seconds_of(lambda: target.copy_(source), device) for _ in range(5))
    return 2 * source.nbytes / fastest


def random_prompts(batch: int, length: int, vocab_size: int) -> list[list[int]]:
    """Returns new prompts on every call, so that none hits the prefix cache. They avoid id 0, the mask."""
    ids: list[list[int]] = torch.randint(1, vocab_size, (batch, length)).tolist()
    return ids


def step_seconds(
    engine: Engine, prompts: Sequence[list[int]], sampling: Sampling, device: torch.device
) -> float:
    """Returns the time in which every sequence advances once after prefill, including sampling and Python.

    That may take two calls of the loop, which overlap, so the device is waited for only after a run of steps.
    """
    loop = engine.loop
    for index, prompt in enumerate(prompts):
        loop.add(EngineRequest(str(index), prompt, sampling))
    decoding: set[str] = set()
    while loop.busy and len(decoding) < len(prompts):
        decoding |= {output.request_id for output in loop.step() if output.steps_by_quality}
    advances: list[int] = []

    def run() -> None:
        advances.append(0)
        while loop.busy and advances[-1] < _RUN_STEPS * len(prompts):
            advances[-1] += len(loop.step())

    times = [seconds_of(run, device) for _ in range(_WARM_RUNS + _TIMED_RUNS)]
    if None in [loop.abort(str(index)) for index in range(len(prompts))]:
        raise MercuryError("a sequence ended while its steps were being timed")
    steps = [seconds * len(prompts) / count for seconds, count in zip(times, advances, strict=True)]
    return statistics.median(steps[_WARM_RUNS:])


def min_step_bytes(model: Model, engine: Engine, batch: int, width: int, context: int) -> float:
    """Returns the bytes that one step must read: each weight that it uses, once, and the KV cache.

    The number of active experts is estimated as if each position chose its experts at random.
    """
    config, total = model.config, model.count()
    unused: float = 0 if config.tied_head else model.count("embed.")
    if config.moe:
        in_experts = sum(model.count(f"layers.{i}.experts.") for i in range(config.num_layers))
        unused += in_experts * (1 - config.moe.top_k / config.moe.num_experts) ** (batch * width)
    cache = batch * context * config.cache_width * dtype_of(engine.choice).itemsize
    return weight_bytes(model, engine.choice) * (1 - unused / total) + cache


def throughput(
    engine: Engine, prompts: Sequence[list[int]], sampling: Sampling, device: torch.device
) -> float:
    """Returns the throughput of the whole batch in tokens per second, including prefill."""
    results: list[Result] = []
    seconds = seconds_of(lambda: results.extend(engine.generate(prompts, sampling)), device)
    return sum(len(result.token_ids) for result in results) / seconds


def load_baseline(config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the transformers model of the same shape, or None if transformers is not installed."""
    try:
        from transformers import AutoConfig, AutoModelForCausalLM
    except ImportError:
        return None
    with device:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype).eval()  # type: ignore[no-untyped-call, unused-ignore]


def baseline_throughput(model: Any, prompts: Sequence[list[int]], new_tokens: int) -> float:
    ids = torch.tensor(prompts, device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    options |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    seconds = seconds_of(lambda: model.generate(ids, **options), model.device)
    return len(prompts) * new_tokens / seconds
