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
from mercury_serve.deploy.deployments.gateway import Gateway
from mercury_serve.deploy.deployments.replica import Replica
from mercury_serve.deploy.placement import has_spare_room, place
from mercury_serve.gateway.core.rate_limiter import LocalRateLimiter
from mercury_serve.reloading import live_values

_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_REPORT_SECONDS = 1.0
# Serve's limit is above the async engine's, so that the engine refuses, and probes and moved requests get in.
_SPARE_SLOTS = 16
_ENDLESS_RETRIES = 1_000_000
_GATEWAY_SLOTS = 2**15  # This is effectively unlimited: the replicas' queues bound the load.


def build_application(
    models: Sequence[Settings],
    nodes: Sequence[Mapping[str, float]],
    *,
    version: str | None = None,
    from_serve_config: bool = False,
    on_gateway_nodes: bool = False,
    surge_percent: int = 0,
) -> serve.Application:
    """Builds one deployment for each model. `nodes` holds the Ray resources of the cluster's nodes.

    Deploying again with the same `version` restarts nothing, and only gives the gateways new live settings.
    With `from_serve_config`, the Serve config updates those settings itself, and may add gateways at any time.
    """
    placed = [place(each, nodes, [m for m in models if m is not each]) for each in models]
    models = [settings for settings, _ in placed]
    common: dict[str, Any] = {
        "graceful_shutdown_timeout_s": max(1.0, models[0].drain_seconds),
        "max_surge_percent": surge_percent,
        "logging_config": _LOGGING,
        # Nobody resends a Serve config, so replicas must keep trying through an outage of the hub.
        **({"max_constructor_retry_count": _ENDLESS_RETRIES} if from_serve_config else {}),
        **ray_compat.pinned_version(version),
    }

    def without_cpu(resource: str, amount: float) -> dict[str, Any]:
        return {"num_cpus": 0} | ({"resources": {resource: amount}} if on_gateway_nodes else {})

    gateway = serve.deployment(serve.ingress()(Gateway)).options(
        num_replicas=models[0].gateways,
        max_ongoing_requests=_GATEWAY_SLOTS,
        ray_actor_options=without_cpu("gateway", 1),
        user_config=None if from_serve_config else live_values(models),
        **common,
    )
    # The rate limiter counts in memory, so a restart gives every key a fresh minute.
    rate_limiter = serve.deployment(LocalRateLimiter, name="Ledger").options(
        max_ongoing_requests=1024, ray_actor_options=without_cpu("ledger", 0.25), **common
    )
    replicas = []
    for settings, resources in placed:
        name = "Replica" if len(models) == 1 else f"Replica-{_safe_name(settings.name)}"
        # In a full cluster, a replacement would wait for ever for the replica that it replaces.
        surge = {} if has_spare_room(resources, placed, nodes) else {"max_surge_percent": 0}
        replicas.append(_replicas(name, settings, common | resources | surge, from_serve_config))
    shared = rate_limiter.bind() if from_serve_config or models[0].gateways > 1 else None
    application: serve.Application = gateway.bind(models, from_serve_config, shared, *replicas)
    return application


def _replicas(
    name: str, settings: Settings, options: Mapping[str, Any], from_serve_config: bool
) -> serve.Application:
    rules = settings.model_dump(include={field.name for field in fields(ScalingRules)})
    scaling = {
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.replica_limit,
        # One replica shows at once if a model cannot load. But each config update would reset to this count.
        "initial_replicas": None if from_serve_config else max(1, settings.min_replicas),
        "policy": {
            "policy_function": "mercury_serve.deploy.policy:FullQualityPolicy",
            "policy_kwargs": rules,
        },
        "upscale_delay_s": 0,  # The policy applies its own delays.
        "downscale_delay_s": 0,
        "metrics_interval_s": _REPORT_SECONDS,
        "look_back_period_s": 3 * _REPORT_SECONDS,
    }
    routing = {
        "request_router_class": "mercury_serve.deploy.deployments.router:EarliestFinishRouter",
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
    withheld = dict.fromkeys(["api_key", "keys", "metrics_key", "batch_store", "content_filter"])
    replicas: serve.Application = deployment.bind(settings.model_copy(update=withheld))
    return replicas


def _slots(settings: Settings) -> int:
    """Returns room for a full batch, the queue, and another full batch of background rows."""
    return 2 * settings.max_sequences + settings.max_queue + _SPARE_SLOTS


def _safe_name(name: str) -> str:
    """Makes a model's name safe for Serve's file names. The checksum keeps similar names apart.

    The Helm chart must produce the same names.
    """
    checksum = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[-32:].strip('-')}-{checksum}"
