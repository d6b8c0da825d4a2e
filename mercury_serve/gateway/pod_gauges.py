"""The gauges by which the Gateway API inference extension picks a pod. It expects vLLM's names by default."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from mercury_serve.protocol.replica import ReplicaStats


def pod_gauges(
    replicas: Sequence[ReplicaStats],
    max_adapters: int,
    is_visible: Callable[[Mapping[str, str]], bool],
) -> bytes:
    """Returns one series of each gauge for all the engines in this process."""
    registry = CollectorRegistry()

    def add(name: str, description: str, value: float, **labels: object) -> None:
        gauge = Gauge(f"vllm:{name}", description, list(labels), registry=registry)
        (gauge.labels(**labels) if labels else gauge).set(value)

    def listed(adapters: Iterable[str]) -> str:
        return ",".join(sorted(name for name in adapters if is_visible({"model": name})))

    add("num_requests_waiting", "Sequences queued", sum(each.waiting for each in replicas))
    add("num_requests_running", "Sequences in the batch", sum(each.running for each in replicas))
    fullest = max(each.kv_pages_used / each.kv_pages for each in replicas)
    add("kv_cache_usage_perc", "The share of the KV cache that sequences hold", fullest)
    first = replicas[0]
    pages = {"block_size": first.page_size, "num_gpu_blocks": first.kv_pages}
    add("cache_config_info", "The size and the number of cache pages", 1, **pages)
    add(
        "lora_requests_info",
        "The adapters in use. The value is the time",
        time.time(),
        max_lora=max_adapters,
        running_lora_adapters=listed(name for each in replicas for name in each.running_adapters),
        waiting_lora_adapters=listed(name for each in replicas for name in each.waiting_adapters),
    )
    return generate_latest(registry)
