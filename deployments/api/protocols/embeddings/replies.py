"""Vectors as the reply's body."""

import base64
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deployments.api.replies.pieces import LongList, json_pieces
from deployments.api.replies.reply import Heading, Reply, ReplySize
from deployments.transport.job import EmbeddingJob
from engine.messages import VectorBatch

# About what a number takes in JSON.
_FLOAT_BYTES, _BASE64_BYTES = 13, 6
# How many take about a millisecond to write.
_NUMBERS_PER_RUN = 2**15


class EmbeddingReply(Reply):
    def __init__(self, heading: Heading, job: EmbeddingJob, in_base64: bool) -> None:
        self._heading, self._in_base64 = heading, in_base64
        self._shape, self._num_tokens = (len(job.lengths), job.dimensions), len(job.token_ids)
        size = len(job.lengths) * job.dimensions * (_BASE64_BYTES if in_base64 else _FLOAT_BYTES)
        self.size = ReplySize(size, 0, heading.max_bytes, "input", "Send fewer inputs.")
        self._vectors: NDArray[np.float32] | None = None

    def gather(self, updates: list[VectorBatch]) -> None:
        if self._vectors is None:
            self._vectors = np.empty(self._shape, "<f4")
        for batch in updates:
            self._vectors[batch.indices] = batch.vectors

    def whole(self) -> Iterator[bytes]:
        count, dimensions = self._shape
        step = max(_NUMBERS_PER_RUN // dimensions, 1)
        runs = (range(start, min(start + step, count)) for start in range(0, count, step))
        return json_pieces(
            {
                "id": self._heading.request_id,
                "object": "list",
                "created": int(time.time()),
                "model": self._heading.model,
                "data": LongList(list(map(self._entry, run)) for run in runs),
                "usage": {"prompt_tokens": self._num_tokens, "total_tokens": self._num_tokens},
            }
        )

    def _entry(self, index: int) -> dict[str, Any]:
        assert self._vectors is not None
        vector = self._vectors[index]
        written = base64.b64encode(vector.tobytes()).decode() if self._in_base64 else vector
        return {"object": "embedding", "index": index, "embedding": written}
