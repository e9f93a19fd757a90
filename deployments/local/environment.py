"""The environment of a Ray that lives on this machine alone. Apply it before importing Ray."""

import os
import resource
import secrets
import site
import sys
from pathlib import Path

from huggingface_hub import constants as hub


def serve_settings() -> dict[str, str]:
    """What serve.yaml sets under controller_options, fitted to this machine."""
    settings = {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.api.edge.middlewares",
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
        "REPORTER_UPDATE_INTERVAL_MS": "30000",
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
