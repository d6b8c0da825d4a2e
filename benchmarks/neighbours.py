"""Times one tenant's short chat and `/health`, while another sends the largest input of each route.

python -m benchmarks.neighbours [--only NAME] [-- flags of `mercury serve`]
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx

from benchmarks.servers import Server, serving
from mercury_serve.protocol.access import digest

_BUSY, _OTHER = ({"x-api-key": name} for name in ("busy", "other"))
_AT_ONCE = 4
_CHAT = "/v1/chat/completions"
_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
_SHORT_CHAT = _HELLO | {"max_tokens": 16, "ignore_eos": True}


class Load(NamedTuple):
    route: str
    body: Callable[[float, str], dict[str, Any]]
    """Takes a share of the largest size, and the id of a stored item."""


def _words(count: float) -> str:
    return "word " * int(count)


def _turns(share: float) -> list[dict[str, Any]]:
    roles = ("user", "assistant") * int(8191 * share)
    return [{"role": role, "content": _words(40)} for role in (*roles, "user")]


def _references(share: float, item: str) -> list[dict[str, Any]]:
    return [*[{"id": item}] * int(16_000 * share), {"role": "user", "content": "And?"}]


def _questions(share: float) -> list[dict[str, Any]]:
    return [{"type": "predicate", "instructions": f"Is it {n}?"} for n in range(int(128 * share))]


def _tools(share: float) -> list[dict[str, Any]]:
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(30)}}
    return [{"name": f"t{n}", "input_schema": schema} for n in range(int(1024 * share))]


def _numbers(count: int) -> str:
    return " ".join(map(str, range(count)))


def _choices(share: float, **fields: Any) -> dict[str, Any]:
    return _HELLO | {"n": int(128 * share), "max_tokens": 64, **fields}


def _edit(share: float) -> dict[str, Any]:
    region = "<|code_to_edit|>\nx = <|cursor|>\n<|/code_to_edit|>"
    code = "y = 1\n" * int(1400 * share)
    content = f"<|current_file_content|>\n{code}{region}\n<|/current_file_content|>"
    return {"messages": [{"role": "user", "content": content}], "code_language": "python"}


def _rows(size: float) -> bytes:
    body = {"model": "mercury-mini", **_HELLO, "max_tokens": 1}
    row = json.dumps({"custom_id": "%09d", "url": _CHAT, "body": body}).encode() + b"\n"
    return b"".join(row % number for number in range(int(size / len(row % 0))))


_CUT = {"truncation": "auto", "max_tokens": 1}
LOADS = {
    "chat, many turns": Load(_CHAT, lambda s, _: {"messages": _turns(s), **_CUT}),
    "chat, a full context": Load(
        _CHAT,
        lambda s, _: {"messages": [{"role": "user", "content": _words(7900 * s)}], "max_tokens": 1},
    ),
    "completions": Load(
        "/v1/completions", lambda s, _: {"prompt": [_words(6400)] * int(128 * s), "max_tokens": 1}
    ),
    "completions, token ids": Load(
        "/v1/completions", lambda s, _: {"prompt": [[999] * 6400] * int(128 * s), "max_tokens": 1}
    ),
    "chat, many choices": Load(_CHAT, lambda s, _: _choices(s)),
    "chat, a prediction": Load(
        _CHAT, lambda s, _: _choices(s, prediction={"type": "content", "content": _numbers(8000)})
    ),
    "chat, allowed tokens": Load(
        _CHAT, lambda s, _: _choices(s, allowed_token_ids=[*range(3, 49_000)] * 10)
    ),
    "chat, a schema": Load(_CHAT, lambda s, _: _choices(s, guided_json={"enum": [*range(14_000)]})),
    "edits": Load("/v1/edit/completions", lambda s, _: _edit(s)),
    "infilling": Load(
        "/v1/fim/completions",
        lambda s, _: {"prompt": _words(3900 * s), "suffix": _words(3900 * s), "max_tokens": 1},
    ),
    "responses, references": Load(
        "/v1/responses", lambda s, item: {"input": _references(s, item), **_CUT}
    ),
    "responses, many turns": Load("/v1/responses", lambda s, _: {"input": _turns(s), **_CUT}),
    "messages, many turns": Load("/v1/messages", lambda s, _: {"messages": _turns(s), **_CUT}),
    "messages, many tools": Load(
        "/v1/messages", lambda s, _: _HELLO | {"tools": _tools(s), "max_tokens": 1}
    ),
    "decisions": Load(
        "/v1/decisions", lambda s, _: {"input": _words(7900), "questions": _questions(s)}
    ),
    "count tokens": Load("/v1/messages/count_tokens", lambda s, _: {"messages": _turns(s)}),
    "tokenize": Load("/tokenize", lambda s, _: {"prompt": _words(65_000 * s)}),
    "detokenize": Load("/detokenize", lambda s, _: {"tokens": [999] * int(65_000 * s)}),
    "nested JSON": Load(_CHAT, lambda s, _: _SHORT_CHAT | {"metadata": [[[]]] * int(690_000 * s)}),
    "files": Load("/v1/files", lambda s, _: {"file": _rows(200 * 2**20 * s)}),
    "batches": Load("/v1/batches", lambda s, _: {"file": _rows(200 * 2**20 * s)}),
}


def _send(
    url: str, name: str, share: float, model: dict[str, str], item: str, results: Any
) -> None:
    """Sends one load until it is ended. It has a process of its own, so that it delays no measurement."""
    load = LOADS[name]
    body = load.body(share, item)
    encoded = b"" if "file" in body else json.dumps(model | body).encode()
    http = httpx.Client(base_url=url, headers=_BUSY, timeout=None, trust_env=False)

    def repeat() -> None:
        while True:
            # Each request has its own salt, so that none finds its prompt in the prefix cache.
            salt = b'{"cache_salt": "%d", ' % time.time_ns() if "/v1/" in load.route else b"{"
            results.put(http.post(load.route, content=salt + encoded[1:]).status_code)

    def upload() -> None:
        while True:
            file = http.post("/v1/files", files=body, data={"purpose": "batch"})
            results.put(file.status_code)
            if load.route == "/v1/batches":
                job = {"endpoint": _CHAT, "completion_window": "24h"}
                http.post(load.route, json=job | {"input_file_id": file.json()["id"]})
                return
            http.delete(f"/v1/files/{file.json()['id']}")

    for _ in range(_AT_ONCE):
        threading.Thread(target=repeat if encoded else upload).start()
    results.put(None)
    threading.Event().wait()


def _longest_waits(server: Server, name: str, share: float, seconds: float) -> dict[str, Any]:
    http = httpx.Client(base_url=server.url, headers=_OTHER, timeout=None, trust_env=False)
    model = {"model": http.get("/v1/models").json()["data"][0]["id"]}
    first = {"input": "Hi", "max_output_tokens": 20, "top_logprobs": 20, "temperature": 0}
    item = http.post("/v1/responses", json=model | first, headers=_BUSY).json()["output"][0]["id"]

    def longest(method: str, route: str, body: Any = None) -> float:
        waits, until = [], time.monotonic() + seconds
        while (started := time.monotonic()) < until:
            http.request(method, route, json=body).raise_for_status()
            waits.append(time.monotonic() - started)
            time.sleep(0.2)
        return round(max(waits), 2)

    results: Any = multiprocessing.Queue()
    sender = multiprocessing.Process(
        target=_send, args=(server.url, name, share, model, item, results)
    )
    sender.start()
    results.get()
    with ThreadPoolExecutor(2) as pool:
        chat = pool.submit(longest, "POST", _CHAT, model | _SHORT_CHAT)
        health = pool.submit(longest, "GET", "/health")
    replies = [results.get() for _ in range(results.qsize())]
    sender.kill()
    while "mercury_requests_in_flight 0" not in http.get("/metrics").text:
        time.sleep(0.2)
    return {
        "chat_s": chat.result(),
        "health_s": health.result(),
        "requests_a_second": round(len(replies) / seconds, 2),
        "statuses": sorted(set(replies)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LOADS, action="append")
    parser.add_argument("--share", type=float, default=1.0, help="of each route's largest input")
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    keys = [{"name": name, "sha256": digest(name.encode())} for name in ("busy", "other")]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MERCURY_KEYS=json.dumps(keys), MERCURY_BATCH_STORE=f"{folder}/store")
        with serving(*options.flags) as server:
            for name in options.only or LOADS:
                waits = _longest_waits(server, name, options.share, options.seconds)
                print(name, json.dumps(waits), flush=True)


if __name__ == "__main__":
    main()
