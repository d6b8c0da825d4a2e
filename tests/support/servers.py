"""Servers on loopback: scripted ones on a thread, and the real command in a process."""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import openai
import psutil
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from mercury_serve.batch.service import batch_service
from mercury_serve.config import Settings
from mercury_serve.deploy.process import bind, free_port, listen
from mercury_serve.gateway.app import Api
from mercury_serve.gateway.core.models import ServedModel
from mercury_serve.replica.async_engine import AsyncEngine
from mercury_serve.store import open_store
from mercury_serve.text.model_text import ModelText
from tests.support.scripted import scripted_profile

MERCURY = [sys.executable, "-m", "mercury_serve"]
OPERATOR = "the operator's key"
HELLO = [{"role": "user", "content": "Hello"}]


def eventually(condition, seconds=60):
    """The limit only ends a failing test: nothing here measures speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def events_of(response):
    """The JSON events of a stream, checking that it ends as it should."""
    *events, done = [
        line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: ")
    ]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


def joined(events, part="content"):
    return "".join(
        choice["delta"].get(part) or "" for event in events for choice in event["choices"]
    )


def choice_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["code"], error["param"]


def saying(content):
    return [{"role": "user", "content": content}]


@dataclass
class Endpoint:
    port: int

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def chat(self, **fields):
        return self.http.post(
            "/v1/chat/completions", json={"model": "tiny", "messages": HELLO} | fields
        )

    def post(self, route, **fields):
        return self.http.post(route, json={"model": "tiny"} | fields)

    def events(self, **fields):
        with self.stream(**fields) as response:
            assert response.status_code == 200, response.read()
            return events_of(response)

    def stream(self, **fields):
        body = {"model": "tiny", "messages": HELLO, "stream": True} | fields
        return self.http.stream("POST", "/v1/chat/completions", json=body)

    def abandonable(self, **fields):
        """A socket on which a chat request has been sent."""
        body = json.dumps({"model": "tiny", "messages": HELLO} | fields).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        connection.sendall(head.encode() + body)
        return connection

    def health(self):
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def metrics(self):
        return self.http.get("/metrics", headers={"authorization": f"Bearer {OPERATOR}"}).text

    def metric(self, name, **labels):
        samples = [
            s for family in text_string_to_metric_families(self.metrics()) for s in family.samples
        ]
        assert labels or any(s.name == name for s in samples), f"no metric {name}"
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def is_idle(self):
        busy = ("requests_in_flight", "sequences_running", "sequences_waiting", "kv_pages_used")
        return not any(self.metric(f"mercury_{name}") for name in busy)


@contextmanager
def scripted_server(folder, loop, max_requests=256, behind=None, **options):
    settings = Settings(
        model=str(folder), served_model_name="tiny", **{"metrics_key": OPERATOR} | options
    )
    text = ModelText.load(settings)
    worker = AsyncEngine(
        loop,
        text.tokenizer,
        scripted_profile(loop),
        name="local",
        max_requests=max_requests,
        stall_seconds=settings.stall_seconds,
    )
    with serving(settings, text, worker, behind) as endpoint:
        try:
            yield endpoint
        finally:
            loop.backend.running.set()


@contextmanager
def serving(settings, text, worker, behind=None):
    """`behind` makes a fleet of the worker."""
    model = ServedModel(settings, text, behind(worker) if behind else worker)
    api = Api([model], open_store(settings), batch_service)
    server = uvicorn.Server(uvicorn.Config(api.app, log_level="critical"))
    with bind("127.0.0.1", 0) as listener:
        listen(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        endpoint = Endpoint(listener.getsockname()[1])
        try:
            yield endpoint
        finally:
            endpoint.http.close()
            endpoint.openai.close()
            server.should_exit = server.force_exit = True
            thread.join()
            worker.close()


@contextmanager
def mercury_serve(folder, *flags, endpoint=None, **variables):
    """Yields the endpoint and the process of `mercury serve`, once it is healthy."""
    endpoint = endpoint or Endpoint(free_port())
    model = [folder, "--served-model-name", "tiny"] if folder else []
    command = [*MERCURY, "serve", *map(str, [*model, "--port", endpoint.port, *flags])]
    process = psutil.Popen(
        command,
        env=os.environ | {"MERCURY_METRICS_KEY": OPERATOR} | variables,
        start_new_session=True,
    )
    try:
        eventually(lambda: process.poll() is not None or endpoint.health() == 200, 240)
        assert process.poll() is None, "the server ended while starting"
        yield endpoint, process
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)
            for survivor in psutil.wait_procs(family, timeout=30)[1]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


def descendants_titled(title):
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if title in "".join(child.cmdline()[:1]):
                found.append(child)
    return found


def none_survive(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def write_rows(path, count, **fields):
    """An OpenAI batch file, whose row `i` has the id `r{i}`."""
    rows = (
        {
            "custom_id": f"r{i}",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"model": "tiny", "messages": saying(f"Question {i}"), **fields},
        }
        for i in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def run_mercury(*arguments, stdin="", **variables):
    command = [*MERCURY, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=os.environ | variables
    )


@contextmanager
def loopback_only():
    """Where permitted, give this thread and its children a network with nothing but loopback.

    Some of Ray's ports cannot be kept off other interfaces. It also proves that starting needs no network.
    """
    new_network, set_flags, up = 0x40000000, 0x8914, 0x1
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original:
        isolated = libc.unshare(new_network) == 0
        try:
            if isolated:
                with socket.socket() as handle:
                    fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
            yield
        finally:
            if isolated:
                libc.setns(original.fileno(), new_network)
