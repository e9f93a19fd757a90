"""Builds the Serve application. `deployments.app:build` is a public import path."""

import zlib
from typing import Any

import torch
from ray import serve

from deployments.config import Config
from deployments.engine import Engine
from deployments.ingress import Ingress
from deployments.model_card import read_model
from deployments.postprocess import Postprocess

# How long a replica that is being removed may take to finish its streams.
_DRAIN_S = 3600


def build(args: dict[str, Any]) -> serve.Application:
    config = Config.parse(args)
    card, tokenizer = read_model(config)
    if config.device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        config = config.model_copy(update={"device": device})

    engines = _deployment(
        Engine,
        config.engine_replicas,
        num_cpus=config.engine_cpus,
        num_gpus=config.engine_gpus if config.device == "cuda" else 0,
    ).bind(config)
    # Serialized here, because loading it by name would bring transformers, and so torch, into
    # the pool. Compressed, because Serve keeps the arguments in each of its checkpoints.
    pool = _deployment(
        Postprocess, config.postprocess_replicas, num_cpus=config.postprocess_cpus
    ).bind(zlib.compress(tokenizer.backend_tokenizer.to_str().encode(), level=1))
    return (
        _deployment(Ingress, config.ingress_replicas, num_cpus=config.ingress_cpus)
        # Past our own limit, so that an excess request gets a 429 rather than a wait in Serve.
        .options(max_ongoing_requests=2 * config.max_open_choices + 1024)
        .bind(config, card, engines, pool)
    )


def _deployment(replica_class: type, replicas: int, **resources: float) -> serve.Deployment:
    return serve.deployment(
        replica_class,
        name=replica_class.__name__,
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=1024,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=_DRAIN_S,
        logging_config={"enable_access_log": False},
    )
