"""The embedding engine. An engine actor drives it as it does `engine.core.Engine`."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from engine.config import EngineConfig, StartupError
from engine.embedding.encoders import load_encoder
from engine.embedding.packing import PackedInputs
from engine.embedding.pooler import Pooler
from engine.embedding.queue import InputQueue
from engine.embedding.recipe import read_recipe
from engine.execution.startup.device import choose_device, describe_device, name_of
from engine.messages import Abort, Embed, TokenIds, VectorBatch
from engine.snapshot import EngineSnapshot, EngineSummary, Room, Timing

_log = logging.getLogger("rayloom")

# Inputs and tokens per step. A CPU is fastest while a step's activations fit its caches.
_DEFAULT_STEP = {"cuda": (1024, 32768), "cpu": (128, 1024)}


class EmbeddingEngine:
    """One thread makes it and calls it. Other threads may only read `snapshot`."""

    def __init__(self, config: EngineConfig) -> None:
        recipe, self._device = read_recipe(config), choose_device(config)
        inputs, tokens = _DEFAULT_STEP["cpu" if self._device.type == "cpu" else "cuda"]
        self._max_inputs = config.max_num_seqs or inputs
        self._max_tokens = config.max_num_batched_tokens or tokens
        self._room = Room(recipe.max_model_len, max_beams=0, kv_blocks=0)
        self._queue = InputQueue(config.scheduling_policy)
        self._num_steps = self._num_embedded = 0
        _log.info("Loading the weights of %s.", config.model)
        try:
            loaded = load_encoder(config, recipe, self._device)
            self._encoder, self.fallbacks = loaded.encoder, loaded.fallbacks
            self._pooler = Pooler(config, recipe, self._device)
            self._warm_up()
        except torch.OutOfMemoryError as error:
            raise StartupError(
                "too little memory on the GPU: lower max_num_batched_tokens or max_model_len"
            ) from error
        self.summary = EngineSummary(
            device=describe_device(self._device),
            dtype=name_of(loaded.dtype),
            weight_bytes=loaded.weight_bytes,
            max_model_len=recipe.max_model_len,
        )
        self._publish()

    @property
    def idle(self) -> bool:
        return not self._queue.num_inputs

    def receive(self, message: Embed | Abort) -> dict[int, VectorBatch]:
        if isinstance(message, Abort):
            self._queue.remove(message.sequence_ids)
        else:
            self._queue.add(message)
        self._publish()
        return {}

    def abort_destination(self, destination: int) -> dict[int, VectorBatch]:
        orphans = [one.id for one in self._queue.requests() if one.destination == destination]
        return self.receive(Abort(orphans))

    def step(self) -> dict[int, VectorBatch]:
        if not (inputs := self._queue.take_step(self._max_inputs, self._max_tokens)):
            return {}
        inputs.sort(key=lambda one: -len(one.token_ids))
        self._publish(num_running=len(inputs))
        began = time.monotonic()
        batch = VectorBatch(
            request_ids=np.array([one.request.id for one in inputs]),
            indices=np.array([one.place for one in inputs]),
            queue_seconds=np.array([began - one.queued_at for one in inputs]),
            vectors=self._embed([one.token_ids for one in inputs]),
        )
        seconds = time.monotonic() - began
        self._num_steps += 1
        self._num_embedded += len(inputs)
        timings = (
            Timing(queue=one, prefill=seconds, decode=0) for one in batch.queue_seconds.tolist()
        )
        self._publish(timings=tuple(timings))
        destinations = np.array([one.request.destination for one in inputs])
        return {one: batch.take(destinations == one) for one in set(destinations.tolist())}

    @torch.inference_mode()
    def _embed(self, inputs: Sequence[TokenIds]) -> NDArray[np.float32]:
        packed = PackedInputs(inputs, self._device)
        return self._pooler(self._encoder(packed), packed).cpu().numpy()

    def _warm_up(self) -> None:
        """A GPU runs the largest step, so that too little memory shows now."""
        longest, count = min(self._room.max_model_len, 8), 1
        if self._device.type != "cpu":
            longest = self._room.max_model_len
            count = min(max(self._max_tokens // longest, 1), self._max_inputs)
        self._embed([np.zeros(longest, np.int32)] * count)

    def _publish(self, num_running: int = 0, timings: tuple[Timing, ...] = ()) -> None:
        queue, is_busy = self._queue, int(num_running > 0)
        steps_queued = max(queue.num_inputs / self._max_inputs, queue.num_tokens / self._max_tokens)
        self.snapshot = EngineSnapshot(
            num_running=num_running,
            num_waiting=queue.num_inputs,
            max_sequences=self._max_inputs,
            room=self._room,
            kv_blocks_used=0,
            # One request can queue a great many steps, which no second engine could take over.
            demand=max(min(is_busy + steps_queued, queue.num_requests), is_busy),
            counters={"steps": self._num_steps, "embedded_inputs": self._num_embedded},
            timings=timings,
        )
