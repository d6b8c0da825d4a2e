"""The Helm chart's hook, which does at each install, upgrade and rollback what a template cannot.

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
from mercury_serve.config import validated, with_pinned_revision
from mercury_serve.deploy.process import base_url
from mercury_serve.protocol.access import digest

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Neither Helm nor Argo CD may delete a Secret that an older chart rendered, and this one does not.
_KEEP = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false"}
_PODS_CHECKSUM = "checksum/pods"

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

    def metadata(self, path: str) -> Json:
        return dict(self.call("GET", path).get("metadata", {}))

    def annotations(self, path: str) -> dict[str, str]:
        return dict(self.metadata(path).get("annotations", {}))

    def patch_metadata(self, path: str, changes: Json) -> None:
        self.call("PATCH", path, {"metadata": changes}, "application/merge-patch+json")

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
    labels = namespace.metadata(f"api/v1:secrets/{name}").get("labels", {})
    is_from_settings = "app.kubernetes.io/part-of" in labels and not _is_generated(namespace, name)
    if not data or is_from_settings:
        key = f"msk-{secrets.token_urlsafe(32)}"
        listed = {"keys": [{"name": "default", "sha256": digest(key.encode())}]}
        data = {"api-key": key, "keys.yaml": json.dumps(listed)}
    namespace.keep_secret(name, data)
    # Before any hook runs, Helm refuses to render `settings.keys` over a Secret that lacks these.
    release = {
        "meta.helm.sh/release-name": name.removesuffix("-keys"),
        "meta.helm.sh/release-namespace": namespace.name,
    }
    marks = {"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": release}
    namespace.patch_metadata(f"api/v1:secrets/{name}", marks)


def remove_generated_api_key(namespace: Namespace, name: str) -> None:
    """Frees the Secret's name for the one that Helm renders from `settings.keys`."""
    if _is_generated(namespace, name):
        namespace.call("DELETE", f"api/v1:secrets/{name}")


def _is_generated(namespace: Namespace, name: str) -> bool:
    """Whoever rotates the generated key may remove its text, and leave only the hashes of the new ones."""
    is_kept = _KEEP.items() <= namespace.annotations(f"api/v1:secrets/{name}").items()
    return is_kept or "api-key" in namespace.secret(name)


def generate_metrics_key(namespace: Namespace, name: str) -> None:
    namespace.keep_secret(name, {"key": secrets.token_urlsafe(32)} | namespace.secret(name))


def generate_deployment_id(namespace: Namespace, name: str) -> None:
    """The id is random, since releases in two clusters may have one name and share a database."""
    new = {"MERCURY_DEPLOYMENT_ID": secrets.token_hex(16)}
    namespace.keep_secret(name, new | namespace.secret(name))


def pin_revisions(namespace: Namespace, name: str, models: Sequence[Mapping[str, str]]) -> None:
    """Records a model's revision at its first deployment, so that later pods and rollbacks load the same."""
    pinned = json.loads(namespace.secret(name).get("commits", "{}"))
    for entry in models:
        settings = validated({**entry, "pinned_revisions": pinned})
        pinned |= with_pinned_revision(settings).pinned_revisions
    namespace.keep_secret(name, {"commits": json.dumps(pinned)})


def set_pod_bounds(namespace: Namespace, service: str, bounds: Mapping[str, Json]) -> None:
    """Gives the live RayClusters their new pod counts, which KubeRay ignores in a RayService's changes."""
    for path in _clusters_of(namespace, service):
        groups = namespace.call("GET", path).get("spec", {}).get("workerGroupSpecs", [])
        patch = [
            {"op": "add", "path": f"/spec/workerGroupSpecs/{index}/{field}", "value": value}
            for index, group in enumerate(groups)
            for field, value in bounds.get(group["groupName"], {}).items()
        ]
        if patch:
            namespace.call("PATCH", path, patch, "application/json-patch+json")


def delete_outdated_clusters(namespace: Namespace, service: str) -> None:
    """With the upgrade strategy None, KubeRay ignores a change to the pods while their cluster exists."""
    wanted = namespace.annotations(f"apis/ray.io/v1:rayservices/{service}")[_PODS_CHECKSUM]
    for path in _clusters_of(namespace, service):
        annotations = namespace.annotations(path)
        if annotations and annotations.get(_PODS_CHECKSUM) != wanted:
            namespace.call("DELETE", path)


def _clusters_of(namespace: Namespace, service: str) -> list[str]:
    status = namespace.call("GET", f"apis/ray.io/v1:rayservices/{service}").get("status", {})
    roles = ("activeServiceStatus", "pendingServiceStatus")
    names = (status.get(role, {}).get("rayClusterName") for role in roles)
    return [f"apis/ray.io/v1:rayclusters/{name}" for name in names if name]


def return_fields_to_helm(namespace: Namespace, paths: Sequence[str]) -> None:
    """Helm 4 refuses to apply a field that another manager has written.

    KubeRay rewrites an object that lacks its finalizer, and an autoscaler writes a Deployment's count of pods.
    The fields go to Helm rather than to nobody, so that it can still remove them.
    """
    for path in paths:
        entries = namespace.metadata(path).get("managedFields", [])
        taken = list(filter(_is_in_helms_way, entries))
        helm = next(filter(_is_helms, entries), None)
        if helm and taken:
            for entry in taken:
                helm["fieldsV1"] = _union(helm["fieldsV1"], entry["fieldsV1"])
                entries.remove(entry)
            namespace.patch_metadata(path, {"managedFields": entries})


def _is_helms(entry: Json) -> bool:
    return bool(entry["manager"].startswith("helm") and entry["operation"] == "Apply")


def _is_in_helms_way(entry: Json) -> bool:
    part = entry.get("subresource")
    return bool(part == "scale" or (not part and entry["manager"] == "kuberay-operator"))


def _union(first: Json, second: Json) -> Json:
    """Joins two sets of fields. Each is a tree, in which an empty node or a `.` marks a member."""
    joined = first | second
    for name in first.keys() & second.keys():
        joined[name] = _union(first[name], second[name])
        if joined[name] and not (first[name] and second[name]):
            joined[name]["."] = {}
    return joined


def run(namespace: Namespace, plan: Json) -> None:
    """`plan` maps the name of each step to its arguments."""
    steps = (
        pin_revisions,  # First, so that a model that is refused changes nothing.
        generate_api_key,
        remove_generated_api_key,
        generate_metrics_key,
        generate_deployment_id,
        set_pod_bounds,
        return_fields_to_helm,
        delete_outdated_clusters,
    )
    for step in steps:
        if step.__name__ in plan:
            step(namespace, *plan[step.__name__])


if __name__ == "__main__":
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    own_name, token = ((_ACCOUNT / file).read_text() for file in ("namespace", "token"))
    own = Namespace(base_url(host, port, "https"), own_name, token, _ACCOUNT / "ca.crt")
    try:
        run(own, json.loads(sys.argv[1]))
    except MercuryError as error:
        sys.exit(str(error))
