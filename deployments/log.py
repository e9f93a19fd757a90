"""The log, on the process's real stderr, which Ray shows on the console and keeps in a file.

In throughput mode, Serve turns a replica's `sys.stderr` into a buffered file of its own.
"""

import logging
import sys

_handler = logging.StreamHandler(sys.__stderr__)
_handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s rayloom -- %(message)s"))
log = logging.getLogger("rayloom")
log.addHandler(_handler)
