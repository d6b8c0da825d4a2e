"""Prometheus metrics, of the requests that this gateway handled and of each replica's state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mercury_engines.sampling import RUNGS
from mercury_serve.gateway.core.reply import Reply
from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.objectives import NAMES, Objectives
from mercury_serve.protocol.replica import ReplicaStats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# These map a field of `ReplicaStats` to its metric's name and description.
_REPLICA_GAUGES = {
    "running": ("mercury_sequences_running", "Sequences in the batch"),
    "waiting": ("mercury_sequences_waiting", "Sequences queued for the batch"),
    "kv_pages_used": ("mercury_kv_pages_used", "Cache pages held by sequences"),
    "demand": ("mercury_demand", "Work asked for at full quality; 1 fills the replica"),
    "kv_pages": ("mercury_kv_pages", "Cache pages in all"),
}
_REPLICA_COUNTERS = {
    "steps": ("mercury_engine_steps", "Passes of the model, over whole batches"),
    "preemptions": ("mercury_preemptions", "Sequences restarted for lack of pages"),
    "graph_failures": ("mercury_graph_failures", "Shapes whose CUDA graph could not be captured"),
}
_TOKEN_KINDS = ("prompt", "cached", "completion")
# A series that first appears at 1 shows no increase, so those that alerts watch start at 0.
_OUTCOMES = (
    "stop", "length", "cancelled", "overloaded", "deadline_unreachable", "server_error",
    "replica_lost", "not_ready", "request_quarantined",
)  # fmt: skip


class ModelState(NamedTuple):
    """A model's responding replicas, and the number of replicas that it should have."""

    replicas: Sequence[ReplicaStats]
    wanted: int


