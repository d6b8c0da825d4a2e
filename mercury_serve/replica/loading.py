"""Loads an engine from the settings."""

from dataclasses import replace
from typing import Any

import torch

from mercury_engines import Engine, MercuryError, devices
from mercury_engines.backends.registry import BACKENDS
from mercury_engines.load_plan import LoadPlan
from mercury_engines.machine import usable_cores
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.options import EngineOptions
from mercury_engines.prepare import calibration
from mercury_engines.progress import Progress, silent
from mercury_serve.config import Settings
from mercury_serve.replica.async_engine import AsyncEngine
from mercury_serve.replica.profile import profile_of
from mercury_serve.text.datasets import calibration_prompts
from mercury_serve.text.defaults import require_suitable_cache
from mercury_serve.text.model_text import ModelText


def engine_options(settings: Settings, text: ModelText | None = None) -> EngineOptions:
    """With `text`, answers also stop at the tokenizer's end of text."""
    options = EngineOptions(**settings.engine_options())
    return replace(options, stop_token_ids=text.limits.stop_token_ids) if text else options


def plan_for(
    settings: Settings,
    source: ModelSource,
    draft: ModelSource | None,
    text: ModelText | None = None,
) -> LoadPlan:
    plan = LoadPlan(source, engine_options(settings, text), settings.method, draft)
    require_suitable_cache(settings, plan.options.method)
    return plan


def calibration_text(settings: Settings) -> calibration.ReadText:
    def read(count: int, answer_tokens: int) -> calibration.CalibrationText:
        text = ModelText.load(settings)
        prompts = calibration_prompts(None, text, count, answer_tokens)
        return calibration.CalibrationText(prompts, text.limits.stop_token_ids)

    return read


def calibration_options(settings: Settings, text: ModelText) -> dict[str, Any]:
    return calibration.calibration_options(engine_options(settings, text), settings.method)


def plan_to_serve(settings: Settings, text: ModelText, progress: Progress = silent) -> LoadPlan:
    plan = plan_for(settings, text.source, settings.draft_source(), text)
    return calibration.weights_to_run(plan, calibration_text(settings), progress)


def load_engine(settings: Settings, text: ModelText, progress: Progress = silent) -> Engine:
    if settings.require_gpu and not devices.visible_gpus():
        raise MercuryError(
            "this replica was given a GPU, but torch sees none. Check that this is a CUDA build of torch, "
            "that the driver's libraries are on LD_LIBRARY_PATH, and that the pod has NVIDIA's "
            "runtimeClassName if the node needs one. To serve on the CPU, set require_gpu to false"
        )
    engine = Engine(plan_to_serve(settings, text, progress), progress)
    # Unless torch runs the model on a CPU, it only samples. It then gets one thread, as idle ones would spin.
    share = (settings.threads or usable_cores()) // settings.tensor_parallel_size
    uses_torch_threads = BACKENDS[engine.backend].uses_torch_threads and not engine.choice.gpus
    torch.set_num_threads(max(1, share) if uses_torch_threads else 1)
    return engine


def start_async_engine(
    engine: Engine, settings: Settings, text: ModelText, name: str = "local"
) -> AsyncEngine:
    return AsyncEngine(
        engine.loop,
        text.tokenizer,
        profile_of(engine, settings),
        name=name,
        max_requests=settings.max_sequences + settings.max_queue,
        stall_seconds=settings.stall_seconds,
    )
