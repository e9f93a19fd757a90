"""The environment of a Ray that lives on this machine alone. Apply it before importing Ray."""

import os
import resource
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
    }
    if sys.platform == "linux":
        # HAProxy does not start unless it may open 2.5 files for each connection.
        connections = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 3, 16384)
        settings |= {
            "RAY_SERVE_ENABLE_HA_PROXY": "1",
            "RAY_SERVE_HAPROXY_MAXCONN": str(connections),
            "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",
            "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure\n no option splice-request",
        }
    return settings


def isolated_environment(home: Path) -> dict[str, str]:
    """Variables that keep Ray on loopback, with its own home folder and no look-ups.

    A Ray head asks the cloud metadata addresses who it is, even with usage statistics off,
    unless its home folder has a bootstrap config. The caches stay in the real home folder.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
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
