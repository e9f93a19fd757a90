"""Starts a server on this machine, for `rayloom serve`, `rayloom run-batch` and an `LLM`."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from deployments import preload
from deployments.config import Config
from deployments.config.models import parse_models
from deployments.garbage import collection_paused
from deployments.local.environment import (
    isolated_environment,
    own_ports,
    plain_log_settings,
    quiet_node_settings,
    serve_settings,
)
from deployments.local.listener import Listener
from deployments.local.proxy import haproxy_settings, uses_haproxy
from deployments.log import log
from deployments.server_folder import ServerFolder, haproxy_paths, private_folder

_Listener = TypeVar("_Listener", Listener, None)
_WITHOUT_HTTP = {"RAY_SERVE_ENABLE_HA_PROXY": "0", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0"}


def local_configs(settings: dict[str, Any]) -> list[Config]:
    return list(map(_with_absolute_paths, parse_models(settings)))


@contextlib.contextmanager
def prepared(
    configs: Sequence[Config], wanted: _Listener
) -> Iterator[tuple[Callable[[], None], ServerFolder, _Listener]]:
    """Gives what the driver is to run. Inside it, this process has another folder and home.

    Without a listener, the server is a private one, and takes calls only through its relay.
    """
    claim: Any = wanted.claimed() if wanted else contextlib.nullcontext()
    with (
        claim as listener,
        own_ports() as ports,
        private_folder() as folder,
        # Ray's workers import from the driver's folder, where a user's own engine.py would hide
        # ours. This one is empty.
        contextlib.chdir(folder),
    ):
        defaults = serve_settings() | quiet_node_settings() | plain_log_settings() | ports
        defaults |= haproxy_paths(folder)
        server_folder = ServerFolder(Path(folder))
        os.environ.update(defaults | os.environ | isolated_environment(server_folder.path))
        os.environ[preload.OURS_VARIABLE] = "1"  # No user's code runs on this Ray.
        if listener is None:
            os.environ.update(_WITHOUT_HTTP)
        elif uses_haproxy(os.environ):
            os.environ.update(haproxy_settings(listener))
        yield partial(_drive, configs, listener, server_folder), server_folder, listener


def _drive(
    configs: Sequence[Config], listener: Listener | None, server_folder: ServerFolder
) -> None:
    log.info("Reading %s.", ", ".join(config.model for config in configs))
    deployer = _start_deployer()
    with collection_paused():
        from deployments.local.driver import serve_forever

    serve_forever(configs, listener, server_folder, deployer)


def _start_deployer() -> Connection:
    """It is the first to need the templates, and so they make their imports while Ray starts."""
    os.environ[preload.OWNER_VARIABLE] = str(os.getpid())
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        subprocess.Popen(
            [sys.executable, "-P", preload.__file__, Path(__file__).with_name("deployer.py")],
            stdin=theirs.fileno(),
            env=os.environ | preload.runtime_env("torch")["env_vars"],
        )
    return ours


def _with_absolute_paths(config: Config) -> Config:
    """The server runs in another folder, with another home."""
    speculation = config.speculative_config
    changes: dict[str, Any] = {
        "served_model_name": list(config.model_names),
        "download_dir": config.download_dir and _absolute(config.download_dir),
        "catalogues": {
            name: _absolute(file)
            if isinstance(file, str)
            else file.model_copy(update={"path": _absolute(file.path)})
            for name, file in config.catalogues.items()
        },
        "keys_file": config.keys_file and _absolute(config.keys_file),
        "lora_dir": config.lora_dir and _absolute(config.lora_dir),
        "lora_modules": [_with_folder(module, "path") for module in config.lora_modules],
        "speculative_config": speculation and _with_folder(speculation, "model"),
    }
    # These are paths only if they exist. Otherwise they are a hub's names, or a template's text.
    tests = {"model": os.path.isdir, "tokenizer": os.path.isdir, "chat_template": os.path.isfile}
    for name, exists in tests.items():
        if (value := getattr(config, name)) and exists(path := _absolute(value)):
            changes[name] = path
    return config.model_copy(update=changes)


def _with_folder(settings: BaseModel, field: str) -> BaseModel:
    if (value := getattr(settings, field)) and os.path.isdir(path := _absolute(value)):
        return settings.model_copy(update={field: path})
    return settings


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
