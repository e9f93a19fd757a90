"""Runs `rayloom bench` in this process."""

import json
import signal
import sys
from unittest.mock import patch

import pytest

from deployments import cli


def bench(*words):
    """The exit status, or the message that it exits with."""
    handler = signal.getsignal(signal.SIGTERM)
    argv = ["rayloom", "bench", *map(str, words)]
    with patch.object(sys, "argv", argv), pytest.raises(SystemExit) as ending:
        cli.main()
    signal.signal(signal.SIGTERM, handler)
    return ending.value.code


def result_of(folder, *words, status=0):
    file = folder / "result.json"
    assert bench(*words, "--result-filename", file, "--save-detailed") == status
    return json.loads(file.read_text())
