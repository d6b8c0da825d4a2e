"""A Helm release on the node, as its operator and its callers see it."""

import base64
import json
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx

from mercury_serve.protocol.access import digest
from tests.pods.images import IMAGE
from tests.pods.operator import is_ready
from tests.support.load import unchanged_answers
from tests.support.servers import events_of, eventually, joined, saying

CLIENTS = 2
_MANY_SMALL_PROCESSES = """
for i in $(seq 60); do
    python -c 'import time; held = b"x" * 2**26; time.sleep(20)' &
    sleep .1
done
wait
"""


def wait_until(condition, seconds=600):
    return eventually(lambda: time.sleep(1) or condition(), seconds)


class Release:
    def __init__(self, plane, hub, values):
        environment = [{"name": "HF_ENDPOINT", "value": hub.url}]
        self.plane, self.values = (
            plane,
            values | {"image": {"repository": IMAGE}, "env": environment},
        )
        started = time.monotonic()
        self.helm("install")
        self.key = self.secret("m-keys")["api-key"]
        (service,) = wait_until(lambda: plane.listed("services"))
        self.url = f"http://{service['spec']['clusterIP']}:8000"
        wait_until(lambda: self.status(self.key) == 200)
        with self._client() as client:
            self.undisturbed = [self._ask(client, 0)]
            print(f"From helm install to a first answer: {time.monotonic() - started:.0f} s")
            self.undisturbed += [self._ask(client, number) for number in range(1, CLIENTS)]

    def helm(self, verb, **settings):
        values = self.values | {"settings": self.values["settings"] | settings}
        self.plane.run(f"helm {verb} m k8s --values -", [values])

    def secret(self, name):
        data = self.plane.get(f"secret {name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def pods(self, role):
        found = self.plane.listed(f"pods?labelSelector=app.kubernetes.io/component={role}")
        return {pod["metadata"]["name"]: pod for pod in found}

    def ready(self, role):
        return {name for name, pod in self.pods(role).items() if is_ready(pod)}

    def execute(self, pod, script):
        return self.plane.run(["kubectl", "exec", pod, "--", "bash", "-c", script], check=False)

    def exceed_memory(self, pod):
        """The kernel kills the largest process, so the memory is taken by many that are smaller."""
        self.execute(pod, _MANY_SMALL_PROCESSES)

    def status(self, key):
        with suppress(httpx.TransportError), self._client() as client:
            return client.get("/v1/models", headers=_bearer(key), timeout=5).status_code

    def rotate_key(self):
        """Adds a key to the Secret, moves the callers to it, and then removes the old one."""
        old, new = self.key, f"{self.key}-next"

        def store(*keys):
            listed = [{"name": f"k{len(key)}", "sha256": digest(key.encode())} for key in keys]
            data = {"api-key": keys[-1], "keys.yaml": json.dumps({"keys": listed})}
            patch = json.dumps({"stringData": data})
            self.plane.run(["kubectl", "patch", "secret", "m-keys", "--patch", patch])

        def everywhere(key, status):
            return all(self.status(key) == status for _ in range(20))

        store(old, new)
        wait_until(lambda: everywhere(new, 200))
        self.key = new
        store(new)
        wait_until(lambda: everywhere(old, 401))

    @contextmanager
    def streaming_load(self):
        """Every answer must arrive whole and unchanged. Clients keep their connections, and never retry."""
        with ExitStack() as stack:
            clients = [stack.enter_context(self._client()) for _ in self.undisturbed]
            with unchanged_answers(lambda at: self._ask(clients[at], at), self.undisturbed):
                yield

    def uninstall(self):
        self.plane.run("helm uninstall m")
        self.plane.run("kubectl delete pods,services,secrets --all --grace-period 1")

    def _client(self):
        return httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def _ask(self, client, number):
        body = {
            "model": "mercury-mini",
            "messages": saying(f"Tell story {number}."),
            "stream": True,
        }
        body |= {"max_tokens": 100, "ignore_eos": True, "seed": number, "quality": "high"}
        path = "/v1/chat/completions"
        with client.stream("POST", path, json=body, headers=_bearer(self.key)) as response:
            assert response.status_code == 200, response.read()
            events = events_of(response)
        assert events[-1].get("choices", [{}])[0].get("finish_reason") == "length", events[-1]
        return joined(events)


def _bearer(key):
    return {"authorization": f"Bearer {key}"}
