import asyncio
import selectors
from functools import wraps


def in_event_loop(test):
    return wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


class _SkippingSelector(selectors.DefaultSelector):
    """Where the loop would wait for its next timer, this adds the wait to a clock."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return super().select(0)


class _SimulatedTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def in_simulated_time(test):
    """Timers fire in order however busy the machine is. The test may use no thread or socket."""

    @wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=_SimulatedTimeLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run
