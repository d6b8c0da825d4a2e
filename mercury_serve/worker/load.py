"""From settings to a running worker."""

import torch

from mercury_engines import Engine
from mercury_engines.machine import usable_cores
from mercury_engines.progress import Progress, silent
from mercury_serve.config import Settings
from mercury_serve.text.model_text import ModelText
from mercury_serve.worker.prepare import model_for
from mercury_serve.worker.profile import profile_of
from mercury_serve.worker.worker import Worker


def load_engine(settings: Settings, text: ModelText, progress: Progress = silent) -> Engine:
    engine = Engine.load(
        model_for(settings, text.source, progress),
        method=settings.method,
        mask_token_id=text.limits.mask_token_id,
        stop_token_ids=text.limits.stop_token_ids,
        max_model_len=text.limits.max_model_len,
        self_check=settings.self_check,
        adapters=settings.adapters,
        adapter_dir=settings.adapter_dir,
        max_adapters=settings.max_adapters,
        progress=progress,
        **settings.backend_options(),
    )
    # Unless torch runs the model on a CPU it only samples, and its idle threads would spin.
    share = (settings.threads or usable_cores()) // settings.tensor_parallel_size
    torch.set_num_threads(1 if engine.backend != "torch" or engine.choice.gpus else max(1, share))
    return engine


def start_worker(
    engine: Engine, settings: Settings, text: ModelText, name: str = "local"
) -> Worker:
    return Worker(
        engine.loop,
        text.tokenizer,
        profile_of(engine, settings),
        name=name,
        max_requests=settings.max_sequences + settings.max_queue,
        stall_seconds=settings.stall_seconds,
    )
