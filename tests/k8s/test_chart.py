"""What the chart renders, and what it refuses."""

import base64
import json
import os
from dataclasses import fields
from unittest import mock

import pytest
import yaml

from mercury_serve.config import (
    Settings,
    load_settings,
    read_keys,
    validated,
    with_secrets_of_this_node,
)
from mercury_serve.control.scaling import ScalingRules
from mercury_serve.protocol.access import digest
from mercury_serve.reloading import LIVE, REPLICA_BOUNDS, with_live_values
from tests.support.chart import (
    CHART,
    container,
    groups_of,
    helm_template,
    render,
    serve_config,
    service_groups,
    variables,
)

KEY = {"name": "bot", "sha256": digest(b"bot")}
STANDALONE = {"mode": "standalone"}
TWO_GPUS = {"workers": {"main": {"gpus": 2}}}
ALIASED = {"model": "b", "served_model_aliases": ["a"]}
TWO_MODELS = [{"model": "org/Big_one", "min_replicas": 0, "deadline_ms": 5}, {"model": "é" * 40}]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"worker": {}}, "'worker' not allowed"),
        ({"workers": {"main": {"maxpods": 2}}}, "'maxpods' not allowed"),
        ({"settings": {"max_replica": 2}}, "'max_replica' not allowed"),
        ({"settings": {"models": [{"model": "a", "chunksize": 2}]}}, "'chunksize' not allowed"),
        ({"settings": {"precision": "fp64"}}, "/settings/precision"),
        ({"head": {"memory": "4GB"}}, "/head/memory"),
        ({"workers": {"main": {"minPods": 5}}}, "minPods (5) is above maxPods (4)"),
        ({"settings": {"min_replicas": 3, "max_replicas": 2}}, "(3) is above max_replicas (2)"),
        ({"settings": {"max_replicas": 9}} | TWO_GPUS, "room for 8"),
        ({"settings": {"tensor_parallel_size": 4}} | TWO_GPUS, "has more than 2 gpus"),
        ({"settings": {"backend": "tensorrt"}}, "needs workers with gpus"),
        ({"settings": {"models": [{"model": m, "min_replicas": 5} for m in "ab"]}}, "together"),
        ({"settings": {"models": [{"model": "a"}] * 2}}, "two models are called a"),
        ({"settings": {"models": [{"model": "a"}, ALIASED]}}, "a is a name, an alias or"),
        ({"settings": {"device": "cuda"}}, "device cuda needs workers with gpus"),
        ({"settings": {"device": "cuda", "backend": "native"}} | TWO_GPUS, "not run on device"),
        ({"settings": {"device": "cpu", "backend": "tensorrt"}} | TWO_GPUS, "not run on device"),
        ({"settings": {"api_key": "hush"}}, "settings.api_key has no place"),
        ({"settings": {"keys": [KEY, KEY]}}, "repeats a name"),
        ({"settings": {"keys": [KEY | {"models": ["x"]}]}}, "x, which is not served"),
        ({"settings": {"batch_api": True}}, "needs secrets.batchStore"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"upgrade": {"strategy": "Incremental"}}, "needs upgrade.gatewayClassName"),
        ({"batch": {"input": "a.csv"}}, "both batch.input and batch.output"),
        ({"cache": {"size": "1Gi"}}, "needs a cache.storageClass"),
        ({"secrets": {"tls": "t"}}, "needs mode standalone"),
        (STANDALONE | {"settings": {"min_replicas": 0}}, "nothing would wake"),
        (STANDALONE | {"settings": {"models": [{"model": m} for m in "ab"]}}, "one model"),
    ],
)
def test_bad_values_fail_with_the_cause(values, cause):
    result = helm_template(values)
    assert result.returncode != 0
    assert cause in result.stderr


def built(objects):
    """The deployments that the service makes of the chart's arguments, and the chart's overrides."""
    from ray.serve._private.build_app import build_app
    from ray.serve.schema import ServeDeploySchema

    from mercury_serve.deploy.serve_config import build

    config = serve_config(objects)
    ServeDeploySchema.model_validate(config)
    (application,) = config["applications"]
    with mock.patch("mercury_serve.config.sources.hub_commit", return_value=None):
        deployments = build_app(build(application["args"]), name="mercury").deployments
    return {d.name: d for d in deployments}, {d["name"]: d for d in application["deployments"]}


