"""Closed-loop load from `rayloom bench`, for the benchmarks of a server."""

from itertools import count
from typing import Any

import numpy as np

from bench.trial import Trials
from deployments.cli import make_parser
from tests.e2e.server import Server
from tests.models import SMOLLM

_seeds = count()


def measure(
    server: Server, users: int, requests: int, tokens_in: int, tokens_out: int
) -> dict[str, Any]:
    flags = f"bench serve --port {server.port} --model {SMOLLM} --temperature 0 --disable-tqdm "
    flags += f"--random-token-ids --random-input-len {tokens_in} --random-output-len {tokens_out} "
    options = make_parser().parse_args([*flags.split(), f"--seed={next(_seeds)}"])
    result = Trials(options).measure(np.full(requests, np.inf), users)
    assert result["total_output_tokens"] == requests * tokens_out, result["failures"]
    return result
