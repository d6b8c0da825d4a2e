"""The OpenAPI description. Routes read their own bodies, so FastAPI cannot see the types."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from mercury_serve import __version__
from mercury_serve.protocol.body import Body

_ERROR = {"description": "`error`, with `message`, `type`, `param` and `code`"}


def describe(app: FastAPI, bodies: Mapping[str, type[Body]]) -> dict[str, Any]:
    """`bodies` has the type that each POST route reads."""
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths = app.openapi()["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            operation["responses"] = {
                "200": {"description": "See docs/api.md"},
                "4XX": _ERROR,
                "503": _ERROR,
            }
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
