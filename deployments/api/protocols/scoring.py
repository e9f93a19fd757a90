"""Cohere's and Jina's /rerank, and vLLM's /score and /classify: bodies, replies and shapes."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field

from deployments.api.protocols.body import text_or_list
from deployments.api.protocols.embeddings import EmbeddingUsage, PoolingBody, VectorReply
from deployments.api.replies.reply import LongList, ReplyContext, json_pieces
from preprocess.errors import invalid
from preprocess.fields import FAIL_FAST
from preprocess.job import EmbeddingJob
from preprocess.requests import EmbeddingRequest, Prompts, PromptsField, ScoreRequest

_Texts: Any = Annotated[text_or_list(str, str), Field(min_length=1)]
_Document = str | dict[str, Any]
# About what a result takes in JSON, and each further number of it.
_RESULT_BYTES, _NUMBER_BYTES = 64, 13
_RESULTS_PER_RUN = 64


class _ScoreReply(VectorReply):
    def __init__(
        self, context: ReplyContext, job: EmbeddingJob, body: "_ClassifierBody", more_bytes: int = 0
    ) -> None:
        size = len(job.lengths) * (_RESULT_BYTES + job.dimensions * _NUMBER_BYTES) + more_bytes
        super().__init__(context, job, size, body.return_token_ids)
        assert job.classifier is not None
        self._labels, self._num_cut = job.classifier.labels, job.num_cut
        self._activation = job.classifier.activation if body.use_activation else "identity"

    def _scores(self) -> NDArray[np.float64]:
        """In float64, since a sigmoid in float32 would tie all the best documents at 1."""
        logits = self._vectors.astype(np.float64)
        if self._activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        if self._activation == "softmax":
            return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return logits

    def whole(self) -> Iterator[bytes]:
        entries = [
            self._entry(index, row) | self._ids_of(index)
            for index, row in enumerate(self._scores())
        ]
        return json_pieces(self._envelope() | {"data": _in_runs(entries)})

    def _entry(self, index: int, scores: NDArray[np.float64]) -> dict[str, Any]:
        return {"index": index, "object": "score", "score": scores[0]}


class _ClassifyReply(_ScoreReply):
    def _entry(self, index: int, scores: NDArray[np.float64]) -> dict[str, Any]:
        label = self._labels[scores.argmax()]
        return {"index": index, "label": label, "probs": scores, "num_classes": len(scores)}


class _RerankReply(_ScoreReply):
    def __init__(self, context: ReplyContext, job: EmbeddingJob, body: "RerankBody") -> None:
        # They are kept as JSON, which is quick to pickle however many objects they have.
        self._documents = [
            orjson.dumps({"text": one} if isinstance(one, str) else one)
            for one in (body.documents if body.return_documents else ())
        ]
        self._top_n = body.top_n or None
        super().__init__(context, job, body, sum(map(len, self._documents)))

    def whole(self) -> Iterator[bytes]:
        scores = self._scores()[:, 0]
        order = np.argsort(-self._vectors[:, 0], kind="stable")[: self._top_n].tolist()
        results: list[dict[str, Any]] = [
            {"index": at, "relevance_score": scores[at]} | self._ids_of(at) for at in order
        ]
        for result in results if self._documents else ():
            result["document"] = orjson.Fragment(self._documents[result["index"]])
        meta: dict[str, Any] = {"tokens": {"input_tokens": self._num_tokens}}
        if self._num_cut:
            meta["warnings"] = [f"{self._num_cut} of the {len(scores)} pairs were truncated."]
        return json_pieces(self._envelope() | {"results": _in_runs(results), "meta": meta})


def _in_runs(items: list[dict[str, Any]]) -> LongList:
    starts = range(0, len(items), _RESULTS_PER_RUN)
    return LongList(items[start : start + _RESULTS_PER_RUN] for start in starts)


class _ClassifierBody(PoolingBody):
    unsupported = {  # noqa: RUF012 - `Body` declares it a class variable
        "activation": (True,),
        "chat_template_kwargs": ({},),
        "max_chunks_per_doc": (1,),
        "messages": (),
        "mm_processor_kwargs": ({},),
        "relevant_spans": (),
        "return_embeddings": (False,),
        "softmax": (True,),
    }

    use_activation: bool = True


class _PairsBody(_ClassifierBody):
    instruction: str | None = None
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)

    def _pairs(self, queries: list[str], documents: list[str], cuts: bool) -> ScoreRequest:
        return ScoreRequest(
            queries=queries,
            documents=documents,
            instruction=self.instruction,
            max_query_tokens=self.max_tokens_per_query,
            max_document_tokens=self.max_tokens_per_doc,
            truncate_to=self.truncate_to() or (-1 if cuts else None),
            keeps_start=self.truncation_side == "right",
            priority=self.priority,
        )


class RerankBody(_PairsBody):
    query: str
    documents: Annotated[list[_Document], FAIL_FAST, Field(min_length=1)]
    top_n: int = Field(0, ge=0)
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64)
    return_documents: bool = True
    truncation: bool = True

    def request(self) -> ScoreRequest:
        texts = [self._text_of(*one) for one in enumerate(self.documents)]
        return self._pairs([self.query], texts, self.truncation)

    def _text_of(self, index: int, document: _Document) -> str:
        if isinstance(document, str):
            return document
        for name in self.rank_fields:
            if not isinstance(document.get(name), str):
                raise invalid("documents", f"at index {index}, {name!r:.70} must be a string")
        if "image" in document:
            raise invalid("documents", f"at index {index}, an image is not supported")
        return "\n".join(document[name] for name in dict.fromkeys(self.rank_fields))

    def reply(self, context: ReplyContext, made: EmbeddingJob) -> VectorReply:
        return _RerankReply(context, made, self)


class RerankV2Body(RerankBody):
    return_documents: bool = False


class ScoreBody(_PairsBody):
    # vLLM has had all these names.
    queries: _Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: _Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )

    def request(self) -> ScoreRequest:
        if len(self.queries) not in (1, len(self.documents)):
            raise invalid("queries", "must be one text, or one for each document")
        return self._pairs(self.queries, self.documents, cuts=False)

    def reply(self, context: ReplyContext, made: EmbeddingJob) -> VectorReply:
        return _ScoreReply(context, made, self)


class ClassifyBody(_ClassifierBody):
    input: PromptsField
    add_special_tokens: bool = True

    def request(self) -> EmbeddingRequest:
        return EmbeddingRequest(
            task="classify",
            source=Prompts.read("input", self.input, self.add_special_tokens),
            truncate_to=self.truncate_to(),
            truncation_side=self.truncation_side,
            priority=self.priority,
        )

    def reply(self, context: ReplyContext, made: EmbeddingJob) -> VectorReply:
        return _ClassifyReply(context, made, self)


class _Answer(BaseModel):
    id: str
    object: Literal["list"]
    model: str
    usage: EmbeddingUsage


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None
    prompt_token_ids: list[int] = []


class Ranking(_Answer):
    results: list[RankedDocument]
    meta: dict[str, Any]


class Score(BaseModel):
    object: Literal["score"]
    index: int
    score: float
    prompt_token_ids: list[int] = []


class Scores(_Answer):
    data: list[Score]


class Classification(BaseModel):
    index: int
    label: str
    probs: list[float]
    num_classes: int
    prompt_token_ids: list[int] = []


class Classifications(_Answer):
    data: list[Classification]
