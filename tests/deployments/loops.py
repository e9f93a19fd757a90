import asyncio
from functools import wraps

from harness.fleet.clock import SimulatedTimeLoop


def in_event_loop(test):
    return wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


def in_simulated_time(test):
    @wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=SimulatedTimeLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run
