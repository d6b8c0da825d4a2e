"""The timings. Each waits for the device before it reads the clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mercury_engines.backends.memory import dtype_of, weight_bytes
from mercury_engines.engine import Engine
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.sampling import Sampling
from mercury_engines.state.request import EngineRequest

_WARM_STEPS, _TIMED_STEPS = 4, 12
_COPY_BYTES = {"cuda": 2**30, "cpu": 2**28}  # Far beyond any cache.


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, at the best of several copies."""
    source = torch.ones(_COPY_BYTES[device.type] // 4, device=device)
    target = torch.zeros_like(source)
    return (
        2 * source.nbytes / min(seconds_of(lambda: target.copy_(source), device) for _ in range(5))
    )


def prompts(batch: int, length: int, vocab_size: int) -> list[list[int]]:
    """New on every call, so that none is in the prefix cache. Id 0 is the mask."""
    ids: list[list[int]] = torch.randint(1, vocab_size, (batch, length)).tolist()
    return ids


def step_seconds(
    engine: Engine, given: Sequence[list[int]], sampling: Sampling, device: torch.device
) -> float:
    """The median whole step, sampling and Python included, once every prompt has been read."""
    loop = engine.loop
    for index, prompt in enumerate(given):
        loop.add(EngineRequest(str(index), prompt, sampling))
    stepping: set[str] = set()
    while loop.busy and len(stepping) < len(given):
        stepping |= {update.request_id for update in loop.step() if update.steps_by_quality}
    times = [seconds_of(loop.step, device) for _ in range(_WARM_STEPS + _TIMED_STEPS)]
    if None in [loop.abort(str(index)) for index in range(len(given))]:
        raise MercuryError("a sequence ended while its steps were being timed")
    return statistics.median(times[_WARM_STEPS:])


def least_bytes(model: Model, engine: Engine, batch: int, width: int, context: int) -> float:
    """What one step must read: each weight that it uses, once, and the cached keys and values.

    The experts in use are estimated, as if each position chose its own at random.
    """
    config, total = model.config, model.count()
    unread: float = 0 if config.tied_head else model.count("embed.")
    if config.moe:
        in_experts = sum(model.count(f"layers.{i}.experts.") for i in range(config.num_layers))
        unread += in_experts * (1 - config.moe.top_k / config.moe.num_experts) ** (batch * width)
    cache = batch * context * config.cache_width * dtype_of(engine.choice).itemsize
    return weight_bytes(model, engine.choice) * (1 - unread / total) + cache


def generation(
    engine: Engine, given: Sequence[list[int]], sampling: Sampling, device: torch.device
) -> float:
    """Tokens a second over the whole batch, prefill included."""
    tokens: list[int] = []
    seconds = seconds_of(
        lambda: tokens.extend(len(r.token_ids) for r in engine.generate(given, sampling)), device
    )
    return sum(tokens) / seconds


def load_peer(config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    """transformers' model of the same shape, or None where transformers is not installed."""
    try:
        from transformers import AutoConfig, AutoModelForCausalLM
    except ImportError:
        return None
    with device:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype).eval()  # type: ignore[no-untyped-call, unused-ignore]


def peer_generation(peer: Any, given: Sequence[list[int]], new_tokens: int) -> float:
    ids = torch.tensor(given, device=peer.device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    seconds = seconds_of(
        lambda: peer.generate(ids, min_new_tokens=new_tokens, max_new_tokens=new_tokens, **options),
        peer.device,
    )
    return len(given) * new_tokens / seconds
