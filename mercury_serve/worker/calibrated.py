"""int4 and fp8 need calibration. For a checkpoint that has had none, it is done once, into the cache."""

import shutil
from pathlib import Path

from filelock import FileLock

from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.backends.choose import needs_calibration
from mercury_engines.checksums import is_intact, note_rebuild, write_checksums
from mercury_engines.models.model import Model
from mercury_engines.models.source import QUANTISATION_VERSION, locate
from mercury_engines.progress import Progress
from mercury_serve.config import Settings
from mercury_serve.text.calibration_prompts import USUAL_PROMPTS, calibration_prompts
from mercury_serve.text.model_text import ModelText

_CHECKSUMS = "checksums.json"
_FOR_CALIBRATION = {"method", "mask_token_id", "threads", "cache_dir", "gpu_memory_utilization"}


def calibrated_folder(settings: Settings, model: Model) -> Path | None:
    """None if the model can be loaded as it is."""
    if not needs_calibration(model.source, settings.precision):
        return None
    name = f"{model.fingerprint}-{settings.precision}-v{QUANTISATION_VERSION}"
    return cache_root(settings.cache_dir) / "quantised" / name


def calibrated(settings: Settings, model: Model, progress: Progress) -> Model:
    folder = calibrated_folder(settings, model)
    if folder is None:
        return model
    if not _is_usable(folder):
        from mercury_engines.optimize.job import Goal, optimize

        text, goal = ModelText.load(settings), Goal(precision=settings.precision)
        prompts = calibration_prompts(None, text, USUAL_PROMPTS, goal.answer_tokens)
        require_writable_cache(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_usable(folder):
                note_rebuild(folder)
                shutil.rmtree(folder, ignore_errors=True)
                options = engine_options(settings, text)
                optimize(model, prompts, folder, goal, options=options, progress=progress)
                write_checksums(folder / _CHECKSUMS, list(folder.iterdir()))
    return Model(locate(folder))


def _is_usable(folder: Path) -> bool:
    """One with no checksums is kept, since it is a stored format and takes minutes to make."""
    return is_intact(folder / _CHECKSUMS) if (folder / _CHECKSUMS).exists() else folder.exists()


def engine_options(settings: Settings, text: ModelText) -> dict[str, object]:
    """For the engines that a calibration loads."""
    stops = {"stop_token_ids": text.limits.stop_token_ids}
    return settings.model_dump(include=_FOR_CALIBRATION) | stops
