"""Starts the app for one `LLM`, so that it ends when its owner does, however that ends."""

import asyncio
import contextlib
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from rayloom.composition import describe, report_of, start_child
from rayloom.errors import AppError
from rayloom.transports import ByHandle, BySocket, Transport


class Launched(NamedTuple):
    connect: Callable[[], Transport]
    most_engines: int


def has_cluster() -> bool:
    ray = sys.modules.get("ray")
    return bool((ray and ray.is_initialized()) or os.environ.get("RAY_ADDRESS"))


def is_one_machine() -> bool:
    return not has_cluster() or sum(node["Alive"] for node in _joined_ray().nodes()) == 1


def launch(settings: dict[str, Any], at_the_end: ExitStack) -> Launched:
    return (_on_the_cluster if has_cluster() else _on_its_own_ray)(settings, at_the_end)


def _on_its_own_ray(settings: dict[str, Any], at_the_end: ExitStack) -> Launched:
    server = start_child("deployments.local.private", settings, parent=os.getpid())
    at_the_end.callback(server.wait)
    at_the_end.callback(server.terminate)
    report = report_of(server)
    return Launched(partial(BySocket, report["socket"]), report["most_engines"])


def _joined_ray() -> Any:
    import ray

    if not ray.is_initialized():
        ray.init()
    return ray


def _on_the_cluster(settings: dict[str, Any], at_the_end: ExitStack) -> Launched:
    from ray import serve

    ray, name = _joined_ray(), f"rayloom-{secrets.token_hex(6)}"
    report = describe(settings)
    if starts_serve := not _has_serve():
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
    options = {"num_cpus": 0, "lifetime": "detached", "runtime_env": report["runtime_env"]}
    janitor = ray.remote(Janitor).options(**options).remote(name, starts_serve)
    lifeline = janitor.never_return.remote()
    at_the_end.callback(_dismiss, janitor, ray.get_runtime_context().get_worker_id(), lifeline)
    ray.get(janitor.end_with_owner_of.remote([lifeline]))
    try:
        handle = serve.run(report["blueprint"].bind(), name=name, route_prefix=None)
    except RuntimeError as error:
        app = serve.status().applications.get(name)
        parts = app.deployments.values() if app else ()
        # A failed deployment's message ends with its replica's traceback.
        causes = [one.message for one in parts if one.status == "DEPLOY_FAILED"] or [str(error)]
        raise AppError(causes[0].strip().rpartition("\n")[2].strip()) from None
    return Launched(partial(ByHandle, handle), report["most_engines"])


def _has_serve() -> bool:
    from ray.util import list_named_actors

    return any(one["namespace"] == "serve" for one in list_named_actors(all_namespaces=True))


def _dismiss(janitor: Any, owner: str, lifeline: object) -> None:
    """If the owner has left Ray already, the janitor has noticed."""
    import ray

    if ray.is_initialized() and ray.get_runtime_context().get_worker_id() == owner:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(janitor.end.remote())


class Janitor:
    """An actor that removes an app, which Serve would keep for ever after its owner's death."""

    def __init__(self, app_name: str, has_started_serve: bool) -> None:
        self._app_name, self._has_started_serve = app_name, has_started_serve

    async def never_return(self) -> None:
        await asyncio.Event().wait()

    async def end_with_owner_of(self, lifelines: list[Any]) -> None:
        """Waiting for a result fails when the process that has asked for it dies."""

        async def watch() -> None:
            await asyncio.gather(*lifelines, return_exceptions=True)
            await self.end()

        self._watch = asyncio.create_task(watch())

    async def end(self) -> None:
        import ray

        try:
            await asyncio.to_thread(self._remove_app)
        finally:
            ray.kill(ray.get_runtime_context().current_actor)

    def _remove_app(self) -> None:
        import ray
        from ray import serve

        if _has_serve():
            serve.delete(self._app_name)
            if self._has_started_serve and not serve.status().applications:
                serve.shutdown()
        # Its ledger and its stores would end only after ten idle minutes.
        for one in ray.util.list_named_actors(all_namespaces=True):
            if one["name"].startswith(self._app_name):
                with contextlib.suppress(ValueError):
                    ray.kill(ray.get_actor(one["name"], one["namespace"]))
