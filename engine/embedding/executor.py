"""The executor of embeddings and scores. With no cache, each chunk is a whole input."""

import logging
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize

from engine.config import EngineConfig, StartupError
from engine.embedding.encoders import load_encoder
from engine.embedding.packing import PackedInputs, SharedPrefix
from engine.embedding.recipe import read_recipe
from engine.execution.outputs.pending import Download
from engine.execution.startup.device import choose_device, describe_device, name_of
from engine.messages import Adapter, Trie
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
        self._recipe, self._shares_prefixes = recipe, config.enable_prefix_caching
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
            self._head = [layer.load(config, self._device) for layer in recipe.head]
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
        inputs = np.split(plan.chunk_token_ids, plan.chunk_lengths.cumsum()[:-1])
        return self._embed(inputs, plan.input_prefixes if self._shares_prefixes else [])

    def submit_forward(self, plan: StepPlan) -> PendingForward:
        raise TypeError("an embedding has no constraint")

    def load_adapter(self, slot: int, adapter: Adapter) -> Future[None]:
        raise TypeError("an embedding model takes no adapters")

    def load_catalogue(self, trie: Trie) -> None:
        raise TypeError("an embedding has no constraint")

    @torch.inference_mode()
    def _embed(self, inputs: list[Indices], prefixes: list[tuple[int, int]]) -> PendingStep:
        """`prefixes` is as in a `StepPlan`."""
        recipe = self._recipe
        if recipe.final_padding is not None:
            inputs = [_without_final(recipe.final_padding, one) for one in inputs]
        order = np.argsort([-len(one) for one in inputs], kind="stable")
        shared = [_prefix_of(inputs[one], *prefixes[one]) for one in order] if prefixes else []
        vectors = self._encoder(PackedInputs([inputs[one] for one in order], self._device, shared))
        for layer in self._head:
            vectors = layer(vectors)
        if recipe.normalizes:
            vectors = normalize(vectors, dim=1)
        return _PendingVectors(Download(vectors[:, : recipe.most_dimensions]), order)

    def _warm_up(self, limits: Limits) -> None:
        """A GPU runs the largest step, so that too little memory shows now."""
        longest, count = min(limits.max_model_len, 8), 1
        if self._device.type != "cpu":
            longest = limits.max_model_len
            count = min(max(limits.max_step_tokens // longest, 1), limits.max_sequences)
        self._embed([np.zeros(longest, np.int64)] * count, []).result()


def _without_final(padding: int, tokens: Indices) -> Indices:
    return tokens[: np.flatnonzero(tokens != padding).max(initial=0) + 1]


def _prefix_of(tokens: Indices, request: int, length: int) -> SharedPrefix | None:
    """It leaves out the last token, whose hidden state is wanted."""
    shared = tokens[: min(length, len(tokens) - 1)].tolist()
    return SharedPrefix(request, tuple(shared)) if shared else None
