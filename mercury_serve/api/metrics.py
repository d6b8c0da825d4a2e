"""Prometheus metrics: requests as this gateway saw them, and each worker's state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mercury_serve.protocol.generation import WorkerStats
from mercury_serve.protocol.replies import Reply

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
    def __init__(self, gateway: str | None = None) -> None:
        """With several gateways, each one's counts are labelled with its name."""
        self._label = {"gateway": gateway} if gateway else {}
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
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
        self._rows = Counter(
            "mercury_batch_rows", "Rows of batch jobs", ["outcome"], registry=registry
        )
        self._key_requests = Counter(
            "mercury_key_requests", "Requests of each key", ["key", "outcome"], registry=registry
        )
        self._key_tokens = Counter(
            "mercury_key_tokens",
            "Tokens of each key, unfinished requests included",
            ["key", "kind"],
            registry=registry,
        )

    def count(self, outcome: str, key: str | None) -> None:
        self._requests.labels(outcome).inc()
        if key:
            self._key_requests.labels(key, outcome).inc()

    def answered(self, reply: Reply, seconds: float) -> None:
        self._answer.observe(seconds)
        if reply.deadline_met is not None:
            self._deadlines.labels("met" if reply.deadline_met else "missed").inc()
        for kind, tokens in _tokens(reply).items():
            self._tokens.labels(kind).inc(tokens)
        for choice in reply.choices.values():
            for quality, steps in choice.tally.steps_by_quality.items():
                self._steps.labels(quality).inc(steps)

    def ended(self, reply: Reply, outcome: str, key: str | None) -> int:
        """Returns the tokens to charge: none for a request that the service refused or failed at once."""
        self.count(outcome, key)
        if not reply.choices and outcome != "cancelled":
            return 0
        tokens = _tokens(reply)
        for kind, count in tokens.items() if key else ():
            self._key_tokens.labels(key, kind).inc(count)
        return tokens["prompt"] + tokens["completion"]

    def charged(self, key: str | None, outcome: str, usage: Mapping[str, int]) -> None:
        """For a row of a batch job."""
        self._rows.labels(outcome).inc()
        for kind in ("prompt", "completion") if key else ():
            self._key_tokens.labels(key, kind).inc(usage.get(f"{kind}_tokens", 0))

    def counts(self) -> list[Metric]:
        families = list(self._registry.collect())
        for family in families:
            family.samples = [s._replace(labels=s.labels | self._label) for s in family.samples]
        return families

    def render(
        self, workers: Mapping[str, Sequence[WorkerStats]], gateways: Sequence[Sequence[Metric]]
    ) -> bytes:
        """`workers` is by model, and `gateways` holds the `counts` of all, if there are several."""
        first, *others = gateways or [self.counts()]
        for families in others:
            for family, other in zip(first, families, strict=True):
                family.samples += other.samples
        return generate_latest(_Collected([*first, *_of_workers(workers)]))


class _Collected(NamedTuple):
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families


def _tokens(reply: Reply) -> dict[str, int]:
    usage = reply.usage()
    return {
        "prompt": usage["prompt_tokens"],
        "cached": usage["prompt_tokens_details"]["cached_tokens"],
        "completion": usage["completion_tokens"],
    }


def _of_workers(by_model: Mapping[str, Sequence[WorkerStats]]) -> Iterator[Metric]:
    replicas = GaugeMetricFamily(
        "mercury_replicas", "Replicas that answered this scrape", labels=["model"]
    )
    for model, workers in by_model.items():
        replicas.add_metric([model], len(workers))
    yield replicas
    for field, kind, name, description in _WORKER_METRICS:
        family = kind(name, description, labels=["model", "replica"])
        for model, workers in by_model.items():
            for worker in workers:
                family.add_metric([model, worker.replica], getattr(worker, field))
        yield family
