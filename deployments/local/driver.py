"""Runs the app on a Ray of its own, and gives up if that Ray cannot go on."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
import ray
from ray import serve
from ray.exceptions import RayError

from deployments.config import Config
from deployments.config.models import engine_name, versions_of
from deployments.failed_start import cause_of, last_line
from deployments.local.listener import Listener
from deployments.local.proxy import Certificates, http_options
from deployments.local.relay import start_relay
from deployments.log import log
from deployments.metrics.shortfalls import full_folder
from deployments.server_folder import ServerFolder
from engine.config import StartupError
from rayloom.sender import wait_for

_APP = "rayloom"
# Ray restarts its other processes, and Serve its replicas, but nothing restarts these.
_VITAL_PROCESSES = ("gcs_server", "raylet")
# These serve the cluster's autoscaler and its usage statistics. `ray.init` always starts them.
_NEEDLESS_SCRIPTS = (
    "/autoscaler/_private/monitor.py",
    "/autoscaler/v2/monitor.py",
    "/dashboard/dashboard.py",
)
# Ray only counts CPUs. With more than the replicas can reserve, none waits for ever to be placed.
_NOMINAL_CPUS = 4096
_WATCH_PERIOD_S, _STATUS_PERIOD_S, _TLS_PERIOD_S = 1, 15, 2


class ServerLost(Exception):
    """The message is one line, for the operator."""


def serve_forever(
    configs: Sequence[Config],
    listener: Listener | None,
    server_folder: ServerFolder,
    deployer: Connection,
) -> None:
    """The supervisor ends Ray's processes, whether this gives up or is killed."""
    try:
        _serve(configs, listener, server_folder, deployer)
    except Exception as error:
        is_foreseen = isinstance(error, StartupError | ServerLost)
        if (has_started := server_folder.ready_note.exists()) and not is_foreseen:
            raise
        cause = str(error) if is_foreseen else cause_of(error)
        if listener or has_started:
            print(f"rayloom: {cause}", file=sys.stderr, flush=True)
        else:
            server_folder.refusal_note.write_text(cause)


def _serve(
    configs: Sequence[Config],
    listener: Listener | None,
    server_folder: ServerFolder,
    deployer: Connection,
) -> NoReturn:
    options = http_options(listener) if listener else None
    certificates = listener and Certificates(listener, server_folder)
    deployer.send((configs, server_folder, listener is not None))
    log.info("Starting Ray.")
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    context: Any = ray.init(
        address="local",
        num_cpus=_NOMINAL_CPUS,
        include_dashboard=False,
        logging_level=logging.WARNING,
    )
    for child in psutil.Process().children():
        if any(word.endswith(_NEEDLESS_SCRIPTS) for word in child.cmdline()):
            child.kill()
            child.wait()
    vital = {
        one: one.name() for one in psutil.Process().children() if one.name() in _VITAL_PROCESSES
    }
    # Serve's calls wait for ever on a Ray that has died, so they run beside the watch.
    thread = ThreadPoolExecutor(1)
    # A version's failure is not the end, and the deployer finds out whether the others start.
    may_fail = tuple(
        f"{engine_name(one, configs, role)}: "
        for one in configs
        for role in ("Engine", "Prefill")
        if len(versions_of(one, configs)) > 1
    )
    _watch(thread.submit(_deploy, deployer, options), vital, server_folder, may_fail)
    if listener is None:
        wait_for(start_relay(server_folder.relay_socket, serve.get_app_handle(_APP)))
    server_folder.ready_note.touch()
    if listener:
        names = ", ".join(dict.fromkeys(config.model_names[0] for config in configs))
        print(f"Serving {names} at {listener.url}/v1", flush=True)
    if listener and listener.enable_ssl_refresh:
        threading.Thread(target=_keep_fresh, args=(certificates,), daemon=True).start()
    _watch(thread.submit(_until_serve_gives_up, context["session_dir"]), vital, server_folder)
    raise ServerLost("Serve has given up restarting a replica; its log has the cause")


def _watch(
    work: Future[None],
    vital: dict[psutil.Process, str],
    server_folder: ServerFolder,
    may_fail: tuple[str, ...] = (),
) -> None:
    while True:
        is_done = work.done()
        if server_folder.failure_note.exists():
            cause = server_folder.failure_note.read_text()
            server_folder.failure_note.unlink()
            if not (server_folder.ready_note.exists() or cause.startswith(may_fail)):
                raise StartupError(cause)
            log.error("A replica cannot start: %s", cause)
        for process, name in vital.items():
            if not _is_running(process):
                raise ServerLost(f"Ray's {name} has died")
        if is_done:
            return work.result()
        wait([work], _WATCH_PERIOD_S)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _deploy(deployer: Connection, options: dict[str, Any] | None) -> None:
    """Serve is started here, since the replicas' logs go to the driver that has started it."""
    if options is None:
        serve.start(proxy_location="Disabled")
    with contextlib.suppress(ConnectionError):  # It may have refused the model and ended already.
        deployer.send((ray.get_runtime_context().gcs_address, _APP))
    # Serve takes seconds to start its proxies, and the deployer's answer need not wait for them.
    serve_start = ThreadPoolExecutor(1).submit(serve.start, http_options=options)
    while not deployer.poll(_WATCH_PERIOD_S):
        if serve_start.done() and (error := serve_start.exception()):
            raise StartupError(last_line(str(error)))
    try:
        refusal = deployer.recv()
    except (EOFError, ConnectionError):
        refusal = "the process that reads and deploys the model has died"
    if refusal:
        raise StartupError(refusal)
    serve_start.result()


def _keep_fresh(certificates: Certificates) -> NoReturn:
    while True:
        time.sleep(_TLS_PERIOD_S)
        certificates.refresh()


def _until_serve_gives_up(ray_folder: str) -> None:
    problem = None
    while True:
        time.sleep(_STATUS_PERIOD_S)
        # The other processes log through files in that folder, so only this one can say so.
        before, problem = problem, full_folder(ray_folder)
        if problem and not before:
            log.error("%s", problem)
        try:
            app = serve.status().applications.get(_APP)
        except RayError:  # The controller has died, and Ray is restarting it.
            continue
        if app and app.status == "DEPLOY_FAILED" and not _can_answer(app.deployments):
            return


def _can_answer(deployments: "dict[str, serve.schema.DeploymentStatusOverview]") -> bool:
    """One model with an engine is enough, and so is one that is asleep."""
    alive = {name: _has_a_replica(status) for name, status in deployments.items()}
    shared = [alive.pop(name) for name in ("Ingress", "Postprocess") if name in alive]
    return all(shared) and any(alive[name] for name in alive if name.startswith("Engine"))


def _has_a_replica(deployment: "serve.schema.DeploymentStatusOverview") -> bool:
    if deployment.status == "HEALTHY":
        return True
    return any(count for state, count in deployment.replica_states.items() if state != "STOPPING")
