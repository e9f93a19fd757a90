"""Says in one line why a start failed. Serve shows that only in its status and its log files."""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray import serve
from ray.exceptions import RayError, RayTaskError

from deployments.log import log
from deployments.metrics.ledger import find_ledger
from deployments.redeploy import seen_starting
from deployments.server_folder import ServerFolder
from engine.config import StartupError

_NOTE_TIMEOUT_S = 5
_FRAME = re.compile(r'File ".*?([^/"]*/?[^/"]+)", line (\d+)')


def cause_of(error: BaseException) -> str:
    """An error that nothing foresaw comes with its class, and with where it was raised."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    if isinstance(error, RayTaskError):
        frames, error = str(error), error.cause
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, RayError):
        # That of a dead actor has a traceback, or a table, before the cause.
        return last_line(str(error))
    place = "".join(f" (at {file}:{line})" for file, line in _FRAME.findall(frames)[-1:])
    return " ".join("".join(traceback.format_exception_only(error)).split()) + place


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


@contextmanager
def reporting_failure(server_folder: ServerFolder | None) -> Iterator[None]:
    """Goes around a replica's start. There is a `server_folder` only under `rayloom serve`."""
    context = serve.get_replica_context()
    with suppress(RayError, ValueError):
        find_ledger(context.app_name).note_placed.remote(context.deployment)
    try:
        with seen_starting():
            yield
    except Exception as error:
        cause, name = cause_of(error), context.deployment
        # Serve kills this process next, so the note must have arrived by then.
        with suppress(RayError, TimeoutError, ValueError):
            note = find_ledger(context.app_name).note_failed_start.remote(name, cause)
            note.future().result(_NOTE_TIMEOUT_S)
        # With several models, an engine's name also says which one it is.
        role, _, model = name.partition("-")
        if server_folder is None:
            detail = f"{name}: {cause}" if model else cause
            log.error("The %s cannot start: %s", role.lower(), detail)
            raise
        # It gets another name first, so that it is never read half written.
        draft = server_folder.failure_note.with_suffix(f".{os.getpid()}")
        is_plain = name == "Engine" and isinstance(error, StartupError)
        draft.write_text(cause if is_plain else f"{name}: {cause}")
        draft.replace(server_folder.failure_note)
        raise
