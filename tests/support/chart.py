"""Renders the Helm chart."""

import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "k8s"
VALUES_FILES = sorted(CHART.glob("values*.yaml"))
EVERY_OPTION = ROOT / "tests" / "k8s" / "every-option.yaml"


def helm_template(values=None, files=(), name="m"):
    command = ["helm", "template", name, CHART, "--namespace", "team"]
    for file in (*files, "-"):
        command += ["--values", file]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(values=None, files=()):
    """The objects, by kind and name."""
    result = helm_template(values, files)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def serve_config(objects):
    return yaml.safe_load(objects["RayService", "m"]["spec"]["serveConfigV2"])


def groups_of(cluster):
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"], **workers}


def service_groups(objects):
    return groups_of(objects["RayService", "m"]["spec"]["rayClusterConfig"])


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group):
    """Those that the pod does not take from a Secret, as Kubernetes would expand them."""
    given = container(group)["env"]
    return {each["name"]: each["value"].replace("$$", "$") for each in given if "value" in each}
