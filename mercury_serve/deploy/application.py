"""Builds the Ray Serve application from settings."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from ray import serve

from mercury_serve.config import Settings
from mercury_serve.control.scaling import ScalingRules
from mercury_serve.deploy.gateway import Gateway
from mercury_serve.deploy.ledger import Ledger
from mercury_serve.deploy.placement import place
from mercury_serve.deploy.replica import Replica

_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_REPORT_SECONDS = 1.0
_SPARE_SLOTS = (
    16  # Above the worker's own bound, so that it is the one to refuse, and probes get in.
)


def build_application(
    models: Sequence[Settings], nodes: Sequence[Mapping[str, float]]
) -> serve.Application:
    """`nodes` holds the Ray resources of each node in the cluster. Each model is a deployment of its own."""
    placed = [place(each, nodes, [m for m in models if m is not each]) for each in models]
    models = [settings for settings, _ in placed]
    gateway = serve.deployment(serve.ingress()(Gateway)).options(
        num_replicas=models[0].gateways,
        max_ongoing_requests=sum((each.most_replicas + 1) * _slots(each) for each in models),
        graceful_shutdown_timeout_s=max(1.0, models[0].drain_seconds),
        ray_actor_options={"num_cpus": 0},
        logging_config=_LOGGING,
    )
    replicas = [
        _replicas(
            "Replica" if len(models) == 1 else f"Replica-{_plain(each.name)}", each, resources
        )
        for each, resources in placed
    ]
    application: serve.Application = gateway.bind(models, _ledger(models[0]), *replicas)
    return application


def _ledger(settings: Settings) -> serve.Application | None:
    has_rates = any(key.requests_per_minute or key.tokens_per_minute for key in settings.keys or ())
    if settings.gateways == 1 or not has_rates:
        return None
    deployment = serve.deployment(Ledger).options(
        max_ongoing_requests=1024, ray_actor_options={"num_cpus": 0}, logging_config=_LOGGING
    )
    ledger: serve.Application = deployment.bind()
    return ledger


def _replicas(name: str, settings: Settings, resources: Mapping[str, Any]) -> serve.Application:
    rules = settings.model_dump(include={field.name for field in fields(ScalingRules)})
    scaling = {
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.most_replicas,
        "initial_replicas": max(
            1, settings.min_replicas
        ),  # A model that cannot load fails at once.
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
        graceful_shutdown_timeout_s=max(1.0, settings.drain_seconds),
        health_check_period_s=2,
        health_check_timeout_s=10,
        logging_config=_LOGGING,
        **resources,
    )
    replicas: serve.Application = deployment.bind(
        settings.model_copy(
            update={"api_key": None, "keys": None, "batch_store": None, "content_filter": None}
        )
    )
    return replicas


def _slots(settings: Settings) -> int:
    """A batch, the queue, and as many rows of batch jobs as a batch holds."""
    return 2 * settings.max_sequences + settings.max_queue + _SPARE_SLOTS


def _plain(name: str) -> str:
    """Serve puts a deployment's name into file names. The checksum keeps similar names apart."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[-32:].strip('-')}-{zlib.crc32(name.encode()):08x}"
