"""Prints values.schema.json, whose `settings` are the service's own: `make format` rewrites that file."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.alias_generators import to_camel

from mercury_serve.config import WHOLE_SERVICE, Settings

Quantity = Annotated[str, Field(pattern=r"^[0-9.]+([KMGTP]i|[kMGTP])$")]
Labels = dict[str, str]
Objects = list[dict[str, Any]]
"""Kubernetes' own types, which its API server checks."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)


class Image(Section):
    repository: str = Field(min_length=1)
    tag: str
    pull_policy: Literal["Always", "IfNotPresent", "Never"]
    pull_secrets: list[str]


class Secrets(Section):
    keys: str
    metrics_key: str
    hub_token: str
    batch_store: str
    ray_token: str
    tls: str


class Pods(Section):
    cpus: PositiveFloat
    memory: Quantity
    node_selector: Labels = {}
    tolerations: Objects = []
    affinity: dict[str, Any] = {}
    priority_class_name: str = ""
    runtime_class_name: str = ""
    annotations: Labels = {}


class Workers(Pods):
    cpus: PositiveInt
    gpus: NonNegativeInt = 0
    gpu_resource: str = "nvidia.com/gpu"
    min_pods: NonNegativeInt
    max_pods: PositiveInt


class Cache(Section):
    size: Quantity | Literal[""]
    existing_claim: str
    storage_class: str
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"]
    build: bool
    build_on_gpu: bool


class Upgrade(Section):
    strategy: Literal["NewCluster", "Incremental", "None"]
    surge_percent: int = Field(ge=0, le=100)
    initial_replicas: NonNegativeInt
    gateway_class_name: str
    step_percent: int = Field(ge=1, le=100)
    interval_seconds: PositiveInt


class Keda(Section):
    enabled: bool | Literal["auto"]
    prometheus_url: str = Field(pattern="^https?://")


class InferencePool(Section):
    endpoint_picker: str
    port: PositiveInt


class Redis(Section):
    address: str
    password_secret: str


class NetworkPolicy(Section):
    enabled: bool
    clients: Objects
    operator: Objects = Field(min_length=1)
    prometheus: Objects = Field(min_length=1)


class Monitoring(Section):
    monitors: bool | Literal["auto"]
    labels: Labels
    dashboard: bool


class Ingress(Section):
    enabled: bool
    host: str
    class_name: str
    tls_secret: str
    playground: bool
    annotations: Labels


class Batch(Section):
    input: str
    output: str
    args: list[str | float]
    retries: NonNegativeInt


class Values(Section):
    mode: Literal["rayservice", "standalone"]
    image: Image
    settings: Settings
    secrets: Secrets
    head: Pods
    gateway: Pods
    workers: dict[str, Workers] = Field(min_length=1)
    idle_seconds: NonNegativeInt
    cache: Cache
    upgrade: Upgrade
    keda: Keda
    inference_pool: InferencePool
    redis: Redis
    disruption_budgets: bool
    network_policy: NetworkPolicy
    monitoring: Monitoring
    ingress: Ingress
    batch: Batch
    serve: bool
    service_account_name: str
    env: Objects
    env_from: Objects
    volumes: Objects
    volume_mounts: Objects
    parents: dict[str, Any] = Field({}, alias="global")  # Helm gives it to every subchart.


def _rules_only(schema: Any, are_names: bool = False) -> Any:
    if isinstance(schema, list):
        return list(map(_rules_only, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: _rules_only(value, key in ("properties", "$defs") and not are_names)
        for key, value in schema.items()
        if are_names or key not in ("title", "description", "default", "format")
    }


def values_schema() -> str:
    schema = _rules_only(Values.model_json_schema())
    kinds = schema["$defs"]
    settings = kinds["Settings"]["properties"]
    settings["model"] = {"type": ["string", "null"]}  # Null undoes another file's.
    settings["models"]["items"] = {
        "type": "object",
        "required": ["model"],
        "additionalProperties": False,
        "properties": {
            name: {"$ref": f"#/$defs/Settings/properties/{name}"}
            for name in settings
            if name not in WHOLE_SERVICE
        },
    }
    kinds["FilterSettings"]["properties"]["word_files"] = {
        "type": "array",
        "items": {"type": "string"},
    }
    return json.dumps(schema, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    print(values_schema(), end="")
