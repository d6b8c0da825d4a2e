"""Runs the workers of `mercury batch` as a Ray Data actor pool that grows and shrinks."""

import asyncio
import logging
import signal
import sys
import threading
import warnings
from concurrent.futures import Future, wait
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.batch.command.coordinator import Assignment, Coordinator, Status
from mercury_serve.batch.command.worker import (
    SHARDS_AT_ONCE,
    WATCH_SECONDS,
    BatchWorker,
    StatusCallback,
    shards,
)
from mercury_serve.config import Settings
from mercury_serve.deploy import ray_compat
from mercury_serve.deploy.cluster import connect_ray
from mercury_serve.deploy.placement import place
from mercury_serve.offline.answerer import WorkerConfig

# A shard's retries are limited, so that a row that always kills its worker cannot hold a cluster for ever.
_RETRIES = 20


class BatchActor:
    """A batch worker to which Ray Data passes shards. A retried shard runs only its missing rows."""

    def __init__(self, config: WorkerConfig, coordinator: Any) -> None:
        async def call_coordinator(method: str, *arguments: Any) -> Any:
            return await getattr(coordinator, method).remote(*arguments)

        self._batch_worker = BatchWorker(config, call_coordinator)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __call__(self, shard: dict[str, Any]) -> dict[str, Any]:
        work = self._batch_worker.run_shard(int(shard["start"][0]), int(shard["end"][0]))
        asyncio.run_coroutine_threadsafe(work, self._loop).result()
        return shard


def run_on_ray(assignment: Assignment, config: WorkerConfig, watch: StatusCallback) -> Status:
    """Runs an assignment on Ray, and returns the final status. The coordinator stays on this node."""
    on_term = signal.getsignal(signal.SIGTERM)
    # Ray prints cluster events, but standard output is reserved for the summary.
    with redirect_stdout(sys.stderr), connect_ray([config.settings]):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        signal.signal(signal.SIGTERM, on_term)  # Ray installs a handler of its own.
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        settings, resources = _placed(config.settings, nodes)
        goal = replace(assignment.goal, max_workers=settings.replica_limit)
        assignment, config = assignment._replace(goal=goal), replace(config, settings=settings)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        coordinator: Any = (
            ray.remote(Coordinator).options(num_cpus=0, scheduling_strategy=here).remote(assignment)
        )
        running = _start(assignment.rows, config, resources, coordinator)
        try:
            while True:
                is_over = wait([running], WATCH_SECONDS).done
                status: Status = ray.get(coordinator.status.remote())
                watch(status)
                if is_over:
                    running.result()
                    return status
        except (ray.exceptions.RayError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise MercuryError(
                f"the workers failed: {cause}. The same command goes on from the finished rows"
            ) from error
        finally:
            # Ray Data would log its own shutdown as an error.
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _placed(settings: Settings, nodes: list[dict[str, float]]) -> tuple[Settings, dict[str, Any]]:
    """Places the workers. Without `max_replicas` there is one for each GPU or, with no GPUs, for each node."""
    if settings.max_replicas is None and not any(node.get("GPU") for node in nodes):
        maximum = max(settings.min_replicas, sum(bool(node.get("CPU")) for node in nodes), 1)
        settings = settings.model_copy(update={"max_replicas": maximum})
    minimum = max(1, settings.min_replicas)
    settings, options = place(settings.model_copy(update={"min_replicas": minimum}), nodes)
    return settings, options["ray_actor_options"]


def _start(
    rows: int, config: WorkerConfig, resources: dict[str, Any], coordinator: Any
) -> "Future[None]":
    import ray.data

    settings, context = config.settings, ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # By default the pool grows only once shards are queued on its actors, where no new actor can take them.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.6
    warnings.filterwarnings("ignore", "`ray_remote_args`")  # Retries have no named parameter yet.
    context.execution_options.preserve_order = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    bounds = shards(rows, settings.max_sequences, settings.replica_limit)
    parts = [{"start": start, "end": end} for start, end in bounds]
    pool = ray.data.ActorPoolStrategy(
        min_size=min(settings.min_replicas, len(parts)),
        max_size=settings.replica_limit,
        max_concurrent_calls_per_actor=SHARDS_AT_ONCE,
        max_tasks_in_flight_per_actor=SHARDS_AT_ONCE,
        enable_true_multi_threading=True,
    )
    work = ray.data.from_items(parts, override_num_blocks=len(parts)).map_batches(
        BatchActor,
        fn_constructor_args=(config, coordinator),
        batch_size=1,
        compute=pool,
        max_task_retries=_RETRIES,
        **resources,
    )
    running: Future[None] = Future()

    def run() -> None:
        try:
            ray_compat.run_to_end(work)
            running.set_result(None)
        except BaseException as error:
            running.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return running
