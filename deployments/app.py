"""Builds the Serve application. `deployments.app:build` is a public import path."""

import os
import pickle
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve

from deployments import preload
from deployments.config import Config
from deployments.config.models import engine_name, parse_models, versions_of
from deployments.config.replicas import EngineReplicaConfig, StoreConfig
from deployments.engines.log_lines import ModelLabel
from deployments.engines.replica import Engine
from deployments.ingress import HandleIngress, Ingress, ModelEntry
from deployments.liveness import LONGEST_SILENCE_S
from deployments.log import log
from deployments.model_card import pinned, read_model
from deployments.postprocess import Postprocess
from deployments.server_folder import ServerFolder
from engine.config import StartupError
from engine.execution.startup.device import choose_device
from engine.execution.startup.preflight import fetch_and_check_weights
from postprocess.vocabulary import Vocabulary
from preprocess.card import ModelCard
from rayloom.composition import Blueprint

# How long a replica that is being removed may go on. An ingress only finishes its streams. After a
# failed redeploy, the old engines and pool serve in that state until the next one.
_LONGEST_INGRESS_DRAIN_S, _LONGEST_DRAIN_S = 24 * 3600, 365 * 24 * 3600
# The defaults of `room_timeout_s`. A cluster takes minutes to get a machine.
_ROOM_TIMEOUT_S, _ROOM_TIMEOUT_ON_A_CLUSTER_S = 60, 600


def build(args: dict[str, Any]) -> serve.Application:
    return plan(parse_models(args)).bind()


def with_device_chosen(config: Config, nodes: list[dict[str, Any]] | None = None) -> Config:
    """`nodes` are the cluster's, for a process that has not joined it."""
    if config.device != "auto":
        return config
    if nodes is None:
        nodes = ray.nodes() if ray.is_initialized() else []
    nodes = [node for node in nodes if node["Alive"]]
    if len(nodes) <= 1 and not can_grow():
        return config.model_copy(update={"device": choose_device(config).type})
    # The node that builds the app is not where the engines will run.
    if not any(node["Resources"].get("GPU") for node in nodes):
        raise StartupError("set device to cuda or cpu: this cluster shows no GPU, but may get some")
    return config.model_copy(update={"device": "cuda"})


def can_grow() -> bool:
    """A cluster may have only its head. KubeRay sets the variable, and `ray up` writes the file."""
    launcher_file = Path.home() / "ray_bootstrap_config.yaml"
    is_launched = launcher_file.is_file() and "node_types" in launcher_file.read_text()
    return is_launched or "RAY_CLUSTER_NAME" in os.environ


def plan(
    configs: Sequence[Config], server_folder: ServerFolder | None = None, over_http: bool = True
) -> Blueprint:
    """There is a `server_folder` only on a Ray that we have started."""
    entries, engines, prefills, is_templated = [], [], [], False
    for_pool: list[bytes] = []
    for config, card, tokenizer in _read_all(configs, is_local=server_folder is not None):
        token_bytes = []
        if not card.embedding:
            # It is serialized here, as loading it by name would bring transformers, and so torch,
            # into the pool. It is compressed, as Serve keeps arguments in each of its checkpoints.
            serialized = tokenizer.backend_tokenizer.to_str()
            card = replace(card, vocabulary=len(for_pool))
            token_bytes = Vocabulary(serialized).for_grammars(card.vocab_size, card.eos_token_ids)
            for_pool.append(zlib.compress(serialized.encode(), 1))
            is_templated |= bool(tokenizer.response_template)
        packed_tokens = zlib.compress(pickle.dumps(token_bytes), 1)
        entries.append(ModelEntry(config, card, packed_tokens))
        arguments = (
            config.only(EngineReplicaConfig),
            config.only(StoreConfig),
            card.model_id,
            card.digests,
            ModelLabel(config.label, card.tool_format),
            card.vision,
            packed_tokens,
            server_folder,
        )
        engine, prefill = (engine_name(config, configs, role) for role in ("Engine", "Prefill"))
        engines.append(engine_blueprint(config, engine, arguments))
        is_split = config.prefill_replicas > 0
        prefills.append(engine_blueprint(config, prefill, arguments) if is_split else None)

    shared = _for_shared_deployments([entry.config for entry in entries])
    pool_id = repr([entry.card.model_id for entry in entries if not entry.card.embedding])
    pool = None
    if for_pool:
        pool = _blueprint(Postprocess, shared, (pool_id, for_pool, is_templated, server_folder))
    return _blueprint(
        Ingress if over_http else HandleIngress,
        shared,
        (entries, engines, prefills, pool, pool_id, server_folder),
        name="Ingress",
        # This is past our own limit, so that an excess request gets a 429 and does not wait.
        max_ongoing_requests=2 * sum(config.max_open_choices for config in configs) + 1024,
        # Serve replaces a replica after three such waits.
        health_check_timeout_s=LONGEST_SILENCE_S / 3,
        # With an empty one, Serve also tells the ingress when the operator's own is taken away.
        user_config={},
        # The old replicas take the traffic until the new ones have engines.
        max_surge_percent=100,
        graceful_shutdown_timeout_s=_LONGEST_INGRESS_DRAIN_S,
    )


