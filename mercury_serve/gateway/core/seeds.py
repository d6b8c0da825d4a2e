"""Repeatable seeds for the requests that bring none, on a server with the setting `seed`."""

import hashlib
import threading
from collections import Counter

from mercury_serve.protocol.replica import ReplicaRequest


class Seeds:
    """A seed depends on the prompt and on how often that has come, so other requests hardly ever change it."""

    def __init__(self) -> None:
        self._seen: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def next_for(self, request: ReplicaRequest, server_seed: int) -> int:
        prompt = hashlib.sha256(f"{server_seed} {request.tenant} {request.prompt}".encode())
        # Prompts share 65,536 counters, which bounds the memory.
        with self._lock:
            self._seen[counter := prompt.digest()[:2]] += 1
            prompt.update(b"%d" % self._seen[counter])
        return int.from_bytes(prompt.digest()[:7])
