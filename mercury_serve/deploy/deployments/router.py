"""Ray Serve's request router, as a thin adapter over `control.routing`."""

import asyncio
import time
from functools import partial
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from mercury_serve.control.routing import Router, RoutingKey, RoutingStats
from mercury_serve.protocol.replica import ReplicaRequest


class EarliestFinishRouter(RequestRouter):
    """Sends each request to the replica that should finish it first, given its load and its prefix cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ranking: Router[ReplicaID] = Router()
        self._by_id: dict[ReplicaID, RunningReplica] = {}
        self._sent: dict[str, ReplicaID] = {}

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """Serve calls this when the set of replicas changes, and whenever one reports new statistics."""
        self._keep(replicas)
        for replica in replicas:
            if set(replica.routing_stats or ()) == set(RoutingStats._fields):
                stats = RoutingStats(**replica.routing_stats)
                self._ranking.report(replica.replica_id, stats, time.monotonic())
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Returns lists of replicas, best first. Serve takes the first list in which a replica has room."""
        if pending_request is None:
            return [candidate_replicas]
        # Without a back-off, Serve would retry in a tight loop while every replica is full.
        pending_request.routing_context.should_backoff = True
        request = next(iter(pending_request.args), None)
        request_id = pending_request.metadata.internal_request_id
        if not isinstance(request, ReplicaRequest):
            return [candidate_replicas]
        routing_key = RoutingKey.of(
            request.prompt,
            request.sampling.max_new_tokens,
            request.sampling.adapter,
            request.cache_salt,
        )._replace(ttft=request.objectives.ttft, tpot=request.objectives.tpot)
        now = time.monotonic()
        self._forget(request_id)  # An earlier attempt may have been counted, and found no room.
        if len(candidate_replicas) != len(self._by_id):  # Serve drops a dead one without an update.
            self._keep(candidate_replicas)
        ranked = self._ranking.rank(routing_key, now)
        # Count the request now. Serve confirms only after a round trip, in which a whole burst may be routed.
        self._ranking.sent(ranked[0], routing_key, now)
        self._sent[request_id] = ranked[0]
        pending_request.future.add_done_callback(partial(self._forget_if_cancelled, request_id))
        return [*([self._by_id[replica]] for replica in ranked), candidate_replicas]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._forget(internal_request_id)

    def _keep(self, replicas: list[RunningReplica]) -> None:
        self._by_id = {replica.replica_id: replica for replica in replicas}
        self._ranking.keep(list(self._by_id))

    def _forget_if_cancelled(self, request_id: str, routed: "asyncio.Future[Any]") -> None:
        if routed.cancelled():
            self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        if replica := self._sent.pop(request_id, None):
            self._ranking.ended(replica)
