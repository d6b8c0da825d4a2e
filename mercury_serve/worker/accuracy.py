"""What a precision costs: the engine's predictions against fp32's, on fp32's own answers."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends import memory
from mercury_engines.models.model import Model
from mercury_engines.models.source import locate
from mercury_engines.optimize import fidelity
from mercury_engines.optimize.samples import answered
from mercury_engines.progress import Progress
from mercury_serve.config import Settings
from mercury_serve.text.model_text import ModelText
from mercury_serve.worker.calibrated import engine_options

FIGURES = ("perplexity_ratio", "top_token_agreement")


class Baseline:
    """Made before the engine under test is loaded, so that the two never need their memory at once."""

    def __init__(
        self,
        settings: Settings,
        text: ModelText,
        original: str | None,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        progress: Progress,
    ) -> None:
        model = _original_of(text, original)
        options: dict[str, Any] = engine_options(settings, text)
        if text.source.conversion:
            options["method"] = "autoregressive"
        context = max(map(len, prompts)) + (sampling.max_new_tokens or 0)
        engine = Engine.load(
            model,
            backend="torch",
            precision="fp32",
            max_model_len=context,
            progress=progress,
            **options,
        )
        self._samples = answered(
            engine, model.config, prompts, [sampling] * len(prompts), progress, "Answering in fp32"
        )
        logits = fidelity.served_logits(engine, self._samples)
        self._expected = fidelity.predictions(logits, self._samples)
        del engine
        gc.collect()

    def compare(self, engine: Engine) -> dict[str, Any]:
        logits = fidelity.served_logits(engine, self._samples)
        own = fidelity.predictions(logits, self._samples, self._expected)
        return fidelity.compare(self._expected, own, self._samples)


def sizes(engine: Engine) -> dict[str, Any]:
    """`bytes` is of the weights as they are stored, and `memory_bytes` as this back end holds them."""
    model, choice = engine.model, engine.choice
    float_bytes = None if model.source.quantised else 4 if choice.precision == "fp32" else 2
    stored = model.nbytes(choice.precision, float_bytes)
    return {
        "bytes": stored,
        "bits_per_weight": round(8 * stored / model.count(), 3),
        "memory_bytes": memory.weight_bytes(model, choice),
        "kv_bytes_per_token": engine.loop.backend.pool.page_bytes
        // engine.loop.backend.pool.page_size,
    }


def _original_of(text: ModelText, place: str | None) -> Model:
    stored = text.source.quantised
    if stored is None:
        return Model(replace(text.source, conversion=None))
    known, merged = stored.original, Path(stored.merged) if stored.merged else None
    try:
        source = locate(place or known.model, None if place else known.revision, merged=merged)
    except MercuryError as error:
        raise MercuryError(f"{error}; --original says where the unquantised model is") from error
    model = Model(replace(source, conversion=None))
    if model.base_fingerprint != known.fingerprint:
        raise MercuryError(f"{place or known.model} does not hold the weights that were quantised")
    return model
