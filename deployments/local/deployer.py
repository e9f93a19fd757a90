"""A short-lived process that reads and checks the models, and then deploys the app.

It works while the driver starts Ray, and it takes torch with it when it ends. Its standard input is
a connection to the driver.
"""

import logging
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

import ray
import torch
from ray import serve

from deployments.app import plan
from deployments.config import Config
from deployments.config.models import engine_name, versions_of
from deployments.failed_start import cause_of, last_line
from engine.config import StartupError
from engine.execution.startup.device import choose_device


def _deploy(driver: Connection) -> None:
    configs, server_folder, over_http = driver.recv()
    app = plan(_with_devices(configs), server_folder, over_http).bind()
    address, name = driver.recv()
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    # The driver is starting Serve. Until it has, `serve.run` would start one with other options.
    while over_http and not serve.status().proxies:
        time.sleep(0.05)
    try:
        serve.run(app, name=name, route_prefix="/" if over_http else None)
    except RuntimeError as error:
        if not _starts_without_some_versions(name, configs):
            # Serve's message ends with a replica's traceback.
            raise StartupError(last_line(str(error))) from None
    ray.shutdown()


def _starts_without_some_versions(app_name: str, configs: Sequence[Config]) -> bool:
    """Waits for the deployments that have not failed, and says whether they are enough."""
    while app := serve.status().applications.get(app_name):
        working = {name for name, one in app.deployments.items() if one.status != "DEPLOY_FAILED"}
        needs: list[set[str]] = [
            {name} for name in ("Ingress", "Postprocess") if name in app.deployments
        ]
        needs += [
            {engine_name(one, configs) for one in versions_of(config, configs)}
            for config in configs
        ]
        if not all(working & either for either in needs):
            break
        if all(app.deployments[name].status == "HEALTHY" for name in working):
            return True
        time.sleep(0.5)
    return False


def _with_devices(configs: Sequence[Config]) -> list[Config]:
    """This machine is the whole cluster, so a GPU that it lacks can be refused at once."""
    configs = [one.model_copy(update={"device": choose_device(one).type}) for one in configs]
    needs: dict[bool, list[float]] = {True: [0], False: []}
    for config in configs:
        if config.device == "cuda":
            own = config.most_engines * config.engine_gpus * config.tensor_parallel_size
            needs[not config.engine_replicas and not config.prefill_replicas].append(own)
    # Models that sleep take turns, so only the largest of them must fit beside the others.
    gpus = sum(needs[False]) + max(needs[True])
    if round(gpus, 4) > torch.cuda.device_count():
        raise StartupError(f"the engines need {gpus:g} GPUs; {torch.cuda.device_count()} found")
    return configs


def main() -> None:
    """Sends the driver None once the app runs, or else why it does not."""
    driver = Connection(0)
    try:
        _deploy(driver)
    except Exception as error:
        driver.send(cause_of(error))
    else:
        driver.send(None)
    os._exit(0)


if __name__ == "__main__":
    main()
