"""Which models and settings the native kernels can run."""

from mercury_engines.backends.native.library import load_kernels
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions

_HEAD_SIZES = range(16, 257, 16)


def obstacle(setup: EngineOptions, model: Model | None) -> str | None:
    """Why they cannot, if so. The first call compiles them, since only that shows that it can be done."""
    if setup.has_adapters:
        return "it cannot mix adapters"
    if setup.variant.int8_cache:
        return "it does not read an int8 cache"
    if model:
        config, (kind, *others) = model.config, model.config.attention_kinds
        if model.source.quantised:
            return "it does not read weights that `mercury optimize` wrote"
        if config.moe or config.family.gemma or config.logit_cap:
            return "it runs neither experts nor Gemma's layers"
        if others or kind.window or kind.head_size not in _HEAD_SIZES:
            return "it does not take this model's head size or sliding window"
    try:
        load_kernels(setup.cache_dir)
    except MercuryError as error:
        return str(error)
    return None
