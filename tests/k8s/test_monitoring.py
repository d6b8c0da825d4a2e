"""The alert rules and the dashboard's queries, through promtool."""

import json
import re
import subprocess

import yaml

from tests.support.chart import CHART, ROOT, container, render, service_groups


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_alerts_pass_their_unit_tests_and_each_is_tested_and_documented():
    promtool("test", "rules", ROOT / "cluster" / "alerts.test.yaml")
    alerts = set(re.findall(r"alert: (\w+)", (CHART / "files" / "alerts.yaml").read_text()))
    tests = yaml.safe_load((ROOT / "cluster" / "alerts.test.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", ())]
    assert alerts == {case["alertname"] for case in cases if "exp_alerts" in case}
    assert alerts == set(
        re.findall(r"`(Mercury\w+)`", (ROOT / "docs" / "operations.md").read_text())
    )


def test_the_charts_rules_watch_the_job_that_its_monitor_names(tmp_path):
    objects = render({"monitoring": {"monitors": True, "labels": {"release": "watch"}}})
    monitor, rules = objects["PodMonitor", "m"], objects["PrometheusRule", "m"]
    (tmp_path / "rules").write_text(yaml.safe_dump(rules["spec"]))
    promtool("check", "rules", tmp_path / "rules")
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    expressions = [rule["expr"] for rule in rules["spec"]["groups"][0]["rules"]]
    assert all(f'job="{endpoint["relabelings"][0]["replacement"]}"' in e for e in expressions)
    gateway = service_groups(objects)["gateway"]
    assert monitor["spec"]["selector"]["matchLabels"] == gateway["template"]["metadata"]["labels"]
    assert endpoint["port"] == container(gateway)["ports"][0]["name"]
    assert monitor["metadata"]["labels"]["release"] == "watch"


def test_the_dashboards_queries_are_valid(tmp_path):
    dashboard = json.loads(render()["ConfigMap", "m-dashboard"]["data"]["mercury-serve.json"])
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", ())]
    rules = [
        {"record": f"q{i}", "expr": query.replace("$__rate_interval", "1m")}
        for i, query in enumerate(queries)
    ]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "d", "rules": rules}]}))
    assert f"{len(queries)} rules found" in promtool("check", "rules", tmp_path / "rules")
