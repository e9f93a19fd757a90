"""When a process that makes an object or more for each token collects and returns its garbage."""

import contextlib
import gc
import threading
import time
from collections.abc import Iterator

from engine.container import return_freed_memory

_TRIM_PERIOD_S = 30.0


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Importing torch and transformers makes many objects and almost no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_rarely() -> None:
    """Call once started. A full pass over torch and transformers would stall every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
    threading.Thread(target=_trim_forever, name="malloc_trim", daemon=True).start()


def _trim_forever() -> None:
    """glibc keeps up to 8 arenas a core, and Ray's threads leave about a free MiB in each."""
    while True:
        time.sleep(_TRIM_PERIOD_S)
        return_freed_memory()
