"""Finds out why a deployment stays short of replicas, which Serve says only in its status."""

import contextlib
import os
import sys
from typing import Any

from ray.exceptions import RayError

# A new worker needs room for its log files and its sockets.
_FULL_BYTES = 2**20


def full_folder(path_or_descriptor: str | int) -> str | None:
    """Gives a sentence if no process can start for lack of room there."""
    disk = os.statvfs(path_or_descriptor)
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < _FULL_BYTES:
        return "Ray's temporary folder is full. Free some room, or set RAY_TMPDIR to another disk."
    return None


class Shortfalls:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        self._short_before: set[str] = set()
        # For each deployment that was short at the last two checks.
        self.causes: dict[str, str] = {}

    def expect_a_start(self, deployment: str) -> None:
        """Or two quick starts that each met a check would look like one that is slow."""
        if deployment not in self.causes:
            self._short_before.discard(deployment)

    def count_starting(self) -> dict[str, int]:
        with contextlib.suppress(RayError):
            deployments = self._deployments().items()
            return {name: one.replica_states.get("STARTING", 0) for name, one in deployments}
        return {}

    def check(self) -> None:
        with contextlib.suppress(RayError):  # Ray may be restarting Serve's controller.
            short = {
                name: " ".join(one.message.split())
                for name, one in self._deployments().items()
                if "STARTING" in one.replica_states or one.status in ("UNHEALTHY", "DEPLOY_FAILED")
            }
            # A worker's standard error is a file in Ray's folder.
            disk = full_folder(sys.__stderr__.fileno()) if sys.__stderr__ else None
            causes = {
                name: disk or short[name] or "A replica is still starting."
                for name in short.keys() & self._short_before
            }
            self._short_before, self.causes = set(short), causes

    def _deployments(self) -> dict[str, Any]:
        # It is imported late, since the KV store shares this module.
        from ray import serve

        app = serve.status().applications.get(self._app_name)
        return app.deployments if app else {}
