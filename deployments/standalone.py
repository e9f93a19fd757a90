"""Runs the app on a Ray of its own, for `rayloom serve`."""

import logging
import math
import re
import signal
import threading

import ray
import torch
from ray import serve

from deployments.app import build
from deployments.config import Config
from engine.config import StartupError
from engine.execution.startup import choose_device

_SHUTDOWN_S = 10


def serve_forever(config: Config, host: str, port: int) -> None:
    gpus = config.engine_replicas * config.engine_gpus
    if choose_device(config).type == "cuda" and gpus > torch.cuda.device_count():
        raise StartupError(f"the engines need {gpus:g} GPUs; {torch.cuda.device_count()} found")
    app = build(config.model_dump())
    cpus = (
        config.ingress_replicas * config.ingress_cpus
        + config.engine_replicas * config.engine_cpus
        + config.postprocess_replicas * config.postprocess_cpus
    )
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
        _deploy(app)
        print(f"Serving {config.served_model_name} at http://{host}:{port}/v1", flush=True)
        threading.Event().wait()
    finally:
        _shut_down()


def _deploy(app: serve.Application) -> None:
    try:
        serve.run(app, name="rayloom")
    except RuntimeError as error:
        # Serve reports a replica's failure as the text of its traceback.
        causes = re.findall(r"(?:StartupError|MissingFile): (.+)", str(error))
        raise StartupError(causes[-1] if causes else str(error)) from None


def _shut_down() -> None:
    """Give open streams a moment to finish, then end the processes whatever they are doing."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if ray.is_initialized():
        draining = threading.Thread(target=serve.shutdown, daemon=True)
        draining.start()
        draining.join(_SHUTDOWN_S)
    ray.shutdown()
