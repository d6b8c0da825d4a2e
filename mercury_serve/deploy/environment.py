"""Environment variables that make Ray use HAProxy and send nothing out. Ray reads them when first imported."""

import os
import site
from pathlib import Path

from mercury_serve.deploy.process import free_port

_ALWAYS = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # HAProxy reloads when a gateway comes or goes, and by default cuts streams two minutes later.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # A hung replica has no requests left to drain, and its replacement needs its GPU.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # The workers' log lines reach the terminal as they were written.
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # This is no URL, so not even the opt-out notice is sent.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Otherwise every worker rebuilds the environment.
}
_LOCAL = {
    "RAY_PROMETHEUS_HOST": "DISABLED",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, replicas starve beside any other work.
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    # Ray's housekeeping interrupts the model's threads, which then wait for each other.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve warns of its own use of Ray.
    # The gateway drains itself before Serve is shut down.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
}


def configure_for_serving() -> None:
    """Makes every Ray worker and proxy run `ray_compat.patch_serve`. On a cluster, the image does so."""
    os.environ["__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"] = (
        "mercury_serve.deploy.ray_compat.patch_serve"
    )


def configure_for_cluster() -> None:
    for name, value in _ALWAYS.items():
        os.environ.setdefault(name, value)


def configure_private_ray(folder: Path) -> None:
    """Gives a Ray started by this process its own ports, and its own home and files under `folder`."""
    configure_for_cluster()
    # The model caches must stay where they are when HOME moves.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    # Unless this file is in HOME, Ray probes the cloud providers' metadata addresses.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=str(folder),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Keeps Ray on loopback, with no route lookup.
    )
    private = {
        "RAY_TMPDIR": folder,
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": folder / "haproxy.cfg",
        "RAY_SERVE_HAPROXY_SOCKET_PATH": folder / "admin.sock",
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": folder / "exporter.sock",
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": folder / "metrics.sock",
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": folder,
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": folder / "server-state",
        "RAY_SERVE_HAPROXY_METRICS_PORT": free_port(),
        "RAY_SERVE_HAPROXY_STATS_PORT": free_port(),
        # Two servers would share the default ports, and answer each other's requests.
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": free_port(),
        "RAY_SERVE_FALLBACK_PROXY_GRPC_PORT": free_port(),
    }
    for name, value in (_LOCAL | private).items():
        os.environ.setdefault(name, str(value))
