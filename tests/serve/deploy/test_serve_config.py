"""The Serve config's arguments, and the files that hold such settings."""

import runpy

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from mercury_engines import MercuryError
from mercury_serve.deploy.serve_config import build
from tests.support.chart import CHART, ROOT

NODES = {"nodes": [{"CPU": 8, "GPU": 2}]}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"model": "a"}, "settings go under `settings`"),
        ({"settings": {"chunk_sise": 1}}, "chunk_sise"),
        ({"settings": {"port": 1}}, "http_options"),
        ({"settings": {"api_key": "hush"}}, "keys_file"),
        ({"settings": {"min_replicas": 3, "max_replicas": 2}}, "above max_replicas"),
        ({"settings": {"tensor_parallel_size": 4}}, "no node has more than 2"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_replaced(args, cause):
    with pytest.raises(MercuryError, match=cause):
        build(args | NODES)


@pytest.mark.parametrize(("settings", "surge"), [({}, 0), ({"max_replicas": 1}, 25)])
def test_an_update_waits_for_a_replacement_only_if_one_can_start(settings, surge):
    replicas = build({"settings": settings} | NODES)._bound_deployment.init_args[-1]
    assert replicas._bound_deployment._deployment_config.max_surge_percent == surge


def test_the_files_for_machines_without_kubernetes_are_accepted():
    config = yaml.safe_load((ROOT / "cluster" / "serve.yaml").read_text())
    (application,) = ServeDeploySchema.model_validate(config).applications
    gateway = build(application.args | NODES)._bound_deployment
    assert gateway.name == application.deployments[0].name
    launcher = prepare_config(yaml.safe_load((ROOT / "cluster" / "launcher.yaml").read_text()))
    validate_config(launcher)
    (resource,) = gateway.ray_actor_options["resources"]
    assert f'"{resource}"' in launcher["head_start_ray_commands"][-1]


def test_the_charts_schema_has_todays_settings():
    current = runpy.run_path(str(CHART / "schema.py"))["values_schema"]()
    assert (CHART / "values.schema.json").read_text() == current, "run `make format`"
