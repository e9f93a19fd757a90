"""Copied to a server as sitecustomize, this gives its engines a model that does no work."""

import sys

TOKEN = 260  # " the"


def install() -> None:
    import torch

    from engine.execution.outputs.pending import Download, PendingResult
    from engine.execution.runner import Runner

    Runner.launch = lambda _, plan: PendingResult(
        Download(torch.full((len(plan.sample_rows),), TOKEN)), [], [], 0
    )


class _BeforeTheEngine:
    """An import hook, so that the processes that run no engine load no torch."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "engine.core":
            install()


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _BeforeTheEngine())
