"""From settings to a running worker."""

import torch

from mercury_engines import Engine
from mercury_engines.machine import usable_cores
from mercury_engines.progress import Progress, silent
from mercury_serve.config import Settings
from mercury_serve.control.width import WidthController
from mercury_serve.text.model_text import ModelText
from mercury_serve.worker.prepare import request_defaults
from mercury_serve.worker.profile import measure_cost
from mercury_serve.worker.worker import Worker


def load_engine(settings: Settings, text: ModelText, progress: Progress = silent) -> Engine:
    engine = Engine.load(
        text.source,
        backend=settings.backend,
        precision=settings.precision,
        method=settings.method,
        mask_token_id=text.limits.mask_token_id,
        stop_token_ids=text.limits.stop_token_ids,
        max_model_len=text.limits.max_model_len,
        kv_cache_tokens=settings.kv_cache_tokens,
        max_sequences=settings.max_sequences,
        chunk_size=settings.chunk_size,
        threads=settings.threads,
        cache_dir=settings.cache_dir,
        progress=progress,
    )
    # Beside ONNX Runtime, torch only samples, and its idle threads would spin on the working cores.
    torch.set_num_threads(
        1 if engine.backend == "onnxruntime" else settings.threads or usable_cores()
    )
    if engine.method == "verify":
        engine.loop.policy = WidthController(measure_cost(engine.loop.backend))
    return engine


def start_worker(
    engine: Engine, settings: Settings, text: ModelText, name: str = "local"
) -> Worker:
    return Worker(
        engine.loop,
        text.tokenizer.decode,
        defaults=request_defaults(settings, engine.method),
        name=name,
        max_requests=settings.max_sequences + settings.max_queue,
        stall_seconds=settings.stall_seconds,
    )
