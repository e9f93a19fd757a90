"""The environment of a Ray that lives on this machine alone. Apply it before importing Ray."""

import contextlib
import os
import resource
import secrets
import site
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants as hub

from engine.config import StartupError
from engine.container import usable_cores

# These lie above the ports of `ray start`'s workers, and below those that Linux hands out.
_FIRST_PORT, _END_PORT = 20000, 32500
# Most are for ingress replicas, and Serve does not reuse such a port for a day.
_PORTS_PER_SERVER = 500
_SINGLE_PORTS = (
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT",
    "RAY_SERVE_HAPROXY_METRICS_PORT",
    "RAY_SERVE_HAPROXY_STATS_PORT",
    "AUTOSCALER_METRIC_PORT",
    "DASHBOARD_METRIC_PORT",
)


def serve_settings() -> dict[str, str]:
    """What serve.yaml sets under controller_options, fitted to this machine."""
    settings = {
        "RAYLOOM_PRELOAD": "ray",
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "rayloom.edge.middlewares",
        "PYTHONWARNINGS": "ignore::DeprecationWarning",
        "RAY_worker_niceness": "0",
        "RAY_event_stats": "0",
        "RAY_task_events_report_interval_ms": "0",
    }
    if sys.platform == "linux":
        # HAProxy does not start unless it may open 2.5 files for each connection.
        connections = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 3, 16384)
        settings |= {
            "RAY_SERVE_ENABLE_HA_PROXY": "1",
            "RAY_SERVE_HAPROXY_MAXCONN": str(connections),
            "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",
            "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": "40",
            "RAY_SERVE_HAPROXY_RETRY_ON": (
                "conn-failure\n no option splice-request\n timeout http-request 10s"
            ),
        }
    return settings


def quiet_node_settings() -> dict[str, str]:
    """Keeps Ray's own processes from taking the CPU away from the engine's threads.

    The default timers keep the nodes of a large cluster in step. None of them detects a dead actor.
    Ray reads these when it starts, which is too early for serve.yaml to set them.
    """
    return {
        "RAY_raylet_report_resources_period_milliseconds": "1000",
        "RAY_raylet_check_gc_period_milliseconds": "1000",
        "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
        "RAY_object_manager_timer_freq_ms": "1000",
        "RAY_kill_idle_workers_interval_ms": "2000",
        "RAY_local_fs_monitor_interval_ms": "2000",
        "RAY_memory_monitor_refresh_ms": "1000",
        "RAY_report_worker_backlog_interval_ms": "10000",
        "RAY_ray_syncer_message_refresh_interval_ms": "10000",
        # Ray would start a spare worker for each of its CPUs.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "30000",
        # With this, new log files are sought twice a second, and not ten times.
        "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
        # Nothing reads Ray's own metrics here, and they take time from each call and each request.
        "RAY_enable_metrics_collection": "0",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
        "RAY_SERVE_HAPROXY_NBTHREAD": str(min(-(-usable_cores() // 4), 4)),
    }


def plain_log_settings() -> dict[str, str]:
    """Has Ray pass on each line of its workers' logs as it is, except for Serve's banner."""
    banner = r".*Throughput optimized Ray Serve enabled|  • |$"
    return {
        "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
        "RAY_COLOR_PREFIX": "0",
        # Ray would otherwise hold back lines that differ only in their numbers.
        "RAY_DEDUP_LOGS_ALLOW_REGEX": f"^(?!{banner})",
        "RAY_DEDUP_LOGS_SKIP_REGEX": f"^({banner})",
    }


def isolated_environment(home: Path) -> dict[str, str]:
    """Variables that keep Ray on loopback, with its own home folder and no look-ups.

    A Ray head asks the cloud metadata addresses who it is, even with usage statistics off,
    unless its home folder has a bootstrap config. The caches stay in the real home folder.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray would make its token by itself, and say so in the log.
    (home / ".ray").mkdir(0o700, exist_ok=True)
    (home / ".ray" / "auth_token").touch(0o600)
    (home / ".ray" / "auth_token").write_text(secrets.token_hex(32))
    triton_cache = os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton" / "cache")
    return {
        "HOME": str(home),
        "HF_HOME": os.path.abspath(hub.HF_HOME),
        "TRITON_CACHE_DIR": os.path.abspath(triton_cache),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextlib.contextmanager
def own_ports() -> Iterator[dict[str, str]]:
    """Gives Ray's variables for ports that no other server takes, in place of its fixed ones."""
    for first in range(_FIRST_PORT, _END_PORT, _PORTS_PER_SERVER):
        singles = range(first + 1, first + 1 + len(_SINGLE_PORTS))
        # Whoever has a socket on a range's first port has the range, until it ends or is killed.
        with socket.socket() as lock:
            try:
                lock.bind(("127.0.0.1", first))
                for port in singles:
                    with socket.socket() as trial:
                        trial.bind(("127.0.0.1", port))
            except OSError:
                continue
            ports = dict(zip(_SINGLE_PORTS, singles, strict=True)) | {
                # A replica passes over any of these that another program has.
                "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": singles.stop,
                "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": first + _PORTS_PER_SERVER - 1,
            }
            yield {name: str(port) for name, port in ports.items()}
            return
    raise StartupError(f"other servers have all the ports from {_FIRST_PORT} to {_END_PORT}")
