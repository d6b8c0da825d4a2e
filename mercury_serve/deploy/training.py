"""Trains a block conversion on several GPUs or nodes with Ray Train. Each worker runs the engine's own loop."""

import logging
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.convert.block.trainer import TrainingPlan, train
from mercury_engines.machine import usable_cores
from mercury_engines.models.sources.hub import hub_snapshot
from mercury_engines.models.sources.source import locate
from mercury_engines.progress import Progress, silent
from mercury_serve.config import Settings
from mercury_serve.deploy.cluster import connect_ray

_RESTARTS = 2
"""Lost workers are replaced this many times, and go on from the saved state."""


def train_on_ray(
    settings: Settings, workers: int | None, plan: TrainingPlan, progress: Progress
) -> None:
    if settings.address is None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        plan = replace(plan, threads=plan.threads or max(1, usable_cores() // (workers or 1)))
    local = settings.model_copy(update={"max_replicas": workers, "threads": plan.threads})
    # Without a dashboard, one of Ray Train's actors logs a warning every second.
    with redirect_stdout(sys.stderr), connect_ray([local], log_to_driver=False):
        import ray
        from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer
        from ray.util.queue import Queue

        logging.getLogger("ray.train").setLevel(logging.ERROR)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, resources = place_workers(workers, plan.threads, nodes)
        reports: Any = Queue(actor_options={"num_cpus": 0})
        showing = threading.Thread(target=_show, args=(reports, progress), daemon=True)
        showing.start()
        trainer = TorchTrainer(
            _work,
            train_loop_config={"plan": replace(plan, threads=resources["CPU"]), "reports": reports},
            scaling_config=ScalingConfig(
                num_workers=count, use_gpu="GPU" in resources, resources_per_worker=resources
            ),
            run_config=RunConfig(
                storage_path=str(plan.state.parent), failure_config=FailureConfig(_RESTARTS)
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            cause = str(error).strip().splitlines()[-1]
            raise MercuryError(f"the workers failed: {cause}. The same command resumes") from error
        finally:
            reports.put(None)
            showing.join()


def place_workers(
    workers: int | None, threads: int | None, nodes: Sequence[Mapping[str, float]]
) -> tuple[int, dict[str, Any]]:
    """Returns how many workers to start, and what each reserves: a GPU, or else its share of a node's cores."""
    if gpus := int(sum(node.get("GPU", 0) for node in nodes)):
        count, most, resources = workers or gpus, gpus, {"GPU": 1, "CPU": threads or 1}
    else:
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU")]
        count = workers or max(1, len(cores))
        each = threads or max(1, min(cores, default=1) // -(-count // max(1, len(cores))))
        most, resources = sum(own // each for own in cores), {"CPU": each}
    if count > most:
        raise MercuryError(f"the cluster has room for {most} workers, and not for {count}")
    return count, resources


def _work(config: dict[str, Any]) -> None:
    import ray.train.torch

    plan, reports = config["plan"], config["reports"]
    if not plan.state.parent.is_dir():
        raise MercuryError(f"{plan.output.parent} is not on a disk that every worker shares")
    if snapshot := hub_snapshot(plan.base.folder):
        plan = replace(plan, base=locate(*snapshot))
    is_first = ray.train.get_context().get_world_rank() == 0
    progress = (lambda *report: reports.put(report)) if is_first else silent
    train(plan, ray.train.torch.get_device(), progress)


def _show(reports: Any, progress: Progress) -> None:
    for report in iter(reports.get, None):
        progress(*report)
