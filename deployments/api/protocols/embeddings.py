"""OpenAI's /v1/embeddings: its reply, its body, and the reply's shape for OpenAPI."""

import base64
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from deployments.api.protocols.body import Body
from deployments.api.replies.reply import LongList, Reply, ReplyContext, ReplySize, json_pieces
from engine.messages import SECOND_TEXT, VectorBatch
from preprocess.errors import invalid
from preprocess.fields import Priority
from preprocess.job import EmbeddingJob
from preprocess.requests import EmbeddingRequest, Prompts, PromptsField

# About what a number takes in JSON.
_FLOAT_BYTES, _BASE64_BYTES, _ID_BYTES = 13, 6, 7
# How many take about a millisecond to write.
_NUMBERS_PER_RUN = 2**15


class VectorReply(Reply):
    """A reply that is made of one vector for each input."""

    def __init__(self, context: ReplyContext, job: EmbeddingJob, size: int, with_ids: bool) -> None:
        self._context = context
        self._ids = job.token_ids & ~SECOND_TEXT if with_ids else None
        self._starts = np.cumsum([0, *job.lengths]) if with_ids else ()
        size += _ID_BYTES * len(job.token_ids) * with_ids
        self._shape, self._num_tokens = (len(job.lengths), job.dimensions), len(job.token_ids)
        self.size = ReplySize(size, 0, context.max_bytes, "input", "Send fewer inputs.")

    @cached_property
    def _vectors(self) -> NDArray[np.float32]:
        """They take no memory until the first arrive, as the reply may be pickled before."""
        return np.empty(self._shape, "<f4")

    def gather(self, updates: list[VectorBatch]) -> None:
        for batch in updates:
            self._vectors[batch.indices] = batch.vectors

    def _ids_of(self, index: int) -> dict[str, Any]:
        if self._ids is None:
            return {}
        return {"prompt_token_ids": self._ids[self._starts[index] : self._starts[index + 1]]}

    def _envelope(self) -> dict[str, Any]:
        return {
            "id": self._context.request_id,
            "object": "list",
            "created": int(time.time()),
            "model": self._context.model,
            "usage": {"prompt_tokens": self._num_tokens, "total_tokens": self._num_tokens},
        }


class EmbeddingReply(VectorReply):
    def __init__(
        self, context: ReplyContext, job: EmbeddingJob, in_base64: bool, with_ids: bool
    ) -> None:
        size = len(job.lengths) * job.dimensions * (_BASE64_BYTES if in_base64 else _FLOAT_BYTES)
        super().__init__(context, job, size, with_ids)
        self._in_base64 = in_base64

    def whole(self) -> Iterator[bytes]:
        count, dimensions = self._shape
        step = max(_NUMBERS_PER_RUN // dimensions, 1)
        runs = (range(start, min(start + step, count)) for start in range(0, count, step))
        data = LongList(list(map(self._entry, run)) for run in runs)
        return json_pieces(self._envelope() | {"data": data})

    def _entry(self, index: int) -> dict[str, Any]:
        vector = self._vectors[index]
        written = base64.b64encode(vector.tobytes()).decode() if self._in_base64 else vector
        return {"object": "embedding", "index": index, "embedding": written} | self._ids_of(index)


class PoolingBody(Body):
    """The fields of every route whose inputs end with their prefill."""

    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "right"
    priority: Priority = 0
    return_token_ids: bool = False

    def truncate_to(self) -> int | None:
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be -1, or at least 1")
        return self.truncate_prompt_tokens


class EmbeddingBody(PoolingBody):
    # vLLM has these.
    unsupported = {  # noqa: RUF012 - `Body` declares it a class variable
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        "normalize": (),
        "use_activation": (),
    }

    input: PromptsField
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    add_special_tokens: bool = True

    def request(self) -> EmbeddingRequest:
        return EmbeddingRequest(
            source=Prompts.read("input", self.input, self.add_special_tokens),
            dimensions=self.dimensions,
            truncate_to=self.truncate_to(),
            truncation_side=self.truncation_side,
            priority=self.priority,
        )

    def reply(self, context: ReplyContext, made: EmbeddingJob) -> EmbeddingReply:
        return EmbeddingReply(
            context, made, self.encoding_format == "base64", self.return_token_ids
        )


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    prompt_token_ids: list[int] = []


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embeddings(BaseModel):
    id: str
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage
