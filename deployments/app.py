"""Builds the Serve application. `deployments.app:build` is a public import path."""

import pickle
import zlib
from typing import Any

from ray import serve

from deployments.config import Config
from deployments.engines.replica import Engine
from deployments.ingress import Ingress
from deployments.local.home import Home
from deployments.model_card import read_model
from deployments.postprocess import Postprocess
from deployments.scaling import by_load
from deployments.transport.endpoint import PEER_TIMEOUT_S
from postprocess.vocabulary import Vocabulary

# How long a replica that is being removed may take to finish its streams.
_LONGEST_DRAIN_S = 24 * 3600
# Serve gathers the replicas' loads every 10 s, and this must be longer.
_LOAD_WINDOW_S = 12
# Serve replaces a replica after three such waits. An ingress answers at once unless it is frozen.
_INGRESS_HEALTH_TIMEOUT_S = 8


def build(args: dict[str, Any]) -> serve.Application:
    return assemble(Config.parse(args))


def with_device_chosen(config: Config) -> Config:
    if config.device != "auto":
        return config
    # Imported late, so that `model_card` loads torch first, with garbage collection paused.
    from engine.execution.startup.device import choose_device

    return config.model_copy(update={"device": choose_device(config).type})


def assemble(config: Config, home: Home | None = None) -> serve.Application:
    """There is a `home` only under `rayloom serve`."""
    config = config.with_key_from_environment().with_gpu_memory_shared()
    card, tokenizer = read_model(config)
    config = with_device_chosen(config)

    # Serialized here, because loading it by name would bring transformers, and so torch, into
    # the pool. Compressed, because Serve keeps the arguments in each of its checkpoints.
    serialized = tokenizer.backend_tokenizer.to_str()
    token_bytes = Vocabulary(serialized).for_grammars(card.vocab_size, card.eos_token_ids)
    for_pool, for_engines = (
        zlib.compress(data, level=1) for data in (serialized.encode(), pickle.dumps(token_bytes))
    )
    engines = engine_deployment(config).bind(config, card.model_id, card.vision, for_engines, home)
    templated = bool(tokenizer.response_template)
    pool = _deployment(Postprocess, config).bind(config, card.model_id, for_pool, templated)
    return (
        _deployment(Ingress, config)
        # Past our own limit, so that an excess request gets a 429 rather than a wait in Serve.
        .options(
            max_ongoing_requests=2 * config.max_open_choices + 1024,
            health_check_timeout_s=_INGRESS_HEALTH_TIMEOUT_S,
        )
        .bind(config, card, for_engines, engines, pool, home)
    )


def engine_deployment(config: Config) -> serve.Deployment:
    gpus = config.engine_gpus if config.device == "cuda" else 0
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": config.engine_cpus, "num_gpus": gpus}
    }
    if config.tensor_parallel_size > 1:
        options["placement_group_bundles"] = [config.rank_resources] * config.tensor_parallel_size
        options["placement_group_strategy"] = "STRICT_PACK"
    return _deployment(Engine, config, **options)


def _deployment(replica_class: type, config: Config, **options: Any) -> serve.Deployment:
    name = replica_class.__name__
    fewest, most, cpus = config.sizing(name)
    count: dict[str, Any] = {"num_replicas": fewest}
    if most > fewest:
        autoscaling = {
            "min_replicas": fewest,
            "max_replicas": most,
            "policy": {"policy_function": by_load},
            "look_back_period_s": _LOAD_WINDOW_S,
            "upscale_delay_s": config.upscale_delay_s,
            "downscale_delay_s": config.downscale_delay_s,
        }
        count = {"autoscaling_config": autoscaling}
    options.setdefault("ray_actor_options", {"num_cpus": cpus})
    return serve.deployment(
        replica_class,
        name=name,
        max_ongoing_requests=1024,
        health_check_period_s=2,
        health_check_timeout_s=PEER_TIMEOUT_S + 5,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=_LONGEST_DRAIN_S,
        logging_config={"enable_access_log": False},
        **count | options,
    )
