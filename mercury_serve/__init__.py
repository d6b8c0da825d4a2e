"""Text in, text out: the Mercury Serve service.

Its public surface is the `mercury` command and the HTTP routes. Every module here is internal.
"""

import mercury_engines  # noqa: F401 (turns off ONNX Runtime's telemetry before anything imports it)

__version__ = "0.1.0"
