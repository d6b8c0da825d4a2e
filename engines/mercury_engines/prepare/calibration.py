"""Says which weights will run: the checkpoint's own, or a quantised copy that is calibrated on first use."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.backends.selection import candidates, needs_calibration
from mercury_engines.backends.tensorrt.library import DATA_CENTRE, installed
from mercury_engines.checksums import is_intact, warn_of_rebuild, write_checksums
from mercury_engines.load_plan import LoadPlan
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import QUANTISATION_VERSION, locate
from mercury_engines.models.weights.packed import GROUP, GROUP_SIZES
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress

_CHECKSUMS = "checksums.json"
_INHERITED = (
    "token_editing", "mask_token_id", "stop_token_ids", "device", "cuda_graphs", "threads", "cache_dir",
    "gpu_memory_utilization",
)  # fmt: skip


class CalibrationText(NamedTuple):
    """What a calibration needs from the side that has the tokenizer."""

    prompts: Sequence[Sequence[int]]
    stop_token_ids: Iterable[int]


ReadText = Callable[[int, int], CalibrationText]
"""Takes the number of prompts, and the tokens that each must leave for its answer."""


def weights_to_run(plan: LoadPlan, read_text: ReadText, progress: Progress) -> LoadPlan:
    """Settings that this machine cannot run are refused before any calibration."""
    if quantised_folder(plan):
        candidates(plan.options, plan.model)
    return calibrated(plan, read_text, progress)


def calibrated(plan: LoadPlan, read_text: ReadText, progress: Progress) -> LoadPlan:
    """Returns the plan for the quantised copy, if the precision needs one. A missing copy is made first."""
    folder = quantised_folder(plan)
    if folder is None:
        return plan
    if not _is_usable(folder):
        require_writable_cache(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_usable(folder):
                _calibrate(plan, folder, read_text, progress)
    return plan.with_weights(locate(folder))


def quantised_folder(plan: LoadPlan) -> Path | None:
    """Returns where the model's quantised copy is cached, or None if its precision needs no calibration."""
    model, options = plan.model, plan.options
    if not needs_calibration(model.source, options.precision):
        return None
    group = "" if _group_size(options) == GROUP else f"-g{_group_size(options)}"
    name = f"{model.fingerprint}-{options.precision}{group}-v{QUANTISATION_VERSION}"
    return cache_root(options.cache_dir) / "quantised" / name


def calibration_options(options: EngineOptions, method: str | None) -> dict[str, Any]:
    """Returns the `Engine.load` keywords for the engines that a calibration loads."""
    return {name: getattr(options, name) for name in _INHERITED} | {"method": method}


def _calibrate(plan: LoadPlan, folder: Path, read_text: ReadText, progress: Progress) -> None:
    from mercury_engines.optimize.job import QuantTarget, default_prompt_count, optimize

    model, options = Model(replace(plan.model.source, dflash_folder=None)), plan.options
    target = QuantTarget(precision=options.precision, group_size=_group_size(options))
    prompts, stops = read_text(default_prompt_count(model, options.device), target.answer_tokens)
    keywords = calibration_options(replace(options, stop_token_ids=stops), plan.asked_method)
    warn_of_rebuild(folder)
    shutil.rmtree(folder, ignore_errors=True)
    optimize(model, prompts, folder, target, options=keywords, progress=progress)
    write_checksums(folder / _CHECKSUMS, list(folder.iterdir()))


def _group_size(options: EngineOptions) -> int:
    is_compiled = options.backend == "tensorrt" and DATA_CENTRE in installed()
    return GROUP_SIZES[1] if is_compiled and options.precision == "int4" else GROUP


def _is_usable(folder: Path) -> bool:
    """A folder without checksums is kept, because it is a stored format and takes minutes to make again."""
    return is_intact(folder / _CHECKSUMS) if (folder / _CHECKSUMS).exists() else folder.exists()
