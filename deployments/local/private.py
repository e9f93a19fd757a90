"""The server of an `LLM` whose process has no Ray. It has no HTTP, and it ends with its parent."""

import os
import signal
from typing import Any

from deployments.local.child import order_from_parent
from deployments.local.launch import local_configs, prepared
from deployments.local.supervisor import running
from engine.config import StartupError

_PERIOD_S = 0.05


def _serve(settings: dict[str, Any], parent: int, report: Any) -> None:
    configs = local_configs(settings)
    with prepared(configs, None) as (drive, folder, _), running(drive, folder) as (driver, _):
        is_ready = False
        while driver.is_alive() and os.getppid() == parent:
            if not is_ready and (is_ready := folder.ready_note.exists()):
                most_engines = max(config.most_engines for config in configs)
                report({"socket": str(folder.relay_socket), "most_engines": most_engines})
            driver.join(_PERIOD_S * (10 if is_ready else 1))
        if folder.refusal_note.exists():
            raise StartupError(folder.refusal_note.read_text())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with order_from_parent() as (order, report):
        _serve(order["settings"], order["parent"], report)
