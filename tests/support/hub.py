"""A stand-in for the Hugging Face Hub, which serves folders file by file and, like some mirrors, lists none."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self, host):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.commits = {}
        """For each model, its folders by commit. The last is `main`."""
        self.fault = lambda file: None
        """Takes a file's name. It may return a status and an error code."""
        self.transfer_faults = []
        """The statuses with which the next downloads of files that exist fail."""


@contextmanager
def hub_on(host="127.0.0.1"):
    with Hub(host) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?"
        repo, verb, revision, name = re.fullmatch(pattern, urlsplit(self.path).path).groups("")
        commits = self.server.commits.get(repo, {})
        commit = next(reversed(commits), None) if revision in ("", "main") else revision
        if fault := self.server.fault(name):
            return self._send(fault[0], {"X-Error-Code": fault[1]})
        if not commits:
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files = {path.name: path for path in commits[commit].iterdir()}
        if verb in ("", "revision"):
            siblings = [{"rfilename": each} for each in files]
            return self._send(200, {}, {"id": repo, "sha": commit, "siblings": siblings})
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET" and self.server.transfer_faults:
            return self._send(self.server.transfer_faults.pop(), {})
        etag = hashlib.sha1(f"{commit}/{name}".encode()).hexdigest()
        return self._send(200, {"X-Repo-Commit": commit, "ETag": etag}, file=files[name])

    do_HEAD = do_GET

    def _send(self, status, headers, value=None, file=None):
        body = json.dumps(value or {}).encode()
        self.send_response(status)
        for name, text in headers.items():
            self.send_header(name, text)
        self.send_header("Content-Length", file.stat().st_size if file else len(body))
        self.end_headers()
        if self.command == "GET" and file:
            with file.open("rb") as source:
                shutil.copyfileobj(source, self.wfile)
        elif self.command == "GET":
            self.wfile.write(body)
