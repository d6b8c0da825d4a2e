"""Every use of Ray's internals. Because of them, `pyproject.toml` holds Ray to one minor version."""

import json
import os
from contextvars import Context
from pathlib import Path
from typing import Any

from mercury_serve.protocol.errors import ApiError

BIND_OPTIONS = "RAY_SERVE_HAPROXY_BIND_OPTIONS"
"""A variable of our own, which holds what to add to the `bind` line of the API's port."""
_LOOPBACK = "127.0.0.1"
_NO_GATEWAY = ApiError(503, "no gateway is ready; retry", "not_ready")


def pinned_version(version: str | None) -> dict[str, Any]:
    """Returns options that pin a deployment's code. Serve has no public way to say that it is unchanged."""
    return {"version": version, "_internal": True} if version else {}


def call_detached(handle: Any, request: object) -> Any:
    """Calls a deployment outside the context of the current HTTP request.

    Serve's router identifies a call by its HTTP request. It would confuse two choices of one request (`n` > 1),
    and never route one of them.
    """
    return Context().run(handle.remote, request)


async def call_each_replica(handle: Any, method: str) -> list[Any]:
    """Returns a pending call per replica. The public `results_async` loses all results if one replica hangs."""
    return list(await handle.broadcast(method)._fetch_replica_results_async())


def run_to_end(dataset: Any) -> None:
    """Executes a Ray Data pipeline without fetching or keeping its blocks."""
    for _ in dataset.iter_internal_ref_bundles():
        pass


def patch_serve() -> None:
    """Changes what Ray Serve has no setting for. Each Ray worker process calls it as it starts."""
    _replace_error_page()
    # After HAProxy has spliced a large body, it may miss the client's leaving, and the work would go on.
    _edit_haproxy_template("option splice-request", "")
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0":  # A private, one-machine Ray.
        _listen_on_loopback()
    if options := os.environ.get(BIND_OPTIONS):
        # This turns on TLS. Serve's own `ssl_certfile` does not reach HAProxy.
        line = "bind {{ config.frontend_host }}:{{ config.frontend_port }}"
        has_tls = _edit_haproxy_template(line, f"{line} {options}")
        assert has_tls, "this version of Ray would serve without TLS"


def _edit_haproxy_template(old: str, new: str) -> bool:
    """Returns whether the template had `old`."""
    from ray.serve._private import haproxy

    proxy: Any = haproxy
    template = proxy.HAPROXY_CONFIG_TEMPLATE
    proxy.HAPROXY_CONFIG_TEMPLATE = template.replace(old, new)
    return old in template


def _replace_error_page() -> None:
    """Makes HAProxy send the API's JSON 503 when it loses a gateway, instead of a 500 in plain text."""
    from ray.serve._private.haproxy import HAProxyApi

    write_files = HAProxyApi._initialize_directories_and_error_files
    body = json.dumps(_NO_GATEWAY.body())
    headers = {"Content-Type": "application/json", "Content-Length": len(body)}
    fields = [f"{name}: {value}" for name, value in (headers | _NO_GATEWAY.headers()).items()]
    lines = ["HTTP/1.1 503 Service Unavailable", *fields, "", body]

    def with_our_page(self: Any) -> None:
        write_files(self)
        Path(self.cfg.error_file_path).write_bytes("\r\n".join(lines).encode())

    HAProxyApi._initialize_directories_and_error_files = with_our_page  # type: ignore[method-assign]


def _listen_on_loopback() -> None:
    """Binds each replica's gRPC port, and HAProxy's metrics and statistics ports, to loopback only."""
    from ray.serve._private import haproxy, replica

    proxy: Any = haproxy
    serving: Any = replica
    add_port = serving.add_port_to_grpc_server
    serving.add_port_to_grpc_server = lambda server, at: add_port(
        server, at.replace("[::]", _LOOPBACK)
    )
    proxy.start_metrics_wsgi_server.__defaults__ = (_LOOPBACK, False)
    for anywhere in ("bind :", "bind *:"):
        _edit_haproxy_template(anywhere, f"bind {_LOOPBACK}:")
