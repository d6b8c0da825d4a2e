"""The Helm chart's hook, which does before each install, upgrade and rollback what a template cannot.

`k8s/templates/hook.yaml` runs it with a plan in JSON, and grants it what it needs of Kubernetes' API.
"""

import base64
import json
import os
import secrets
import ssl
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from mercury_engines import MercuryError
from mercury_engines.models.source import hub_commit
from mercury_serve.deploy.process import base_url
from mercury_serve.protocol.access import digest

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Neither Helm nor Argo CD may delete a Secret that an older chart rendered, and this one does not.
_KEEP = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false"}

Json = dict[str, Any]


@dataclass(frozen=True)
class Namespace:
    """One namespace of a Kubernetes API server."""

    server: str
    name: str
    token: str
    authority: Path

    def call(self, method: str, path: str, body: object = None, media_type: str = "") -> Json:
        """Returns the object, or an empty one if there is none. `path` is like `api/v1:secrets/name`."""
        group, _, rest = path.partition(":")
        url = f"{self.server}/{group}/namespaces/{self.name}/{rest}"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": media_type}
        request = Request(url, json.dumps(body).encode() if body else None, headers, method=method)
        tls = HTTPSHandler(context=ssl.create_default_context(cafile=self.authority))
        try:
            with build_opener(tls, ProxyHandler({})).open(request, timeout=60) as response:
                return dict(json.load(response))
        except HTTPError as error:
            if error.code == 404 and method == "GET":
                return {}
            raise MercuryError(f"{method} {rest} failed: {error.read().decode()}") from None

    def secret(self, name: str) -> dict[str, str]:
        data = self.call("GET", f"api/v1:secrets/{name}").get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def keep_secret(self, name: str, data: Mapping[str, str]) -> None:
        encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
        metadata = {"name": name, "annotations": _KEEP}
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": encoded}
        path = f"api/v1:secrets/{name}?fieldManager=mercury-serve&force=true"
        self.call("PATCH", path, body, "application/apply-patch+yaml")


def generate_api_key(namespace: Namespace, name: str) -> None:
    """Makes a key only if there is none. `lookup` cannot tell that under `helm template`, as in Argo CD."""
    data = namespace.secret(name)
    if "api-key" not in data:
        key = f"msk-{secrets.token_urlsafe(32)}"
        listed = {"keys": [{"name": "default", "sha256": digest(key.encode())}]}
        data = {"api-key": key, "keys.yaml": json.dumps(listed)}
    namespace.keep_secret(name, data)


def remove_generated_api_key(namespace: Namespace, name: str) -> None:
    """Frees the Secret's name for the one that Helm renders from `settings.keys`."""
    if "api-key" in namespace.secret(name):
        namespace.call("DELETE", f"api/v1:secrets/{name}")


def generate_metrics_key(namespace: Namespace, name: str) -> None:
    namespace.keep_secret(name, {"key": secrets.token_urlsafe(32)} | namespace.secret(name))


def pin_revisions(namespace: Namespace, name: str, models: Sequence[Mapping[str, str]]) -> None:
    """Records each model's commit when it is first deployed, so that later pods and rollbacks load the same."""
    pinned = json.loads(namespace.secret(name).get("commits", "{}"))
    for entry in models:
        key = f"{entry['model']}@{entry.get('revision') or 'main'}"
        if commit := pinned.get(key) or hub_commit(entry["model"], entry.get("revision")):
            pinned[key] = commit
            print(f"{key} is commit {commit}")
    namespace.keep_secret(name, {"commits": json.dumps(pinned)})


def set_pod_bounds(namespace: Namespace, service: str, bounds: Mapping[str, Json]) -> None:
    """Gives the live RayClusters their new pod counts, which KubeRay ignores in a RayService's changes."""
    status = namespace.call("GET", f"apis/ray.io/v1:rayservices/{service}").get("status", {})
    for role in ("activeServiceStatus", "pendingServiceStatus"):
        if not (name := status.get(role, {}).get("rayClusterName")):
            continue
        path = f"apis/ray.io/v1:rayclusters/{name}"
        groups = namespace.call("GET", path).get("spec", {}).get("workerGroupSpecs", [])
        patch = [
            {"op": "add", "path": f"/spec/workerGroupSpecs/{index}/{field}", "value": value}
            for index, group in enumerate(groups)
            for field, value in bounds.get(group["groupName"], {}).items()
        ]
        if patch:
            namespace.call("PATCH", path, patch, "application/json-patch+json")


def run(namespace: Namespace, plan: Json) -> None:
    """`plan` maps the name of each step to its arguments."""
    steps = (
        generate_api_key,
        remove_generated_api_key,
        generate_metrics_key,
        pin_revisions,
        set_pod_bounds,
    )
    for step in steps:
        if step.__name__ in plan:
            step(namespace, *plan[step.__name__])


if __name__ == "__main__":
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    own_name, token = ((_ACCOUNT / file).read_text() for file in ("namespace", "token"))
    own = Namespace(base_url(host, port, "https"), own_name, token, _ACCOUNT / "ca.crt")
    run(own, json.loads(sys.argv[1]))
