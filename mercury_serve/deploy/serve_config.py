"""The `import_path` of a Ray Serve config: `mercury_serve.deploy.serve_config:build`."""

from typing import Any

import ray
from ray import serve

from mercury_engines import MercuryError
from mercury_serve.config import check_keys, validated, with_pinned_revision
from mercury_serve.deploy.application import build_application

_SURGE_PERCENT = 25
_ARGUMENTS = {"settings", "nodes", "gateway_nodes"}
_NOT_OURS = {"host", "port", "lite", "address", "ssl_certfile"}


def build(args: dict[str, Any]) -> serve.Application:
    """Takes the arguments in docs/operations.md. If this raises, Serve keeps what it was running."""
    if unknown := sorted(args.keys() - _ARGUMENTS):
        raise MercuryError(f"unknown argument {unknown[0]!r}; settings go under `settings`")
    values = {name.replace("-", "_"): value for name, value in (args.get("settings") or {}).items()}
    if wrong := sorted(values.keys() & _NOT_OURS):
        raise MercuryError(f"{wrong[0]} has no place in a Serve config; see its http_options")
    if "api_key" in values:  # Ray's dashboard shows the config to whoever may look.
        raise MercuryError("a Serve config is no place for api_key; use keys or keys_file")
    if "metrics_key" in values:
        raise MercuryError("a Serve config is no place for metrics_key; set MERCURY_METRICS_KEY")
    models = validated(values).each_model()
    check_keys(models)
    nodes = args.get("nodes") or [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return build_application(
        list(map(with_pinned_revision, models)),
        nodes,
        from_serve_config=True,
        on_gateway_nodes=bool(args.get("gateway_nodes")),
        surge_percent=_SURGE_PERCENT,
    )
