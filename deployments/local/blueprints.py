"""Reads the models for `rayloom.bind`, and describes the app without our own classes."""

import os
import pickle
from typing import Any

from deployments import preload
from deployments.app import can_grow, plan, with_device_chosen
from deployments.config import Config
from deployments.local.child import order_from_parent
from deployments.local.launch import local_configs
from rayloom.composition import Blueprint, Sealed

_CPU_KEYS = {"engine_cpus", "ingress_cpus", "postprocess_cpus"}


def describe(settings: dict[str, Any], nodes: list[dict[str, Any]]) -> dict[str, Any]:
    configs = [with_device_chosen(config, nodes) for config in local_configs(settings)]
    if sum(node["Alive"] for node in nodes) <= 1 and not can_grow():
        configs = list(map(_reserving_no_cpus, configs))
    return {
        "blueprint": _sealed(plan(configs, over_http=False)),
        "most_engines": max(config.most_engines for config in configs),
        "runtime_env": preload.runtime_env("ray"),
    }


def _reserving_no_cpus(config: Config) -> Config:
    """On a small machine, the user's own tasks and replicas would wait for ever for a CPU."""
    return config.model_copy(update=dict.fromkeys(_CPU_KEYS - config.model_fields_set, 0))


def _sealed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_sealed, value))
    if not isinstance(value, Blueprint):
        return Sealed(pickle.dumps(value))
    kind: Any = value.replica_class
    if scaling := value.options.get("autoscaling_config"):
        scaling["policy"]["policy_function"] = "rayloom.composition:ScalingPolicy"
    arguments = tuple(map(_sealed, value.arguments))
    return Blueprint(f"{kind.__module__}.{kind.__name__}", value.options, arguments)


if __name__ == "__main__":
    with order_from_parent() as (order, report):
        report(describe(order["settings"], order["nodes"]))
    os._exit(0)
