"""The Gateway deployment, which runs the HTTP application on Ray Serve."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from fastapi import FastAPI
from prometheus_client.core import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from mercury_serve.batch.service import batch_service
from mercury_serve.config import Settings, with_secrets_of_this_node
from mercury_serve.deploy.deployments.client import RayReplicaClient, ask_all
from mercury_serve.deploy.deployments.rate_limiter import SharedRateLimiter
from mercury_serve.gateway.app import Api
from mercury_serve.gateway.core.models import ServedModel
from mercury_serve.gateway.failover import Failover
from mercury_serve.gateway.metrics import Metrics
from mercury_serve.logs import configure_logs
from mercury_serve.reloading import log_if_refused, with_live_values
from mercury_serve.store import open_store
from mercury_serve.text.model_text import ModelText

logger = logging.getLogger(__name__)


class Gateway:
    """Serves the API, with one replica client for each model. `drain` and `counts` are called by name."""

    def __init__(
        self,
        models: Sequence[Settings],
        from_serve_config: bool,
        rate_limiter: DeploymentHandle[Any] | None,
        *replicas: DeploymentHandle[Any],
    ) -> None:
        """`rate_limiter` is the shared one, which is given whenever there may be several gateways."""
        configure_logs(models[0])
        self._models = list(map(with_secrets_of_this_node, models)) if from_serve_config else models
        self._from_serve_config = from_serve_config
        self._context = serve.get_replica_context()
        name = self._context.replica_id.unique_id if rate_limiter else None
        self._metrics = Metrics([settings.name for settings in models], name)
        self._clients: list[RayReplicaClient] = []
        self._is_configured = False
        self._api = Api(
            list(map(self._served, self._models, replicas)),
            open_store(self._models[0]),
            batch_service,
            SharedRateLimiter(rate_limiter) if rate_limiter else None,
            self._counts_of_all if rate_limiter else None,
            self._metrics,
            host_echoes_id=True,
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app

    async def reconfigure(self, values: Mapping[str, Any]) -> None:
        """Applies Serve's `user_config`. Bad values fail a starting gateway, which has none to fall back on."""
        if not self._is_configured:
            self._apply(values)
            await self._require_loadable_models()
            return
        with log_if_refused("settings", self._metrics.rejected):
            self._apply(values)

    async def drain(self, seconds: float) -> None:
        await self._api.drain(seconds)

    async def counts(self) -> list[Metric]:
        return self._metrics.counts()

    async def _require_loadable_models(self) -> None:
        """Keeps a new deployment from counting as ready until each model that may sleep has loaded once.

        KubeRay moves traffic to a cluster as soon as it is ready, which with no replicas would prove nothing.
        """
        sleepers = [client for client in self._clients if client.settings.min_replicas == 0]
        if self._from_serve_config and sleepers:
            status = await asyncio.to_thread(serve.status)
            if status.applications[self._context.app_name].status != "RUNNING":
                await asyncio.gather(*(client.require_loadable() for client in sleepers))

    def _apply(self, values: Mapping[str, Any]) -> None:
        models = with_live_values(self._models, values)
        self._api.reconfigure(models)
        for client, settings in zip(self._clients, models, strict=True):
            client.reconfigure(settings)
        self._is_configured = True

    def _served(self, settings: Settings, replicas: DeploymentHandle[Any]) -> ServedModel:
        def count(outcome: str) -> None:
            self._metrics.failovers.labels(settings.name, outcome).inc()

        text = ModelText.load(settings, weights=False)
        if text.sampling_defaults and self._from_serve_config:  # Otherwise the CLI logs them.
            logger.warning("Sampling defaults of %s: %s", settings.name, text.sampling_defaults)
        client = RayReplicaClient(replicas, settings, text.tokenizer.fingerprint)
        self._clients.append(client)
        failover = Failover(client, settings.failover_retries, settings.failover_seconds, count)
        return ServedModel(settings, text, failover)

    async def _counts_of_all(self) -> list[list[Metric]]:
        return await ask_all(self._peers, "counts")

    @cached_property
    def _peers(self) -> DeploymentHandle[Any]:
        return serve.get_deployment_handle(self._context.deployment, self._context.app_name)
