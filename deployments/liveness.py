"""Tells a process that has frozen from one that is only busy, or starved of CPU."""

import contextlib
import sys
import time

import psutil

# Whatever it does meanwhile, one that has not answered for so long is replaced.
LONGEST_SILENCE_S = 300.0


class ThreadWatch:
    """Watches the thread of an event loop that has timers, in a process on this machine."""

    def __init__(self, native_id: int) -> None:
        self._native_id = native_id
        self._switches: object = None
        self._ran_at = time.monotonic()

    def still_for_s(self) -> float:
        """How long it has neither run nor waited for a core. Only Linux tells, so elsewhere 0."""
        if sys.platform != "linux":
            return 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            thread = psutil.Process(self._native_id)
            switches = thread.num_ctx_switches()
            if switches != self._switches or thread.status() == psutil.STATUS_RUNNING:
                self._switches, self._ran_at = switches, time.monotonic()
        return time.monotonic() - self._ran_at
