"""Decides how many replicas a cluster gets, and which resources each one reserves."""

from collections.abc import Mapping, Sequence
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.config import Settings

Placed = tuple[Settings, dict[str, Any]]


def place(
    settings: Settings, nodes: Sequence[Mapping[str, float]], others: Sequence[Settings] = ()
) -> Placed:
    """Returns the settings with replica counts and threads filled in, and the deployment's resource options.

    `nodes` holds each node's Ray resources, which this model shares with the `others` that are served.
    """
    size = settings.tensor_parallel_size
    gpus = [int(node.get("GPU", 0)) if "cuda" in settings.devices else 0 for node in nodes]
    if any(gpus):
        if max(gpus) < size:
            raise MercuryError(
                f"tensor_parallel_size is {size}, but no node has more than {max(gpus)} of the GPUs, "
                "and a replica does not span nodes"
            )
        resources = {"CPU": 1, "GPU": size}
        slots = sum(count // size for count in gpus) // (1 + len(others))
        settings = _fill_gpus(settings, max(1, slots))
        if settings.require_gpu is None:
            settings = settings.model_copy(update={"require_gpu": True})
    elif "cpu" not in settings.devices:
        asked = "device cuda" if settings.device == "cuda" else f"back end {settings.backend}"
        raise MercuryError(f"{asked} needs a CUDA device, and the cluster has none")
    else:
        cpus = [int(node.get("CPU", 0)) for node in nodes]
        replicas = sum(each.replica_limit for each in (settings, *others))
        threads = settings.threads or max(1, min(max(cpus), sum(cpus) // replicas))
        resources = {"CPU": threads, "GPU": 0}
        settings = settings.model_copy(update={"threads": threads})
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": resources["CPU"], "num_gpus": resources["GPU"]}
    }
    # The replica starts its tensor-parallel workers itself, on the GPUs of its one bundle.
    if size > 1:
        bundle = {name: amount for name, amount in resources.items() if amount}
        options |= {"placement_group_bundles": [bundle], "placement_group_strategy": "STRICT_PACK"}
    return settings, options


def has_spare_room(
    options: Mapping[str, Any], placed: Sequence[Placed], nodes: Sequence[Mapping[str, float]]
) -> bool:
    """Whether one more replica with these options fits while every model is at its limit."""
    on_gpu = options["ray_actor_options"]["num_gpus"]
    resource, key = ("GPU", "num_gpus") if on_gpu else ("CPU", "num_cpus")
    size = options["ray_actor_options"][key]
    usable = sum(node.get(resource, 0) // size * size for node in nodes)
    taken = sum(each.replica_limit * own["ray_actor_options"][key] for each, own in placed)
    return bool(usable - taken >= size)


def _fill_gpus(settings: Settings, slots: int) -> Settings:
    """Uses every GPU if no bound is given. With only a minimum, the deployment may grow to every GPU."""
    if settings.max_replicas is not None:
        return settings
    minimum = settings.min_replicas if "min_replicas" in settings.model_fields_set else slots
    return settings.model_copy(
        update={"min_replicas": minimum, "max_replicas": max(minimum, slots)}
    )
