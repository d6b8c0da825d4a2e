"""OpenTelemetry traces, built from a request's `RequestContext` when the request ends."""

import os
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mercury_serve import __version__
from mercury_serve.protocol.context import ChoiceTiming, RequestContext

_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_SEMANTIC_CONVENTIONS = {
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "completion_id": "gen_ai.response.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}
_FAILURES = ("server_error", "replica_lost", "engine_stalled", "not_ready", "request_quarantined")


class Tracing:
    """Exports a span for each HTTP request over OTLP, with a child span for each of its choices."""

    def __init__(self, endpoint: str | None) -> None:
        # These take tens of megabytes, so they are imported only if tracing is on.
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        name = os.environ.get("OTEL_SERVICE_NAME") or "mercury-serve"
        resource = Resource.create({"service.name": name, "service.version": __version__})
        url = endpoint and endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("mercury_serve")

    @classmethod
    def configured(cls, endpoint: str | None) -> "Tracing | None":
        return cls(endpoint) if endpoint or any(map(os.environ.get, _VARIABLES)) else None

    def begin(self, headers: Mapping[str, str], context: RequestContext) -> Span:
        parent = TraceContextTextMapPropagator().extract(headers)
        span = self._tracer.start_span("request", parent, SpanKind.SERVER)
        if span.is_recording():
            context.trace_id = format_trace_id(span.get_span_context().trace_id)
        return span

    def end(self, span: Span, context: RequestContext) -> None:
        facts = context.facts
        if span.is_recording():
            if facts["route"]:
                span.update_name(f"{facts['method']} {facts['route']}")
            span.set_attributes(_attributes(facts | {"request_id": context.id}))
            # The outcome counts too, because a stream that fails has already sent its 200.
            if facts.get("status", 0) >= 500 or facts.get("outcome") in _FAILURES:
                span.set_status(StatusCode.ERROR, facts.get("outcome"))
            for at, cause, tokens in context.failovers:
                span.add_event("failover", _attributes({"cause": cause, "tokens_kept": tokens}), at)
            for timing in context.timings:
                self._add_choice_span(timing, span)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()

    def _add_choice_span(self, timing: ChoiceTiming, parent: Span) -> None:
        facts = {"choice": timing.choice, "completion_tokens": timing.tokens}
        span = self._tracer.start_span(
            "generate",
            set_span_in_context(parent),
            attributes=_attributes(facts | (timing.stats._asdict() if timing.stats else {})),
            start_time=timing.started,
        )
        if timing.first_output:
            span.add_event("first_text", timestamp=timing.first_output)
        span.end(timing.ended)


def _attributes(facts: Mapping[str, Any]) -> dict[str, Any]:
    by_rung = {
        f"{kind}.{rung}": count
        for kind in ("steps", "tokens")
        for rung, count in facts.get(f"{kind}_by_quality", {}).items()
    }
    return {
        _SEMANTIC_CONVENTIONS.get(name, f"mercury.{name}"): value
        for name, value in {**facts, **by_rung}.items()
        if value is not None and not name.endswith("_by_quality")
    }
