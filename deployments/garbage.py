"""Python's garbage collector, set for a process that makes an object or more for each token."""

import gc


def collect_rarely() -> None:
    """Call once started. A full pass over torch and transformers would stall every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
