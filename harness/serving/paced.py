"""Run at the start of a test server's processes, this keeps its engines' steps from being too fast.

Some tests need a stream to outlast a drain or a kill, which a tiny model on a fast CPU may not.
"""

import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

_DEFAULT_SHORTEST_STEP_S = 0.004
# In the server's own folder, which is also RAY_TMPDIR.
_SETTING = "shortest-step"


def set_shortest_step(server, seconds):
    """Takes effect at the next step."""
    draft = server.home / f"{_SETTING}.draft"
    draft.write_text(str(seconds))
    draft.replace(server.home / _SETTING)


def shortest_step_s():
    setting = Path(os.environ["RAY_TMPDIR"]) / _SETTING
    return float(setting.read_text()) if setting.exists() else _DEFAULT_SHORTEST_STEP_S


def slow_down(engine_class):
    step = engine_class.step

    def paced_step(self):
        ends_at = time.monotonic() + shortest_step_s()
        batches = step(self)
        time.sleep(max(ends_at - time.monotonic(), 0))
        return batches

    engine_class.step = paced_step


class AfterTheEngineLoads:
    """An import hook, so that the processes that run no engine load no torch."""

    def find_spec(self, name, path, target=None):
        if name != "engine.core":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_slow_down(module):
            execute(module)
            slow_down(module.Engine)

        spec.loader.exec_module = execute_and_slow_down
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterTheEngineLoads())
