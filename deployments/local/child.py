"""The start and the report of a process that the `rayloom` package has started."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from engine.config import StartupError


@contextmanager
def order_from_parent() -> Iterator[tuple[dict[str, Any], Callable[[object], None]]]:
    """Gives the order, and a function that reports once. A refusal is reported as its text."""
    order, to_parent = pickle.load(sys.stdin.buffer), os.dup(1)
    os.dup2(2, 1)  # Whatever else is printed belongs in the log.

    def report(result: object) -> None:
        with suppress(BrokenPipeError), open(to_parent, "wb") as file:
            pickle.dump(result, file)

    try:
        yield order, report
    except StartupError as error:
        report(str(error))
    except KeyboardInterrupt:
        pass
