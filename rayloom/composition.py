"""Rayloom as a part of a Serve app, in a process that must not import the app's own modules.

A child process reads the models, and describes the deployments in blueprints. Those name each class
by its import path, and keep each argument pickled until it is in a replica.
"""

import dataclasses
import importlib
import json
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rayloom.errors import AppError

if TYPE_CHECKING:
    from ray.serve import Application

_OWN_IMPORTS = Path(__file__).parents[1] / "deployments" / "own_imports.py"


class Blueprint(NamedTuple):
    """A deployment and its arguments, among which may be other blueprints and lists of them."""

    replica_class: type | str
    options: dict[str, Any]
    arguments: tuple[Any, ...] = ()

    def bind(self) -> "Application":
        from ray import serve

        def bound(argument: Any) -> Any:
            if isinstance(argument, list):
                return list(map(bound, argument))
            return argument.bind() if isinstance(argument, Blueprint) else argument

        deployment: Any = serve.deployment(**self.options)
        return deployment(self.replica_class).bind(*map(bound, self.arguments))


@dataclasses.dataclass
class Sealed:
    """A pickle that Serve can pass around. It opens in a process that has the app's modules."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self.data,)


def _opened(data: bytes) -> Any:
    return pickle.loads(data) if "deployments.own_imports" in sys.modules else Sealed(data)


class ScalingPolicy:
    """Serve imports a policy where the app is bound, but makes one only in its controller."""

    def __new__(cls, **delays: float) -> Any:
        runpy.run_path(str(_OWN_IMPORTS))["claim"]()
        return importlib.import_module("deployments.scaling").by_load(**delays)


def bind(model: str | os.PathLike[str] | None = None, **settings: Any) -> "Application":
    """Rayloom as an argument of your own deployment's `bind`. Give its handle to `connect`.

    The settings are the config's keys. An app can have only one, which may have several `models`.
    """
    return describe(with_model(model, settings))["blueprint"].bind()


def with_model(model: object, settings: dict[str, Any]) -> dict[str, Any]:
    if model is None and "models" not in settings:
        raise TypeError("name a model, or give a list of them as `models`")
    return settings if model is None else {"model": model} | settings


def describe(settings: dict[str, Any]) -> dict[str, Any]:
    ray = sys.modules.get("ray")
    nodes = ray.nodes() if ray and ray.is_initialized() else []
    child = start_child("deployments.local.blueprints", settings, nodes=nodes)
    try:
        return report_of(child)
    finally:
        child.kill()
        child.wait()


def start_child(module: str, settings: dict[str, Any], **more: Any) -> "subprocess.Popen[bytes]":
    """Runs a module of the app, where a terminal's Ctrl-C does not reach it."""
    plain = {key: json.loads(_as_json(key, value)) for key, value in settings.items()}
    child = subprocess.Popen(
        [sys.executable, "-P", _OWN_IMPORTS, module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert child.stdin is not None
    with child.stdin:
        pickle.dump({"settings": plain, **more}, child.stdin)
    return child


def report_of(child: "subprocess.Popen[bytes]") -> dict[str, Any]:
    assert child.stdout is not None
    with child.stdout:
        try:
            report = pickle.load(child.stdout)
        except EOFError:
            raise AppError("the app did not start; its log on stderr has the cause") from None
    if isinstance(report, str):
        raise AppError(report)
    return report


def _as_json(key: str, value: Any) -> str:
    def plain(part: Any) -> Any:
        if isinstance(part, os.PathLike):
            return os.fspath(part)
        if type(part).__module__ == "torch" and str(part).startswith("torch."):
            return str(part).removeprefix("torch.")  # It is a dtype.
        raise TypeError(f"{key} takes plain values, lists and dicts, not {part!r:.60}")

    return json.dumps(value, default=plain)
