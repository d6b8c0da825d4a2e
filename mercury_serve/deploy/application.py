"""Builds the Ray Serve application from settings."""

from collections.abc import Mapping, Sequence

from ray import serve

from mercury_serve.config import Settings
from mercury_serve.deploy.gateway import Gateway
from mercury_serve.deploy.placement import place
from mercury_serve.deploy.replica import Replica

_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_SPARE_SLOTS = (
    16  # Above the worker's own bound, so that it is the one to refuse, and probes get in.
)


def build_application(
    settings: Settings, nodes: Sequence[Mapping[str, float]]
) -> serve.Application:
    """`nodes` holds the Ray resources of each node in the cluster."""
    settings, resources = place(settings, nodes)
    per_replica = settings.max_sequences + settings.max_queue + _SPARE_SLOTS
    scaling = {
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.most_replicas,
        "initial_replicas": max(
            1, settings.min_replicas
        ),  # A model that cannot load fails at once.
        "target_ongoing_requests": max(1, settings.max_sequences // 4),
        "downscale_delay_s": settings.scale_down_seconds,
        "upscale_delay_s": 5,
        "look_back_period_s": 15,
    }
    replica = serve.deployment(Replica).options(
        autoscaling_config=scaling,
        max_ongoing_requests=per_replica,
        max_queued_requests=settings.max_queue,
        graceful_shutdown_timeout_s=max(1.0, settings.drain_seconds),
        health_check_period_s=2,
        health_check_timeout_s=10,
        logging_config=_LOGGING,
        **resources,
    )
    gateway = serve.deployment(serve.ingress()(Gateway)).options(
        max_ongoing_requests=(settings.most_replicas + 1) * per_replica,
        graceful_shutdown_timeout_s=max(1.0, settings.drain_seconds),
        ray_actor_options={"num_cpus": 0},
        logging_config=_LOGGING,
    )
    # Replicas never see a key.
    keyless = settings.model_copy(update={"api_key": None})
    application: serve.Application = gateway.bind(settings, replica.bind(keyless))
    return application