@pytest.mark.parametrize(
    ("values", "file", "bounds", "cpus_and_gpus"),
    [
        ({}, "values-cpu.yaml", [(1, 1)], (2, 0)),
        ({}, "values-gpu.yaml", [(1, 1)], (1, 1)),
        ({"settings": {"precision": "int8"}}, "values-gpu.yaml", [(1, 1)], (1, 1)),
        ({"settings": {"device": "cpu"}}, "values-gpu.yaml", [(1, 1)], (6, 0)),
        ({}, "values-8gpu.yaml", [(4, 16)], (1, 2)),
        ({"settings": {"models": TWO_MODELS}}, "values.yaml", [(0, 4), (1, 4)], (1, 0)),
    ],
)
def test_the_chart_and_the_service_agree_on_the_replicas(values, file, bounds, cpus_and_gpus):
    deployments, overrides = built(render(values, [CHART / file]))
    assert overrides.keys() == deployments.keys() - {"Ledger"}
    gateway = overrides.pop("Gateway")
    models = with_live_values(deployments["Gateway"].init_args[0], gateway["user_config"])
    assert [(model.min_replicas, model.max_replicas) for model in models] == bounds
    for (name, override), model in zip(overrides.items(), models, strict=True):
        scaling, own = override["autoscaling_config"], deployments[name]._deployment_config
        assert (scaling["min_replicas"], scaling["max_replicas"]) == (
            model.min_replicas,
            model.max_replicas,
        )
        policy = scaling.pop("policy")
        rules = {f.name: getattr(Settings(), f.name) for f in fields(ScalingRules)}
        assert rules | policy["policy_kwargs"] == own.autoscaling_config.policy.policy_kwargs
        timing = {k: v for k, v in scaling.items() if not k.endswith("_replicas")}
        assert timing == {k: getattr(own.autoscaling_config, k) for k in timing}
        options = deployments[name].ray_actor_options
        assert (options["num_cpus"], options["num_gpus"]) == cpus_and_gpus


def test_live_settings_change_neither_the_pods_nor_the_applications_arguments():
    live = {
        "keys": [KEY],
        "max_body_bytes": 2000000,
        "max_file_bytes": 5,
        "deadline_ms": 9,
        "ttft_ms": 8,
        "tpot_ms": 7,
        "min_quality": "low",
        "content_filter": {"words": ["{{ .Release.Name }}", "a: b\n#"]},
        "min_replicas": 0,
        "max_replicas": 3,
    }
    assert live.keys() == (LIVE | REPLICA_BOUNDS) - {"api_key"}
    before, after = render(), render({"settings": live})
    assert service_groups(before) == service_groups(after)
    old, new = (serve_config(each)["applications"][0] for each in (before, after))
    assert old["args"] == new["args"]
    (taken,) = with_live_values([Settings()], new["deployments"][0]["user_config"])
    assert taken == Settings(**live | {"keys": None}, api_key=None)


@pytest.mark.parametrize("name", ["model", "revision", "draft_model", "draft_revision"])
def test_other_weights_make_a_new_cluster_which_reads_their_pins(name):
    settings = {"model": "org/a", "draft_model": "org/b"}
    before, after = (render({"settings": each}) for each in (settings, settings | {name: "v2"}))
    assert service_groups(before)["head"] != service_groups(after)["head"]


def settings_in(group):
    with mock.patch.dict(os.environ, variables(group)):
        return load_settings({})


def test_settings_reach_every_kind_of_pod_unchanged():
    given = {
        "served_model_aliases": ["gpt-4o", "$(HOME)"],
        "default_chat_template_kwargs": {"enable_thinking": False, "depth": 0},
        "chat_template": "{{ messages }}\n\n  # é\n\n",
        "seed": 0,
        "deployment_id": "007",
        "response_store_bytes": 5 * 2**30,
        "cuda_graphs": False,
        "require_gpu": False,
    }
    values = TWO_GPUS | {"settings": given | {"keys": [KEY | {"models": ["gpt-4o"]}]}}
    batch = {"batch": {"input": "a.csv", "output": "b.csv"}, "cache": {"existingClaim": "c"}}
    objects = render(values | batch)
    for read in (
        validated(serve_config(objects)["applications"][0]["args"]["settings"]),
        settings_in(groups_of(objects["RayJob", "m-batch"]["spec"]["rayClusterSpec"])["head"]),
        settings_in(objects["Job", "m-build-0"]["spec"]),
        settings_in(render(values | STANDALONE)["Deployment", "m"]["spec"]),
    ):
        assert read.model_dump(mode="json", include=set(given)) == given


