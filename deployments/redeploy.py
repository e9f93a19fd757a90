"""A replica's part in a redeploy. `metrics/handover.py` has the rules, which the ledger applies."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.log import log
from deployments.metrics.handover import IngressState, OldReplica, Progress
from deployments.metrics.ledger import find_ledger
from engine.config import StartupError

_PERIOD_S, _CALL_TIMEOUT_S = 1.0, 10.0
# Ray restarts Serve's controller and the ledger. After so many calls without them, a replica stops
# asking.
_MOST_FAILED_CALLS = 30


@contextlib.contextmanager
def seen_starting() -> Iterator[None]:
    """Goes around a replica's start. Serve's status does not tell it from one without room."""
    context, has_ended = serve.get_replica_context(), threading.Event()

    def tell_the_ledger() -> None:
        while not has_ended.is_set():
            with contextlib.suppress(RayError, ValueError):
                ledger = find_ledger(context.app_name)
                ledger.note_starting.remote(context.deployment, context.replica_tag)
            has_ended.wait(_PERIOD_S)

    threading.Thread(target=tell_the_ledger, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
    with contextlib.suppress(RayError, ValueError):
        find_ledger(context.app_name).note_started.remote(context.deployment, context.code_version)


async def wait_to_take_over(
    state: Callable[[], IngressState], end_unused: Callable[[str], Awaitable[None]]
) -> None:
    """A new ingress replica calls this. It raises if the old ones must go on serving."""

    async def is_settled() -> bool:
        progress = await _progress()
        if progress is None or (progress and not progress["Ingress"].running):
            return True
        if (verdict := await _ask("may_take_over", state(), progress)) == "give up":
            failed = ", ".join(name for name, one in progress.items() if one.has_failed)
            raise StartupError(f"{failed} did not start, so the old replicas go on serving")
        for name, one in progress.items() if verdict == "wait" else ():
            # What a failed deploy has left running counts against the target, beside the old
            # replicas that still serve. Serve then neither stops it nor starts a new one.
            if one.running and one.stopping and not one.starting:
                await asyncio.wait_for(end_unused(name), _CALL_TIMEOUT_S)
        return verdict == "take over"

    await _until(is_settled)


async def wait_for_successor(address: int, check_health: Callable[[], Awaitable[None]]) -> None:
    """A replica that Serve has told to stop calls this before it drains its actor."""
    context = serve.get_replica_context()
    old = OldReplica(context.deployment, context.code_version, address)

    async def is_settled() -> bool:
        try:
            await check_health()
        except (RayError, TimeoutError):
            return True
        progress = await _progress()
        return progress is None or await _ask("may_drain", old, progress)

    await _until(is_settled)


async def _until(is_settled: Callable[[], Awaitable[bool]]) -> None:
    failed_calls = 0
    while failed_calls < _MOST_FAILED_CALLS:
        try:
            if await is_settled():
                return
            failed_calls = 0
        except (RayError, RayServeException, TimeoutError, ValueError):
            failed_calls += 1
        await asyncio.sleep(_PERIOD_S)
    log.warning("Serve's controller or the ledger does not answer, so this replica waits no more.")


async def _progress() -> dict[str, Progress] | None:
    """None unless a deploy is under way or has failed. Empty while its app has not been built."""
    status = await asyncio.wait_for(asyncio.to_thread(serve.status), _CALL_TIMEOUT_S)
    app = status.applications.get(serve.get_replica_context().app_name)
    if app is None or app.status in ("RUNNING", "DELETING"):
        return None
    progress = {}
    for name, one in app.deployments.items():
        states: dict[Any, int] = one.replica_states
        starting, stopping = states.get("STARTING", 0), states.get("STOPPING", 0)
        # A health check of a new replica can mark it as failed while Serve is still trying.
        has_failed = one.status == "DEPLOY_FAILED" and not starting
        running = sum(states.values()) - starting - stopping
        progress[name] = Progress(starting, running, stopping, has_failed, one.status == "UPDATING")
    return progress


async def _ask(question: str, *arguments: object) -> Any:
    async with asyncio.timeout(_CALL_TIMEOUT_S):
        ledger = await asyncio.to_thread(find_ledger, serve.get_replica_context().app_name)
        return await getattr(ledger, question).remote(*arguments)
