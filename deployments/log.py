"""The log, on the process's real stderr, which Ray shows on the console and keeps in a file.

In throughput mode, Serve turns a replica's `sys.stderr` into a buffered file of its own.
"""

import logging
import sys

_handler = logging.StreamHandler(sys.__stderr__)
_handler.name = "rayloom"
_handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s rayloom -- %(message)s"))


def include_in_log(name: str, level: int) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    # A fork of a template may import this module a second time.
    if not any(one.name == _handler.name for one in logger.handlers):
        logger.addHandler(_handler)
    return logger


log = include_in_log("rayloom", logging.INFO)
