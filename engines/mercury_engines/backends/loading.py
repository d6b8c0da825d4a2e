"""Opens the best back end that loads and gives the reference outputs."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from mercury_engines.backends import memory
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import Opened
from mercury_engines.backends.registry import loader_of
from mercury_engines.backends.selection import candidates, needs_calibration
from mercury_engines.backends.self_check import Reference
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress

logger = logging.getLogger(__name__)
T = TypeVar("T")


def open_backend(
    model: Model, options: EngineOptions, self_check: bool | None, progress: Progress
) -> Opened:
    """`self_check` defaults to true on a GPU."""
    choices = _ready(model, options, progress)  # So a refusal comes before the slow reference.
    checks = bool(choices[-1].gpus) if self_check is None else self_check
    reference = Reference(model, choices[-1], progress) if checks else None
    return _first_success(choices, lambda each: _checked(model, each, options, reference, progress))


def make_ready(model: Model, options: EngineOptions, progress: Progress) -> BackendChoice:
    """Refuses or builds what can be without a GPU, whose memory is left to whoever will use it."""
    return _ready(model, options, progress)[0]


def _ready(model: Model, options: EngineOptions, progress: Progress) -> list[BackendChoice]:
    """The first candidate whose build succeeds, and its fallbacks."""
    choices = _possible(model, options)
    untried = list(choices)

    def built(choice: BackendChoice) -> BackendChoice:
        untried.pop(0)
        if not choice.gpus:
            loader_of(choice.backend).build(model, choice, options, progress)
        return choice

    first = _first_success(choices, built)
    return [first, *untried]


def _possible(model: Model, options: EngineOptions) -> list[BackendChoice]:
    """The candidates, unless the model is at fault in a way that no fallback would mend."""
    first, *fallbacks = candidates(options, model)
    if needs_calibration(model.source, first.precision):
        raise MercuryError(
            f"{first.precision} needs calibration; load the folder that "
            f"`mercury optimize --precision {first.precision}` writes"
        )
    if not first.gpus:
        memory.cpu_cache_tokens(model, first, options)
    return [first, *fallbacks]


def _first_success(choices: Sequence[BackendChoice], attempt: Callable[[BackendChoice], T]) -> T:
    *hopefuls, last = choices
    failures = ""
    for choice in hopefuls:
        try:
            return attempt(replace(choice, reason=choice.reason + failures))
        except Exception as error:  # A compiler, a driver or a kernel may raise anything.
            logger.warning("Falling back from %s: %s", choice, error)
            failures += f"; not {choice}, because {error}"
        gc.collect()  # The next needs its memory.
    return attempt(replace(last, reason=last.reason + failures))


def _checked(
    model: Model,
    choice: BackendChoice,
    options: EngineOptions,
    reference: Reference | None,
    progress: Progress,
) -> Opened:
    opened = loader_of(choice.backend).open(model, choice, options, progress)
    try:
        if reference:
            reference.compare(opened.backend, choice)
    except BaseException:
        opened.backend.close()
        raise
    return opened
