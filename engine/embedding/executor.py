"""The executor of a model that gives embeddings. With no cache, each chunk is a whole input."""

import logging
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from engine.config import EngineConfig, StartupError
from engine.embedding.encoders import load_encoder
from engine.embedding.packing import PackedInputs
from engine.embedding.recipe import Dense, Recipe, read_recipe
from engine.execution.outputs.pending import Download
from engine.execution.startup.device import choose_device, describe_device, name_of
from engine.messages import Adapter, Trie
from engine.models.checkpoints.weights import open_weights
from engine.snapshot import EngineSummary
from engine.step.executor import PendingForward, PendingStep
from engine.step.limits import Capacity, Limits
from engine.step.plan import Indices, StepPlan
from engine.step.result import StepResult

_log = logging.getLogger("rayloom")

# Inputs and tokens per step. A CPU is fastest while a step's activations fit its caches.
_DEFAULT_STEP = {"cuda": (1024, 32768), "cpu": (128, 1024)}


class _PendingVectors(NamedTuple):
    vectors: Download
    # The chunk that each of them is of.
    order: Indices

    def ready(self) -> bool:
        return self.vectors.arrival.is_reached()

    def result(self) -> StepResult:
        return StepResult(vectors=self.vectors.wait()[self.order.argsort()])


class EmbeddingExecutor:
    def __init__(self, config: EngineConfig) -> None:
        recipe, self._device = read_recipe(config), choose_device(config)
        inputs, tokens = _DEFAULT_STEP["cpu" if self._device.type == "cpu" else "cuda"]
        limits = Limits(
            max_model_len=recipe.max_model_len,
            max_sequences=config.max_num_seqs or inputs,
            max_step_tokens=config.max_num_batched_tokens or tokens,
            block_size=config.block_size,
            windows=(),
        )
        self.capacity = Capacity(limits=limits, num_blocks=0)
        _log.info("Loading the weights of %s.", config.model)
        try:
            loaded = load_encoder(config, recipe, self._device)
            self._encoder, self.fallbacks = loaded.encoder, loaded.fallbacks
            self._pooler = Pooler(config, recipe, self._device)
            self._warm_up(limits)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                "too little memory on the GPU: lower max_num_batched_tokens or max_model_len"
            ) from error
        self._summary = EngineSummary(
            device=describe_device(self._device),
            dtype=name_of(loaded.dtype),
            weight_bytes=loaded.weight_bytes,
            max_model_len=recipe.max_model_len,
        )

    def summarize(self) -> EngineSummary:
        return self._summary

    def submit(self, plan: StepPlan) -> PendingStep:
        return self._embed(np.split(plan.chunk_token_ids, plan.chunk_lengths.cumsum()[:-1]))

    def submit_forward(self, plan: StepPlan) -> PendingForward:
        raise TypeError("an embedding has no constraint")

    def load_adapter(self, slot: int, adapter: Adapter) -> Future[None]:
        raise TypeError("an embedding model takes no adapters")

    def load_catalogue(self, trie: Trie) -> None:
        raise TypeError("an embedding has no constraint")

    @torch.inference_mode()
    def _embed(self, inputs: list[Indices]) -> PendingStep:
        order = np.argsort([-len(one) for one in inputs], kind="stable")
        packed = PackedInputs([inputs[one] for one in order], self._device)
        return _PendingVectors(Download(self._pooler(self._encoder(packed), packed)), order)

    def _warm_up(self, limits: Limits) -> None:
        """A GPU runs the largest step, so that too little memory shows now."""
        longest, count = min(limits.max_model_len, 8), 1
        if self._device.type != "cpu":
            longest = limits.max_model_len
            count = min(max(limits.max_step_tokens // longest, 1), limits.max_sequences)
        self._embed([np.zeros(longest, np.int64)] * count).result()


class Pooler:
    """From the hidden states of each input to its one vector. All of it is in float32."""

    def __init__(self, config: EngineConfig, recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self._dense_layers = [_DenseLayer(config, dense, device) for dense in recipe.dense_layers]

    def __call__(self, hidden: Tensor, inputs: PackedInputs) -> Tensor:
        vectors = torch.cat([_pool(mode, hidden, inputs) for mode in self._recipe.modes], dim=1)
        for layer in self._dense_layers:
            vectors = layer(vectors)
        if self._recipe.normalizes:
            vectors = normalize(vectors, dim=1)
        return vectors[:, : self._recipe.most_dimensions]


class _DenseLayer:
    def __init__(self, config: EngineConfig, dense: Dense, device: torch.device) -> None:
        weights = open_weights(config, device, dense.folder)

        def read(name: str, *shape: int) -> Tensor:
            return weights.read(f"linear.{name}", shape).to(device, torch.float32, copy=True)

        self._weight = read("weight", dense.outputs, dense.inputs)
        self._bias = read("bias", dense.outputs) if dense.bias else None
        self._activation = getattr(torch.nn, dense.activation)()

    def __call__(self, x: Tensor) -> Tensor:
        return self._activation(linear(x, self._weight, self._bias))


def _pool(mode: str, hidden: Tensor, inputs: PackedInputs) -> Tensor:
    def reduced(rows: Tensor, how: str) -> Tensor:
        # `unsafe` skips a check of the lengths, for which the host would wait for a GPU.
        return torch.segment_reduce(rows.float(), how, lengths=inputs.lengths, unsafe=True)

    match mode:
        case "cls":
            return hidden[inputs.starts].float()
        case "lasttoken":
            return hidden[inputs.starts + inputs.lengths - 1].float()
        case "mean_sqrt_len_tokens":
            return reduced(hidden, "sum") / inputs.lengths[:, None].sqrt()
        case "weightedmean":
            weights = inputs.positions[:, None].float() + 1
            return reduced(hidden * weights, "sum") / reduced(weights, "sum")
    return reduced(hidden, mode)
