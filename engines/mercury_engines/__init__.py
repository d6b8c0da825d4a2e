"""The inference engine under Mercury Serve. It takes token ids and returns token ids.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime sends telemetry unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.sampling import Sampling

if TYPE_CHECKING:
    from mercury_engines.engine import Engine, Result

__all__ = ["Engine", "MercuryError", "RequestError", "Result", "Sampling"]


def __getattr__(name: str) -> Any:
    # These are imported on first use, so that gateways and controllers do not have to load torch.
    if name in ("Engine", "Result"):
        from mercury_engines import engine

        return getattr(engine, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
