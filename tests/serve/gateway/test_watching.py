"""Request ids, JSON logs and traces."""

import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from mercury_serve.config import Settings
from mercury_serve.logs import REQUESTS, configure_logs
from mercury_serve.protocol.access import digest
from tests.support.checkpoints import EOS
from tests.support.servers import eventually, json_lines, saying

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Reads the JSON lines written so far."""
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logs(Settings(log_format="json", log_file=tmp_path / "log"))
    yield lambda: json_lines((tmp_path / "log").read_text())
    logging.root.handlers[0].close()
    REQUESTS.setLevel(logging.NOTSET)


@pytest.fixture
def collector(monkeypatch):
    """An OTLP endpoint, and the spans that it has been sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def test_a_callers_request_id_is_kept_only_if_it_is_plain(serve_script):
    server, _ = serve_script([*b"ok", EOS])

    def id_for(given, route="/v1/models"):
        return server.http.get(route, headers={"x-request-id": given}).headers["x-request-id"]

    assert id_for("job-7:a") == id_for("job-7:a", "/nowhere") == "job-7:a"
    made = {id_for(given) for given in ('a" b', "x" * 129, "")}
    assert [len(each) for each in made] == [32] * 3


def test_each_request_has_one_json_line_without_its_text_or_key(serve_script, log):
    server, _ = serve_script([*b"sesame", EOS], keys=[{"name": "bot", "sha256": digest(b"hush")}])
    refused = server.chat()
    server.http.headers["authorization"] = "Bearer hush"
    answered = server.chat(messages=saying("private"))
    eventually(lambda: len(log()) == 2)
    server.health()
    server.http.get("/private")
    lines = eventually(lambda: len(found := log()) == 3 and found)
    assert [(line["status"], line["outcome"]) for line in lines] == [
        (401, "invalid_api_key"),
        (200, "stop"),
        (404, "unknown_route"),
    ]
    assert [line["request_id"] for line in lines[:2]] == [
        reply.headers["x-request-id"] for reply in (refused, answered)
    ]
    facts = {"key": "bot", "model": "tiny", "completion_tokens": 7, "route": "/v1/chat/completions"}
    assert facts.items() <= lines[1].items()
    assert not any(word in str(lines) for word in ("private", "sesame", "hush"))


def test_a_failure_in_the_engine_is_logged_with_its_request(serve_script, log):
    server, loop = serve_script([*b"ok", EOS])
    loop.backend.failures = 1
    request_id = server.chat().headers["x-request-id"]
    lines = eventually(lambda: (found := log())[-1].get("status") == 500 and found)
    (error,) = [line for line in lines if "scripted failure" in str(line)]
    assert error["request_ids"] == [lines[-1]["request_id"]] == [request_id]


def test_a_request_is_traced_under_its_callers_span(collector, serve_script, log):
    endpoint, spans = collector
    server, _ = serve_script([*b"ok", EOS], otlp_endpoint=endpoint)
    server.health()
    server.http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
    server.chat(n=2, messages=saying("private"))
    *choices, request = eventually(lambda: len(spans) == 3 and spans)
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/chat/completions", PARENT)
    assert attributes(request)["gen_ai.usage.output_tokens"] == 6
    assert {(span.trace_id.hex(), span.parent_span_id) for span in choices} == {
        (TRACE, request.span_id)
    }
    assert sorted(attributes(span)["mercury.choice"] for span in choices) == [0, 1]
    assert "private" not in str(spans)
    assert eventually(log)[0]["trace_id"] == TRACE