@pytest.mark.parametrize("mode", ["rayservice", "standalone"])
def test_the_api_gets_the_releases_id_unless_its_user_gives_one(mode):
    own = {"secretRef": {"name": "own"}}
    objects = render({"mode": mode, "envFrom": [own], "secrets": {"keys": "own"}})
    deployment = objects.get(("Deployment", "m"))
    api = deployment["spec"] if deployment else service_groups(objects)["gateway"]
    # A later source takes precedence, and `env` over them all.
    generated = {"secretRef": {"name": "m-identity", "optional": True}}
    assert container(api)["envFrom"] == [generated, own]


@pytest.mark.parametrize(("given", "used"), [(None, "generated"), ("own", "own")])
def test_a_gateway_prefers_the_id_in_the_settings(given, used, monkeypatch):
    config = serve_config(render({"settings": {"deployment_id": given}}))
    monkeypatch.setenv("MERCURY_DEPLOYMENT_ID", "generated")
    settings = validated(config["applications"][0]["args"]["settings"])
    assert with_secrets_of_this_node(settings).deployment_id == used


def test_only_the_job_that_pins_a_bucket_has_the_pods_credentials_and_it_gets_no_key():
    volumes = [{"name": "login", "secret": {"secretName": "s"}}, {"name": "disk", "emptyDir": {}}]
    objects = render(
        {
            "settings": {"draft_model": "gs://bucket/draft"},
            "serviceAccountName": "reader",
            "cache": {"existingClaim": "shared"},
            "volumes": volumes,
            "volumeMounts": [{"name": each["name"], "mountPath": "/m"} for each in volumes],
        }
    )
    pin, prepare = (objects["Job", name]["spec"] for name in ("m-pin", "m-prepare"))
    pod = pin["template"]["spec"]
    assert pod["serviceAccountName"] == "reader"
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "shared"}
    assert (pod["volumes"][-1], container(pin)["volumeMounts"][-1]["name"]) == (volumes[0], "login")
    assert [rule["resourceNames"] for rule in objects["Role", "m-pin"]["rules"]] == [
        ["m-revisions"]
    ]
    assert not any(word in str(prepare) for word in ("reader", "login", "shared"))


def test_rays_node_autoscaler_reads_the_groups_as_meant():
    from ray.autoscaler._private.kuberay import autoscaling_config

    cluster = render(files=[CHART / "values-8gpu.yaml"])["RayService", "m"]["spec"]
    kinds = autoscaling_config._derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "m", "namespace": "team"}, "spec": cluster["rayClusterConfig"]}
    )["available_node_types"]
    found = {
        name: (
            {k: v for k, v in kind["resources"].items() if v and k != "memory"},
            kind["max_workers"],
        )
        for name, kind in kinds.items()
    }
    assert found == {
        "headgroup": ({}, 0),
        "gateway": ({"gateway": 1, "ledger": 1}, 6),
        "main": ({"CPU": 64, "GPU": 8}, 5),
    }


def test_keys_reach_only_the_gateways_and_only_as_hashes(tmp_path):
    objects = render({"settings": {"keys": [KEY]}, "secrets": {"batchStore": "db"}})
    (tmp_path / "k").write_bytes(
        base64.b64decode(objects.pop(("Secret", "m-keys"))["data"]["keys.yaml"])
    )
    assert [key.name for key in read_keys(tmp_path / "k")] == ["bot"]
    assert KEY["sha256"] not in json.dumps(list(objects.values()))
    for name, group in service_groups(objects).items():
        assert ("m-keys" in str(group)) == ("MERCURY_BATCH_STORE" in str(group))
        assert ("m-keys" in str(group)) == (name == "gateway")


def test_the_default_pod_holds_the_larger_built_in_model_with_its_whole_context():
    values = {"settings": {"model": "mercury-small"}}
    for pod in (
        service_groups(render(values))["main"],
        render(values | STANDALONE)["Deployment", "m"]["spec"],
    ):
        gibibytes = float(container(pod)["resources"]["limits"]["memory"].removesuffix("Gi"))
        assert gibibytes * 2**30 > 5.2e9  # Its weights, its KV caches, a step and the processes.