class Metrics:
    """One gateway's counters and histograms. `render` adds those of the other gateways and the replicas."""

    def __init__(self, models: Sequence[str], gateway: str | None = None) -> None:
        """With several gateways, `gateway` is this one's name, which labels its samples."""
        self._label = {"gateway": gateway} if gateway else {}
        self._registry = registry = CollectorRegistry()
        new_counter = partial(Counter, registry=registry)
        new_gauge = partial(Gauge, registry=registry)

        def counter(name: str, description: str, label: str, values: Sequence[str]) -> Counter:
            family = new_counter(name, description, ["model", label])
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
        self.in_flight = new_gauge("mercury_requests_in_flight", "Requests being answered")
        self.ttft = seconds("mercury_first_token_seconds", "Arrival to a stream's first text")
        self.inter_token = seconds("mercury_inter_token_seconds", "Between a stream's outputs")
        self._tpot = seconds(
            "mercury_time_per_token_seconds", "A stream's mean time per token after the first"
        )
        self._answer = seconds("mercury_answer_seconds", "Arrival to the last token")
        self._queue = seconds("mercury_queue_seconds", "Time in a replica before the first step")
        self._tokens = counter(
            "mercury_tokens", "Tokens of finished requests", "kind", _TOKEN_KINDS
        )
        self._steps = counter(
            "mercury_request_steps", "Steps of finished requests", "quality", RUNGS
        )
        self._rung_tokens = counter(
            "mercury_request_tokens", "Output tokens of finished requests", "quality", RUNGS
        )
        self._objectives = counter(
            "mercury_objectives",
            "Requests that had objectives. Those that met them all are the goodput",
            "outcome",
            ("met", "missed"),
        )
        self._misses = counter(
            "mercury_objective_misses", "Objectives that were missed", "objective", NAMES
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
        self._rejected = new_gauge(
            "mercury_settings_rejected",
            "1 while the newest settings are refused, and older ones apply",
            ["source"],
        )
        for source in ("keys_file", "settings"):
            self._rejected.labels(source)
        self._rows = new_counter("mercury_batch_rows", "Rows of batch jobs", ["outcome"])
        self._key_requests = new_counter(
            "mercury_key_requests", "Requests of each key", ["tenant", "key", "outcome"]
        )
        self._key_tokens = new_counter(
            "mercury_key_tokens",
            "Tokens of each key, unfinished requests included",
            ["tenant", "key", "kind"],
        )

    def rejected(self, source: str, is_rejected: bool) -> None:
        self._rejected.labels(source).set(is_rejected)

    def count(self, outcome: str, model: str, tenant: str | None, key: str | None) -> None:
        self._requests.labels(model, outcome).inc()
        if key:
            self._key_requests.labels(tenant, key, outcome).inc()

    def unanswered(self, model: str, verdicts: Mapping[str, bool], outcome: str) -> None:
        """Counts a request that ended without an answer. Only a caller who left in time has missed nothing."""
        if verdicts and not (outcome == "cancelled" and all(verdicts.values())):
            self._judge(model, verdicts, False)
        is_refused = outcome in ("overloaded", "deadline_unreachable")
        if verdicts.get("deadline") is False and not is_refused:
            self._deadlines.labels(model, "missed").inc()

    def answered(self, reply: Reply, taken: Objectives, is_stream: bool) -> None:
        model, verdicts = reply.model, reply.verdicts
        self._answer.labels(model).observe(taken.deadline)
        if is_stream and taken.tpot:
            self._tpot.labels(model).observe(taken.tpot)
        if verdicts:
            self._judge(model, verdicts, all(verdicts.values()))
        if "deadline" in verdicts:
            self._deadlines.labels(model, "met" if verdicts["deadline"] else "missed").inc()
        for kind, tokens in _tokens(reply).items():
            self._tokens.labels(model, kind).inc(tokens)
        for choice in reply.choices.values():
            self._queue.labels(model).observe(choice.stats.queue_ms / 1000)
            for quality, steps in choice.stats.steps_by_quality.items():
                self._steps.labels(model, quality).inc(steps)
            for quality, tokens in choice.tokens_by_quality.items():
                self._rung_tokens.labels(model, quality).inc(tokens)

    def _judge(self, model: str, verdicts: Mapping[str, bool], is_met: bool) -> None:
        self._objectives.labels(model, "met" if is_met else "missed").inc()
        for name, has_met in verdicts.items():
            self._misses.labels(model, name).inc(not has_met)

    def ended(self, reply: Reply, outcome: str, key: Key | None) -> int:
        """Counts any request's end. Returns the tokens to charge: none if it was refused or failed at once."""
        self.count(outcome, reply.model, tenant_of(key), key.name if key else None)
        if not reply.choices and outcome != "cancelled":
            return 0
        tokens = _tokens(reply)
        self._count_tokens(key, tokens)
        return tokens["prompt"] + tokens["completion"]

    def charged(self, key: Key | None, outcome: str, usage: Mapping[str, int]) -> None:
        """Counts one row of a batch job, and its tokens."""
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
        states: Mapping[str, ModelState],
        gateways: Sequence[Sequence[Metric]],
        is_visible: Callable[[Mapping[str, str]], bool],
    ) -> bytes:
        """Returns the page for `/metrics`, with only the samples whose labels pass `is_visible`.

        `states` is keyed by model. If there are several gateways, `gateways` holds the `counts` of them all.
        """
        first, *others = gateways or [self.counts()]
        for families in others:
            for family, other in zip(first, families, strict=True):
                family.samples += other.samples
        families = [*first, *_replica_metrics(states)]
        for family in families:
            family.samples = [sample for sample in family.samples if is_visible(sample.labels)]
        return generate_latest(_Collected(families))


class _Collected(NamedTuple):
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families


def _tokens(reply: Reply) -> dict[str, int]:
    usage = reply.usage()
    return {kind: getattr(usage, kind) for kind in _TOKEN_KINDS}


def _replica_metrics(states: Mapping[str, ModelState]) -> Iterator[Metric]:
    running = GaugeMetricFamily(
        "mercury_replicas", "Replicas that answered this scrape", labels=["model"]
    )
    wanted = GaugeMetricFamily(
        "mercury_replicas_wanted", "Replicas that run, start, or wait for a node", labels=["model"]
    )
    for model, state in states.items():
        running.add_metric([model], len(state.replicas))
        wanted.add_metric([model], state.wanted)
    yield from (running, wanted)
    for field, (name, description) in (_REPLICA_GAUGES | _REPLICA_COUNTERS).items():
        kind = GaugeMetricFamily if field in _REPLICA_GAUGES else CounterMetricFamily
        family = kind(name, description, labels=["model", "replica"])
        for model, state in states.items():
            for stats in state.replicas:
                family.add_metric([model, stats.replica], getattr(stats, field))
        yield family
