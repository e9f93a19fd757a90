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


def set_shortest_step(server, seconds, per_prompt_token=0.0):
    """Takes effect at the next step."""
    draft = server.home / f"{_SETTING}.draft"
    draft.write_text(f"{seconds} {per_prompt_token}")
    draft.replace(server.home / _SETTING)


def shortest_step_s(prompt_tokens):
    if not (setting := Path(os.environ["RAY_TMPDIR"]) / _SETTING).exists():
        return _DEFAULT_SHORTEST_STEP_S
    seconds, per_prompt_token = map(float, setting.read_text().split())
    return seconds + prompt_tokens * per_prompt_token


def slow_down(engine_class):
    step = engine_class.step

    def paced_step(self):
        counters = self.scheduler.lifecycle.counters
        began, before = time.monotonic(), counters.prefilled_tokens
        batches = step(self)
        ends_at = began + shortest_step_s(counters.prefilled_tokens - before)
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
