"""The document at /openapi.json."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from mercury_serve import __version__
from mercury_serve.protocol.body import Body

_ERROR = {"description": "`error`, with `message`, `type`, `param` and `code`"}
_STATUSES = {"200": {"description": "See docs/api.md"}, "4XX": _ERROR, "503": _ERROR}


def describe(app: FastAPI, bodies: Mapping[str, type[Body]]) -> dict[str, Any]:
    """Builds the OpenAPI document. Routes parse their own bodies, so `bodies` gives each POST route's type."""
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths = app.openapi()["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            operation["responses"] = _STATUSES
            if path in bodies and method == "post":
                content = {"application/json": {"schema": references[bodies[path], "validation"]}}
                operation["requestBody"] = {"required": True, "content": content}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Mercury Serve", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}, {}],
    }
