"""Prometheus metrics: requests as this gateway saw them, and each worker's state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mercury_engines.sampling import RUNGS
from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.replica import ReplicaStats
from mercury_serve.protocol.responses import ResponseBuilder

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
# A series that first appears at 1 shows no increase, so those that alerts watch start at 0.
_OUTCOMES = (
    "stop", "length", "cancelled", "overloaded", "deadline_unreachable", "server_error",
    "replica_lost", "not_ready", "request_quarantined",
)  # fmt: skip


class ModelState(NamedTuple):
    workers: Sequence[ReplicaStats]
    wanted: int


class Metrics:
    def __init__(self, models: Sequence[str], gateway: str | None = None) -> None:
        """With several gateways, each one's counts are labelled with its name."""
        self._label = {"gateway": gateway} if gateway else {}
        self._registry = registry = CollectorRegistry()

        def counter(name: str, description: str, label: str, values: Sequence[str]) -> Counter:
            family = Counter(name, description, ["model", label], registry=registry)
            for model, value in product(models, values):
                family.labels(model, value)
            return family

        def seconds(name: str, description: str) -> Histogram:
            family = Histogram(name, description, ["model"], buckets=_SECONDS, registry=registry)
            for model in models:
                family.labels(model)
            return family

        self._requests = counter(
            "mercury_requests",
            "Completion requests, by finish reason or error code",
            "outcome",
            _OUTCOMES,
        )
        self.in_flight = Gauge(
            "mercury_requests_in_flight", "Requests being answered", registry=registry
        )
        self.first_token = seconds(
            "mercury_first_token_seconds", "Arrival to a stream's first text"
        )
        self._answer = seconds("mercury_answer_seconds", "Arrival to the last token")
        self._queue = seconds("mercury_queue_seconds", "Time in a replica before the first step")
        self._tokens = counter(
            "mercury_tokens",
            "Tokens of finished requests",
            "kind",
            ("prompt", "cached", "completion"),
        )
        self._steps = counter(
            "mercury_request_steps", "Steps of finished requests", "quality", RUNGS
        )
        self._deadlines = counter(
            "mercury_deadlines",
            "Requests that had a deadline, those abandoned after it included",
            "outcome",
            ("met", "missed"),
        )
        self.failovers = counter(
            "mercury_failovers", "Answers whose replica was lost", "outcome", ("moved", "given_up")
        )
        self._rejected = Gauge(
            "mercury_settings_rejected",
            "1 while the newest settings are refused, and older ones apply",
            ["source"],
            registry=registry,
        )
        for source in ("keys_file", "settings"):
            self._rejected.labels(source)
        self._rows = Counter(
            "mercury_batch_rows", "Rows of batch jobs", ["outcome"], registry=registry
        )
        self._key_requests = Counter(
            "mercury_key_requests",
            "Requests of each key",
            ["tenant", "key", "outcome"],
            registry=registry,
        )
        self._key_tokens = Counter(
            "mercury_key_tokens",
            "Tokens of each key, unfinished requests included",
            ["tenant", "key", "kind"],
            registry=registry,
        )

    def rejected(self, source: str, is_rejected: bool) -> None:
        self._rejected.labels(source).set(is_rejected)

    def count(self, outcome: str, model: str, tenant: str | None, key: str | None) -> None:
        self._requests.labels(model, outcome).inc()
        if key:
            self._key_requests.labels(tenant, key, outcome).inc()

    def missed_deadline(self, model: str) -> None:
        """For a request that ended late with no answer."""
        self._deadlines.labels(model, "missed").inc()

    def answered(self, reply: ResponseBuilder, seconds: float) -> None:
        model = reply.model
        self._answer.labels(model).observe(seconds)
        if reply.deadline_met is not None:
            self._deadlines.labels(model, "met" if reply.deadline_met else "missed").inc()
        for kind, tokens in _tokens(reply).items():
            self._tokens.labels(model, kind).inc(tokens)
        for choice in reply.choices.values():
            self._queue.labels(model).observe(choice.stats.queue_ms / 1000)
            for quality, steps in choice.stats.steps_by_quality.items():
                self._steps.labels(model, quality).inc(steps)

    def ended(self, reply: ResponseBuilder, outcome: str, key: Key | None) -> int:
        """Returns the tokens to charge: none for a request that the service refused or failed at once."""
        self.count(outcome, reply.model, tenant_of(key), key.name if key else None)
        if not reply.choices and outcome != "cancelled":
            return 0
        tokens = _tokens(reply)
        self._count_tokens(key, tokens)
        return tokens["prompt"] + tokens["completion"]

    def charged(self, key: Key | None, outcome: str, usage: Mapping[str, int]) -> None:
        """For a row of a batch job."""
        self._rows.labels(outcome).inc()
        self._count_tokens(key, {k: usage.get(f"{k}_tokens", 0) for k in ("prompt", "completion")})

    def _count_tokens(self, key: Key | None, tokens: Mapping[str, int]) -> None:
        if key:
            for kind, count in tokens.items():
                self._key_tokens.labels(tenant_of(key), key.name, kind).inc(count)

    def counts(self) -> list[Metric]:
        families = list(self._registry.collect())
        for family in families:
            family.samples = [s._replace(labels=s.labels | self._label) for s in family.samples]
        return families

    def render(
        self,
        fleets: Mapping[str, ModelState],
        gateways: Sequence[Sequence[Metric]],
        shows: Callable[[Mapping[str, str]], bool],
    ) -> bytes:
        """`fleets` is by model, and `gateways` holds the `counts` of all, if there are several.

        `shows` says of a sample's labels whether the reader may see it.
        """
        first, *others = gateways or [self.counts()]
        for families in others:
            for family, other in zip(first, families, strict=True):
                family.samples += other.samples
        families = [*first, *_of_fleets(fleets)]
        for family in families:
            family.samples = [sample for sample in family.samples if shows(sample.labels)]
        return generate_latest(_Collected(families))


class _Collected(NamedTuple):
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families


def _tokens(reply: ResponseBuilder) -> dict[str, int]:
    usage = reply.usage()
    return {
        "prompt": usage["prompt_tokens"],
        "cached": usage["prompt_tokens_details"]["cached_tokens"],
        "completion": usage["completion_tokens"],
    }


def _of_fleets(by_model: Mapping[str, ModelState]) -> Iterator[Metric]:
    running = GaugeMetricFamily(
        "mercury_replicas", "Replicas that answered this scrape", labels=["model"]
    )
    wanted = GaugeMetricFamily(
        "mercury_replicas_wanted", "Replicas that run, start, or wait for a node", labels=["model"]
    )
    for model, client in by_model.items():
        running.add_metric([model], len(client.workers))
        wanted.add_metric([model], client.wanted)
    yield from (running, wanted)
    for field, kind, name, description in _WORKER_METRICS:
        family = kind(name, description, labels=["model", "replica"])
        for model, client in by_model.items():
            for worker in client.workers:
                family.add_metric([model, worker.replica], getattr(worker, field))
        yield family
