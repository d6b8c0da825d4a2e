"""The Replica deployment, which runs an async engine on Ray Serve."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ray import serve

from mercury_serve.config import Settings
from mercury_serve.deploy.deployments.watchdog import die_if_frozen
from mercury_serve.logs import configure_logs
from mercury_serve.protocol.errors import ApiError, not_ready
from mercury_serve.protocol.replica import ReplicaOutput, ReplicaRequest, ReplicaStats
from mercury_serve.text.model_text import ModelText

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
# Ray spends about a millisecond of CPU on each chunk, so text is sent in slices.
_SLICE_SECONDS = 0.1


class Replica:
    """One loaded model. The gateway and Serve call its public methods by name."""

    def __init__(self, settings: Settings) -> None:
        # Imported here so that the controller and the gateway, which import this class, stay free of torch.
        from mercury_serve.replica.loading import load_engine, start_async_engine

        configure_logs(settings)
        text = ModelText.load(settings)
        name = serve.get_replica_context().replica_id.unique_id
        engine = load_engine(settings, text)
        if engine.choice.gpus:  # Only the replica knows which back ends worked on its GPU.
            logger.warning(engine.choice.announcement(engine.method))
        kv_cache = engine.loop.backend.kv_cache
        # Running requests take half of the KV cache, and cached prefixes the rest. A masked model caches none.
        capacity = kv_cache.num_pages * kv_cache.page_size
        self._cache_tokens = 0 if engine.method == "masked" else capacity // 2
        self._vocabulary = text.tokenizer.fingerprint
        self._fingerprint = engine.model.resume_fingerprint
        self._max_adapters = settings.max_adapters
        self._engine = start_async_engine(engine, settings, text, name)
        die_if_frozen()

    async def generate(
        self, request: ReplicaRequest
    ) -> AsyncGenerator[ReplicaOutput | ApiError | None, None]:
        """Streams a request's outputs. A refusal is yielded, because Ray would log a raised one as a crash.

        None is a heartbeat. It is sent when the replica accepts the request, and then during every long
        silence.
        """
        request = request.on_this_clock()
        try:
            self._engine.require_healthy()
            self._require_same_model(request)
            yield None
            outputs = self._engine.with_heartbeats(request, _SLICE_SECONDS, HEARTBEAT_SECONDS)
            async with aclosing(outputs):
                async for output in outputs:
                    yield output
        except ApiError as error:
            yield error

    def _require_same_model(self, request: ReplicaRequest) -> None:
        """Refuses a request whose gateway or previous replica had another model, as during a rolling update."""
        resumed = request.resume.model_fingerprint if request.resume else self._fingerprint
        # Only the start is compared, because an adapter's digest may follow the model's.
        if request.vocabulary != self._vocabulary or not resumed.startswith(self._fingerprint):
            raise not_ready()

    async def stats(self) -> list[ReplicaStats]:
        return await self._engine.stats()

    async def wake(self) -> None:
        """Does nothing. A call that is waiting for a replica makes Serve start one."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._engine.controller.load()._asdict()

    async def record_routing_stats(self) -> dict[str, float]:
        stats = self._engine.controller.routing_stats()
        stats = stats._replace(cache_tokens=self._cache_tokens, max_adapters=self._max_adapters)
        return stats._asdict()

    async def check_health(self) -> None:
        if not self._engine.is_healthy:
            raise RuntimeError("the engine has stopped making progress, or lost a worker")
