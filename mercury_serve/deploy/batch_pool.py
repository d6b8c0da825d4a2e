"""A batch run's workers, as a Ray Data actor pool that grows and shrinks."""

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
from mercury_serve.batch.command.coordinator import Assignment, Desk, Status
from mercury_serve.batch.command.worker import (
    STRETCHES_AT_ONCE,
    WATCH_SECONDS,
    Brief,
    Hand,
    Watch,
    stretches,
)
from mercury_serve.config import Settings
from mercury_serve.deploy.cluster import ray_for
from mercury_serve.deploy.placement import place

# For one stretch. A row that kills its worker every time must not hold a cluster for ever.
_RETRIES = 20


class BatchWorker:
    """Ray Data hands it stretches of the queue. A stretch that is tried again has only its missing rows."""

    def __init__(self, brief: Brief, desk: Any) -> None:
        async def ask_desk(method: str, *arguments: Any) -> Any:
            return await getattr(desk, method).remote(*arguments)

        self._hand = Hand(brief, ask_desk)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __call__(self, stretch: dict[str, Any]) -> dict[str, Any]:
        doing = self._hand.do(int(stretch["start"][0]), int(stretch["end"][0]))
        asyncio.run_coroutine_threadsafe(doing, self._loop).result()
        return stretch


def on_ray(assignment: Assignment, brief: Brief, watch: Watch) -> Status:
    on_term = signal.getsignal(signal.SIGTERM)
    # Ray prints the cluster's news, and standard output is for the summary.
    with redirect_stdout(sys.stderr), ray_for([brief.settings]):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        signal.signal(signal.SIGTERM, on_term)  # Ray installs a handler of its own.
        settings, resources = _placed(
            brief.settings, [n["Resources"] for n in ray.nodes() if n["Alive"]]
        )
        assignment = assignment._replace(
            goal=replace(assignment.goal, max_workers=settings.most_replicas)
        )
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        desk: Any = (
            ray.remote(Desk).options(num_cpus=0, scheduling_strategy=here).remote(assignment)
        )
        running = _start(assignment.rows, replace(brief, settings=settings), resources, desk)
        try:
            while True:
                is_over = wait([running], WATCH_SECONDS).done
                status: Status = ray.get(desk.status.remote())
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
            # It would report being stopped.
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _placed(settings: Settings, nodes: list[dict[str, float]]) -> tuple[Settings, dict[str, Any]]:
    """Unless a most is given, there is a worker for each GPU, or else for each node."""
    if settings.max_replicas is None and not any(node.get("GPU") for node in nodes):
        most = max(settings.min_replicas, sum(bool(node.get("CPU")) for node in nodes), 1)
        settings = settings.model_copy(update={"max_replicas": most})
    least = max(1, settings.min_replicas)
    settings, options = place(settings.model_copy(update={"min_replicas": least}), nodes)
    return settings, options["ray_actor_options"]


def _start(rows: int, brief: Brief, resources: dict[str, Any], desk: Any) -> "Future[None]":
    import ray.data

    settings, context = brief.settings, ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # Ray Data's default grows a pool only if stretches queue on its actors, where no new one can have them.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.6
    warnings.filterwarnings("ignore", "`ray_remote_args`")  # Retries have no named parameter yet.
    context.execution_options.preserve_order = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    parts = [
        {"start": start, "end": end}
        for start, end in stretches(rows, settings.max_sequences, settings.most_replicas)
    ]
    pool = ray.data.ActorPoolStrategy(
        min_size=min(settings.min_replicas, len(parts)),
        max_size=settings.most_replicas,
        max_concurrent_calls_per_actor=STRETCHES_AT_ONCE,
        max_tasks_in_flight_per_actor=STRETCHES_AT_ONCE,
        enable_true_multi_threading=True,
    )
    work = ray.data.from_items(parts, override_num_blocks=len(parts)).map_batches(
        BatchWorker,
        fn_constructor_args=(brief, desk),
        batch_size=1,
        compute=pool,
        max_task_retries=_RETRIES,
        **resources,
    )
    running: Future[None] = Future()

    def run() -> None:
        try:
            for _ in work.iter_internal_ref_bundles():
                pass
            running.set_result(None)
        except BaseException as error:
            running.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return running
