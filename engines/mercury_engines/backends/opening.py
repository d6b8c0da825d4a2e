"""Opens the best back end that loads and passes the self-check, falling back to the next if one fails."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from mercury_engines.backends import memory
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import OpenedBackend, loader_of
from mercury_engines.backends.selection import candidates, needs_calibration
from mercury_engines.backends.self_check import Reference
from mercury_engines.backends.timing import fastest_first
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress

logger = logging.getLogger(__name__)
T = TypeVar("T")


def open_backend(model: Model, options: EngineOptions, progress: Progress) -> OpenedBackend:
    choices = _built_choices(model, options, progress)  # Refusals precede the slow reference.
    choices = fastest_first(model, choices, options, progress)
    should_check = bool(choices[-1].gpus) if options.self_check is None else options.self_check
    reference = Reference(model, choices[-1], progress) if should_check else None

    def open_checked(choice: BackendChoice) -> OpenedBackend:
        opened = loader_of(choice.backend).open(model, choice, options, progress)
        try:
            if reference:
                reference.compare(opened.backend, choice)
        except BaseException:
            opened.backend.close()
            raise
        return opened

    return _first_success(choices, open_checked)


def prepare_backend(model: Model, options: EngineOptions, progress: Progress) -> BackendChoice:
    """Does the checks and builds that need no GPU, leaving its memory to the process that will serve."""
    return _built_choices(model, options, progress)[0]


def _built_choices(model: Model, options: EngineOptions, progress: Progress) -> list[BackendChoice]:
    """Returns the first candidate whose build succeeds, followed by its fallbacks."""
    untried = candidates(options, model)
    best = untried[0]
    # No fallback would solve these two problems.
    if needs_calibration(model.source, best.precision):
        raise MercuryError(
            f"{best.precision} needs calibration; load the folder that "
            f"`mercury optimize --precision {best.precision}` writes"
        )
    if not best.gpus:
        memory.cpu_cache_tokens(model, best, options)

    def build(choice: BackendChoice) -> list[BackendChoice]:
        untried.pop(0)
        if not choice.gpus:
            loader_of(choice.backend).build(model, choice, options, progress)
        return [choice, *untried]

    return _first_success(list(untried), build)


def _first_success(choices: Sequence[BackendChoice], attempt: Callable[[BackendChoice], T]) -> T:
    *preferred, last = choices
    failures = ""
    for choice in preferred:
        try:
            return attempt(replace(choice, reason=choice.reason + failures))
        except Exception as error:  # A compiler, a driver or a kernel may raise anything.
            logger.warning("Falling back from %s: %s", choice, error)
            failures += f"; not {choice}, because {error}"
        gc.collect()  # The next candidate needs the memory that this one took.
    return attempt(replace(last, reason=last.reason + failures))
