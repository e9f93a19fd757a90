"""Refuses a model by naming what it has that Rayloom lacks."""

from typing import Any, NoReturn

from engine.config import StartupError


def refuse_unless(name: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        refuse(name, value)


def refuse_unused(tensor: str) -> NoReturn:
    raise StartupError(f"the checkpoint has the tensor {tensor}, but config.json gives it no use")


def refuse(name: str, value: Any) -> NoReturn:
    raise StartupError(f"the model's {name} is not supported: {value!r:.100}")
