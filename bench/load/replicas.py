"""Follows the server's replicas during a run, by its `rayloom:replicas` gauge."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench.load.target import TargetServer

# The counts by deployment, under the time on the monotonic clock at which they were read.
ReplicaSamples = dict[float, Counter[str]]
_GAUGE = "rayloom:replicas"
_PERIOD_S, _TIMEOUT_S = 1, 5


@contextlib.contextmanager
def watching_replicas(target: TargetServer, samples: ReplicaSamples) -> Iterator[None]:
    """Adds to `samples` from a thread, so that a slow scrape holds up no answer."""
    is_over = threading.Event()

    def watch() -> None:
        while True:
            began = time.monotonic()
            # A server that is overloaded or restarting may miss a sample and give the next.
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
                if counts := _counts(text := asyncio.run(_scrape(target))):
                    samples[time.monotonic()] = counts
                elif not samples and _GAUGE not in text:
                    return
            if is_over.wait(began + _PERIOD_S - time.monotonic()):
                return

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


async def _scrape(target: TargetServer) -> str:
    url, timeout = target.metrics_url, aiohttp.ClientTimeout(total=_TIMEOUT_S)
    async with (
        aiohttp.ClientSession(headers=target.headers, timeout=timeout) as session,
        session.get(url, allow_redirects=False, ssl=target.checks_certificate) as reply,
    ):
        if reply.status == 429 or reply.status >= 500:
            reply.raise_for_status()
        return await reply.text(errors="replace")


def _counts(text: str) -> Counter[str]:
    """A server of several models has a series for each, and these are added up."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith(_GAUGE + "{"))
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            counts[sample.labels.get("deployment", "")] += int(sample.value)
    return counts
