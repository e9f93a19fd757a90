"""Runs the app on a Ray of its own, for `rayloom serve`."""

import logging
import math
import signal
import threading
from pathlib import Path

import ray
import torch
from ray import serve

from deployments.app import assemble
from deployments.config import Config
from engine.config import StartupError
from engine.execution.startup.device import choose_device

_SHUTDOWN_S = 10


def serve_forever(config: Config, host: str, port: int, home: Path) -> None:
    # This machine is the whole cluster, so a GPU that it lacks can be refused at once.
    config = config.model_copy(update={"device": choose_device(config).type})
    gpus = config.sizing("Engine").most * config.engine_gpus
    if config.device == "cuda" and gpus > torch.cuda.device_count():
        raise StartupError(f"the engines need {gpus:g} GPUs; {torch.cuda.device_count()} found")
    failure_note = home / "failure"
    app = assemble(config, failure_note)
    sizings = map(config.sizing, ("Ingress", "Engine", "Postprocess"))
    cpus = sum(sizing.most * sizing.cpus for sizing in sizings)
    try:
        # Exactly the CPUs that the replicas reserve, so none waits for ever to be placed.
        ray.init(
            address="local",
            num_cpus=max(math.ceil(cpus), 1),
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put in its own.
        serve.start(http_options={"host": host, "port": port})
        _deploy(app, failure_note)
        print(f"Serving {config.model_names[0]} at http://{host}:{port}/v1", flush=True)
        threading.Event().wait()
    finally:
        _shut_down()


def _deploy(app: serve.Application, failure_note: Path) -> None:
    try:
        serve.run(app, name="rayloom")
    except RuntimeError as error:
        cause = failure_note.read_text() if failure_note.exists() else str(error)
        raise StartupError(cause) from None


def _shut_down() -> None:
    """Give open streams a moment to finish, then end the processes whatever they are doing."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if ray.is_initialized():
        draining = threading.Thread(target=serve.shutdown, daemon=True)
        draining.start()
        draining.join(_SHUTDOWN_S)
    ray.shutdown()
