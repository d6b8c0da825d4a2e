"""Text in, text out: the Mercury Serve service.

Its public surface is the `mercury` command, the HTTP routes and `__all__`. Every module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import mercury_engines  # noqa: F401 (turns off ONNX Runtime's telemetry before anything imports it)

if TYPE_CHECKING:
    from mercury_serve.offline.llm import LLM, SamplingParams
    from mercury_serve.offline.stage import GenerationStage

__all__ = ["LLM", "GenerationStage", "SamplingParams"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """Imports the library on first use, so that a gateway does not load Arrow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "stage" if name == "GenerationStage" else "llm"
    return getattr(import_module(f"mercury_serve.offline.{module}"), name)
