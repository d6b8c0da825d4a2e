"""Builds the Ray Serve application from settings."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from ray import serve

from mercury_serve.config import Settings
from mercury_serve.control.scaling import ScalingRules
from mercury_serve.deploy import ray_compat
from mercury_serve.deploy.gateway import Gateway
from mercury_serve.deploy.placement import place
from mercury_serve.deploy.replica import Replica
from mercury_serve.gateway.rate_limiter import LocalRateLimiter
from mercury_serve.reloading import live_values

_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_REPORT_SECONDS = 1.0
# Above the worker's own bound, so that it is the one to refuse, and probes and moved requests get in.
_SPARE_SLOTS = 16
_GATEWAY_SLOTS = 2**15  # The replicas' queues are the bound that counts.


def build_application(
    models: Sequence[Settings],
    nodes: Sequence[Mapping[str, float]],
    *,
    version: str | None = None,
    is_declared: bool = False,
    on_gateway_nodes: bool = False,
    surge_percent: int = 0,
) -> serve.Application:
    """Each model is a deployment of its own. `nodes` holds the Ray resources of the cluster's nodes.

    Running it again with one `version` restarts nothing, and gives the gateways its live settings.
    A Serve config, which `is_declared`, does that itself, and may add gateways at any time.
    """
    placed = [place(each, nodes, [m for m in models if m is not each]) for each in models]
    models = [settings for settings, _ in placed]
    common: dict[str, Any] = {
        "graceful_shutdown_timeout_s": max(1.0, models[0].drain_seconds),
        "max_surge_percent": surge_percent,
        "logging_config": _LOGGING,
        **ray_compat.pinned_version(version),
    }

    def without_cpu(resource: str, amount: float) -> dict[str, Any]:
        return {"num_cpus": 0} | ({"resources": {resource: amount}} if on_gateway_nodes else {})

    gateway = serve.deployment(serve.ingress()(Gateway)).options(
        num_replicas=models[0].gateways,
        max_ongoing_requests=_GATEWAY_SLOTS,
        ray_actor_options=without_cpu("gateway", 1),
        user_config=None if is_declared else live_values(models),
        **common,
    )
    # Its counts are in memory, so a restart gives every key a fresh minute.
    rate_limiter = serve.deployment(LocalRateLimiter, name="Ledger").options(
        max_ongoing_requests=1024, ray_actor_options=without_cpu("ledger", 0.25), **common
    )
    replicas = [
        _replicas(
            "Replica" if len(models) == 1 else f"Replica-{_plain(each.name)}",
            each,
            common | resources,
            is_declared,
        )
        for each, resources in placed
    ]
    shared = rate_limiter.bind() if is_declared or models[0].gateways > 1 else None
    application: serve.Application = gateway.bind(models, is_declared, shared, *replicas)
    return application


def _replicas(
    name: str, settings: Settings, options: Mapping[str, Any], is_declared: bool
) -> serve.Application:
    rules = settings.model_dump(include={field.name for field in fields(ScalingRules)})
    scaling = {
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.most_replicas,
        # So a model that cannot load fails at once. But Serve goes back to it at each update.
        "initial_replicas": None if is_declared else max(1, settings.min_replicas),
        "policy": {
            "policy_function": "mercury_serve.deploy.policy:FullQualityPolicy",
            "policy_kwargs": rules,
        },
        "upscale_delay_s": 0,  # The policy keeps its own time.
        "downscale_delay_s": 0,
        "metrics_interval_s": _REPORT_SECONDS,
        "look_back_period_s": 3 * _REPORT_SECONDS,
    }
    routing = {
        "request_router_class": "mercury_serve.deploy.router:EarliestFinishRouter",
        "request_routing_stats_period_s": _REPORT_SECONDS,
    }
    deployment = serve.deployment(Replica).options(
        name=name,
        autoscaling_config=scaling,
        request_router_config=routing,
        max_ongoing_requests=_slots(settings),
        max_queued_requests=settings.max_queue,
        health_check_period_s=2,
        health_check_timeout_s=10,
        **options,
    )
    replicas: serve.Application = deployment.bind(
        settings.model_copy(
            update=dict.fromkeys(
                ["api_key", "keys", "metrics_key", "batch_store", "content_filter"]
            )
        )
    )
    return replicas


def _slots(settings: Settings) -> int:
    """A batch, the queue, and as many rows of batch jobs as a batch holds."""
    return 2 * settings.max_sequences + settings.max_queue + _SPARE_SLOTS


def _plain(name: str) -> str:
    """Serve puts a deployment's name into file names. The checksum keeps similar names apart.

    The chart makes the same names.
    """
    checksum = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[-32:].strip('-')}-{checksum}"