def test_a_pod_has_longer_to_stop_than_its_node_has_to_drain():
    groups = service_groups(render({"settings": {"drain_seconds": 1000.5}}))
    for group in (groups["gateway"], groups["main"]):
        drain = int(variables(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert group["template"]["spec"]["terminationGracePeriodSeconds"] > drain > 1000 + 180


def test_the_ingress_offers_the_api_alone_and_the_service_only_gateways():
    objects = render({"ingress": {"enabled": True, "host": "llm.example.com"}})
    (rule,) = objects["Ingress", "m"]["spec"]["rules"]
    assert {path["path"] for path in rule["http"]["paths"]} == {"/v1", "/tokenize", "/detokenize"}
    service = objects["RayService", "m"]["spec"]["serveService"]
    assert rule["http"]["paths"][0]["backend"]["service"]["name"] == service["metadata"]["name"]
    (port,) = service["spec"]["ports"]
    assert [
        name
        for name, group in service_groups(objects).items()
        if port["targetPort"] in [each["name"] for each in container(group).get("ports", ())]
    ] == ["gateway"]


def test_the_build_job_gets_each_models_settings_and_one_replicas_share(monkeypatch):
    settings = {"model": None, "models": [{"model": "a$(HOME)", "max_model_len": 1000000}]}
    cache = {"existingClaim": "shared", "buildOnGpu": True}
    objects = render({"settings": settings, "cache": cache}, [CHART / "values-8gpu.yaml"])
    job = objects["Job", "m-build-0"]["spec"]
    assert container(job)["resources"]["limits"] == {"memory": "128Gi", "nvidia.com/gpu": 2}
    for name, value in variables(job).items():
        monkeypatch.setenv(name, value)
    read = load_settings({})
    assert (read.model, read.max_model_len, read.tensor_parallel_size) == ("a$(HOME)", 10**6, 2)


def test_by_default_no_job_takes_a_gpu_and_gateways_stay_off_a_one_node_volume():
    objects = render({"cache": {"existingClaim": "shared"}}, [CHART / "values-8gpu.yaml"])
    job = container(objects["Job", "m-build-0"]["spec"])
    assert (job["command"][-1], list(job["resources"]["limits"])) == ("--download-only", ["memory"])
    objects = render(files=[CHART / "values-gpu.yaml"])
    assert ("Job", "m-build-0") not in objects
    assert [name for name, group in service_groups(objects).items() if "m-cache" in str(group)] == [
        "main"
    ]


def test_rendering_twice_gives_the_same_objects_as_argo_cd_needs():
    assert render() == render()


def test_a_new_toleration_changes_what_kuberay_compares():
    def metadata(key):
        values = {"workers": {"main": {"tolerations": [{"key": key}]}}}
        return service_groups(render(values))["main"]["template"]["metadata"]

    assert metadata("a") != metadata("b")


def test_the_surge_applies_to_every_deployment_and_a_new_cluster_can_start_large():
    _, overrides = built(render({"upgrade": {"surgePercent": 0, "initialReplicas": 9}}))
    assert [each["max_surge_percent"] for each in overrides.values()] == [0, 0]
    assert overrides["Replica"]["autoscaling_config"]["initial_replicas"] == 4


def test_a_standalone_pod_is_one_replica_and_keda_alone_sets_their_number(monkeypatch):
    values = STANDALONE | {"keda": {"enabled": True}, "inferencePool": {"endpointPicker": "epp"}}
    objects = render(values, [CHART / "values-8gpu.yaml"])
    deployment, scaled = objects["Deployment", "m"]["spec"], objects["ScaledObject", "m"]["spec"]
    assert not any(kind.startswith("Ray") for kind, _ in objects)
    assert "replicas" not in deployment
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (4, 16)
    assert container(deployment)["resources"]["limits"] == {"memory": "128Gi", "nvidia.com/gpu": 2}
    labels = deployment["template"]["metadata"]["labels"]
    assert objects["Service", "m-serve-svc"]["spec"]["selector"] == labels
    for selecting in (("InferencePool", "m"), ("PodDisruptionBudget", "m-server")):
        assert objects[selecting]["spec"]["selector"] == {"matchLabels": labels}
    for name, value in variables(deployment).items():
        monkeypatch.setenv(name, value)
    read = load_settings({"lite": True})
    assert (read.tensor_parallel_size, read.require_gpu, read.batch_api) == (2, True, False)
    assert read.response_store_seconds == 0


def test_the_chart_names_the_versions_that_the_image_holds():
    import ray

    from mercury_serve import __version__

    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["appVersion"], chart["annotations"]["rayVersion"]) == (
        __version__,
        ray.__version__,
    )
    for file in ("values-gpu.yaml", "values-8gpu.yaml"):
        assert yaml.safe_load((CHART / file).read_text())["image"]["tag"] == f"{__version__}-cuda"