def _for_shared_deployments(configs: Sequence[Config]) -> Config:
    """They are sized for the most demanding model, whatever its place in the list."""
    delays = {
        "upscale_delay_s": min(config.upscale_delay_s for config in configs),
        "downscale_delay_s": max(config.downscale_delay_s for config in configs),
    }
    return max(configs, key=lambda config: config.device == "cuda").model_copy(update=delays)


def _read_all(configs: Sequence[Config], is_local: bool) -> list[tuple[Config, ModelCard, Any]]:
    """On a cluster, only the engines' own nodes download the weights.

    A deploy that is refused leaves the running app as it is. `rayloom serve` has none to fall back
    on, so it starts while each model has one good version.
    """
    models, broken = [], set()
    for config in configs:
        try:
            models.append(model := _read_pinned(config))
            if is_local:
                fetch_and_check_weights(model[0], model[1].vision)
        except StartupError as error:
            broken.add(config.label)
            if not is_local or all(one.label in broken for one in versions_of(config, configs)):
                cause = f"{config.label}: {error}" if len(configs) > 1 else str(error)
                raise StartupError(cause) from None
            log.error("%s will take no traffic: %s", config.label, error)
    return models


def _read_pinned(config: Config) -> tuple[Config, ModelCard, Any]:
    config = config.with_key_from_environment().with_gpu_memory_shared()
    # The device decides how large an image may be by default.
    card, tokenizer = read_model(config := with_device_chosen(pinned(config)))
    found: dict[str, Any] = {"runner": "pooling" if card.embedding else "generate"}
    if config.room_timeout_s is None:
        found["room_timeout_s"] = _ROOM_TIMEOUT_ON_A_CLUSTER_S if can_grow() else _ROOM_TIMEOUT_S
    return config.model_copy(update=found), card, tokenizer


def engine_blueprint(config: Config, name: str, arguments: tuple[Any, ...]) -> Blueprint:
    gpus = config.engine_gpus if config.device == "cuda" else 0
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": config.engine_cpus, "num_gpus": gpus}
    }
    if config.tensor_parallel_size > 1:
        options["placement_group_bundles"] = [config.rank_resources] * config.tensor_parallel_size
        options["placement_group_strategy"] = "STRICT_PACK"
    return _blueprint(Engine, config, arguments, name=name, **options)


def _blueprint(
    replica_class: type, config: Config, arguments: tuple[Any, ...], **options: Any
) -> Blueprint:
    name = options.setdefault("name", replica_class.__name__)
    fewest, most, cpus = config.sizing(name.partition("-")[0])
    count: dict[str, Any] = {"num_replicas": fewest}
    if most > fewest:
        delays = config.model_dump(include={"upscale_delay_s", "downscale_delay_s"})
        autoscaling = {
            "min_replicas": fewest,
            "max_replicas": most,
            # The policy keeps the delays itself, since it decides by all that it saw during them.
            "policy": {"policy_function": "deployments.scaling:by_load", "policy_kwargs": delays},
            **dict.fromkeys(delays, 0),
        }
        count = {"autoscaling_config": autoscaling}
    actor_options = options.setdefault("ray_actor_options", {"num_cpus": cpus})
    actor_options["runtime_env"] = preload.runtime_env("torch" if name == "Ingress" else "ray")
    # Serve cannot tell a busy replica from a frozen one. Our own checks can, and end only those.
    options.setdefault("health_check_timeout_s", LONGEST_SILENCE_S + 10)
    defaults = {
        "max_ongoing_requests": 1024,
        "health_check_period_s": 3,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": _LONGEST_DRAIN_S,
        "logging_config": {"enable_access_log": False},
    }
    return Blueprint(replica_class, defaults | count | options, arguments)
