import subprocess
import sys
import time

import psutil
import pytest

from deployments.liveness import ThreadWatch
from harness.serving.server import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of a thread")


@pytest.mark.parametrize(
    ("work", "is_frozen"),
    [
        ("while True: pass", False),
        ("while True: time.sleep(0.01)", False),
        ("time.sleep(99)", True),
    ],
    ids=["busy", "idle with timers", "stuck"],
)
def test_only_a_thread_that_never_runs_counts_as_still(work, is_frozen):
    command = [sys.executable, "-c", f"import time; print(flush=True)\n{work}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            watch = ThreadWatch(child.pid)
            if not is_frozen:
                for _ in range(3):
                    time.sleep(0.5)
                    assert watch.still_for_s() < 0.5
                psutil.Process(child.pid).suspend()
            wait_until(lambda: watch.still_for_s() > 0.5)
        finally:
            child.kill()
