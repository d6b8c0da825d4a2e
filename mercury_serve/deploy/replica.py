"""The Replica deployment: a worker under Ray Serve."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ray import serve

from mercury_serve.config import Settings
from mercury_serve.logs import configure_logs
from mercury_serve.protocol.errors import ApiError, not_ready
from mercury_serve.protocol.replica import ReplicaRequest, ReplicaStats, RequestOutput
from mercury_serve.text.model_text import ModelText

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
# Ray spends about a millisecond of CPU on each chunk, so text is sent in slices.
_SLICE_SECONDS = 0.1


class Replica:
    def __init__(self, settings: Settings) -> None:
        # Imported here so that the controller and the gateway, which import this class, stay free of torch.
        from mercury_serve.replica.loading import load_engine, start_async_engine

        configure_logs(settings)
        text = ModelText.load(settings)
        name = serve.get_replica_context().replica_id.unique_id
        engine = load_engine(settings, text)
        if engine.choice.gpus:  # Only a replica knows how its GPU's back ends fared.
            logger.warning(engine.choice.announcement(engine.method))
        kv_cache = engine.loop.backend.kv_cache
        # Running requests take the other half. A masked model shares nothing.
        self._cache_tokens = (
            0 if engine.method == "masked" else kv_cache.num_pages * kv_cache.page_size // 2
        )
        self._vocabulary = text.tokenizer.fingerprint
        self._fingerprint = engine.loop.model_fingerprint
        self._max_adapters = settings.max_adapters
        self._worker = start_async_engine(engine, settings, text, name)

    async def generate(
        self, job: ReplicaRequest
    ) -> AsyncGenerator[RequestOutput | ApiError | None, None]:
        """A refusal is yielded rather than raised, because Ray would log it as a crash.

        None tells the gateway that this replica has the job: at first, and in every long silence.
        """
        try:
            self._worker.require_healthy()
            self._require_same_model(job)
            yield None
            async with aclosing(
                self._worker.with_heartbeats(job, _SLICE_SECONDS, HEARTBEAT_SECONDS)
            ) as deltas:
                async for delta in deltas:
                    yield delta
        except ApiError as error:
            yield error

    def _require_same_model(self, job: ReplicaRequest) -> None:
        """During an update, the gateway or the job's last replica may have had another."""
        resumed = job.resume.model_fingerprint if job.resume else self._fingerprint
        # An adapter's digest follows the model's.
        if job.vocabulary != self._vocabulary or not resumed.startswith(self._fingerprint):
            raise not_ready()

    async def stats(self) -> list[ReplicaStats]:
        return await self._worker.stats()

    async def wake(self) -> None:
        """While this call waits for a replica, Serve starts one."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._worker.controller.load()._asdict()

    async def record_routing_stats(self) -> dict[str, float]:
        return (
            self._worker.controller.routing_stats()
            ._replace(cache_tokens=self._cache_tokens, max_adapters=self._max_adapters)
            ._asdict()
        )

    async def check_health(self) -> None:
        if not self._worker.is_healthy:
            raise RuntimeError("the engine has stopped making progress, or lost a worker")
