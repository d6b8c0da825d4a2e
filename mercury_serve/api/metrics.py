"""Prometheus metrics: requests as this gateway saw them, and each worker's state."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mercury_serve.protocol.generation import Ending, WorkerStats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_WORKER_METRICS = (
    ("running", GaugeMetricFamily, "mercury_sequences_running", "Sequences in the batch"),
    ("waiting", GaugeMetricFamily, "mercury_sequences_waiting", "Sequences queued for the batch"),
    ("kv_pages_used", GaugeMetricFamily, "mercury_kv_pages_used", "Cache pages held by sequences"),
    (
        "demand",
        GaugeMetricFamily,
        "mercury_demand",
        "Work asked for at full quality; 1 fills the replica",
    ),
    ("kv_pages", GaugeMetricFamily, "mercury_kv_pages", "Cache pages in all"),
    (
        "steps",
        CounterMetricFamily,
        "mercury_engine_steps",
        "Passes of the model, over whole batches",
    ),
    (
        "preemptions",
        CounterMetricFamily,
        "mercury_preemptions",
        "Sequences restarted for lack of pages",
    ),
)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._workers: Mapping[str, Sequence[WorkerStats]] = {}
        registry.register(self)
        self.requests = Counter(
            "mercury_requests",
            "Completion requests, by finish reason or error code",
            ["outcome"],
            registry=registry,
        )
        self.in_flight = Gauge(
            "mercury_requests_in_flight", "Requests being answered", registry=registry
        )
        self.first_token = Histogram(
            "mercury_first_token_seconds",
            "Arrival to a stream's first text",
            buckets=_SECONDS,
            registry=registry,
        )
        self._answer = Histogram(
            "mercury_answer_seconds",
            "Arrival to the last token",
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = Counter(
            "mercury_tokens", "Tokens of finished requests", ["kind"], registry=registry
        )
        self._steps = Counter(
            "mercury_request_steps", "Steps of finished requests", ["quality"], registry=registry
        )
        self._deadlines = Counter(
            "mercury_deadlines",
            "Finished requests that had a deadline",
            ["outcome"],
            registry=registry,
        )

    def finished(self, ending: Ending, prompt_tokens: int, seconds: float) -> None:
        self._answer.observe(seconds)
        if ending.deadline_met is not None:
            self._deadlines.labels("met" if ending.deadline_met else "missed").inc()
        self._tokens.labels("prompt").inc(prompt_tokens)
        self._tokens.labels("cached").inc(ending.cached_tokens)
        self._tokens.labels("completion").inc(ending.completion_tokens)
        for quality, steps in ending.steps_by_quality.items():
            self._steps.labels(quality).inc(steps)

    def render(self, workers: Mapping[str, Sequence[WorkerStats]]) -> bytes:
        """`workers` is by model."""
        self._workers = workers
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Called by the registry during `render`."""
        replicas = GaugeMetricFamily(
            "mercury_replicas", "Replicas that answered this scrape", labels=["model"]
        )
        for model, workers in self._workers.items():
            replicas.add_metric([model], len(workers))
        yield replicas
        for field, kind, name, description in _WORKER_METRICS:
            family = kind(name, description, labels=["model", "replica"])
            for model, workers in self._workers.items():
                for worker in workers:
                    family.add_metric([model, worker.replica], getattr(worker, field))
            yield family
