"""From an embedding request to its job."""

from typing import Any

import numpy as np

from deployments.api.card import ModelCard
from deployments.api.errors import ApiError, invalid
from deployments.api.requests.kinds import EmbeddingRequest
from deployments.config import Config
from deployments.transport.job import EmbeddingJob
from engine.messages import TokenIds
from preprocess.prompts import PromptEncoder, PromptError, UnknownTokenId

# Texts are tokenized so many at a time, which bounds the tokenizer's own records of them.
_TEXTS_AT_ONCE = 64


def embedding_job(
    request: EmbeddingRequest, config: Config, card: ModelCard, encoder: PromptEncoder
) -> EmbeddingJob:
    sent, embedding = request.source.each, card.embedding
    assert embedding is not None
    if len(sent) > config.max_embedding_inputs:
        raise invalid("input", f"is over the limit of {config.max_embedding_inputs} inputs")
    if (dimensions := request.dimensions or embedding.dimensions) > embedding.dimensions:
        raise invalid("dimensions", f"is over the model's {embedding.dimensions}")
    keep = card.max_model_len if request.truncate_to == -1 else request.truncate_to
    if keep and keep > card.max_model_len:
        raise invalid("truncate_prompt_tokens", f"is over {card.max_model_len}, the context")

    inputs: list[TokenIds] = []
    try:
        for start in range(0, len(sent), _TEXTS_AT_ONCE):
            for ids in _encode(sent[start : start + _TEXTS_AT_ONCE], request, keep, card, encoder):
                if len(ids) > card.max_model_len:
                    raise _too_long(card, len(inputs), len(ids))
                inputs.append(encoder.from_ids(ids))
    except PromptError as error:
        hint = ". If a client has tokenized it with tiktoken, have it send text"
        problem = f"at index {len(inputs)}, {error}{hint * isinstance(error, UnknownTokenId)}"
        raise invalid("input", problem) from None
    return EmbeddingJob(
        token_ids=np.concatenate(inputs),
        lengths=np.array(list(map(len, inputs))),
        dimensions=dimensions,
        normalizes=embedding.normalizes,
        priority=request.priority,
    )


def _encode(
    some: list[Any],
    request: EmbeddingRequest,
    keep: int | None,
    card: ModelCard,
    encoder: PromptEncoder,
) -> list[list[Any]]:
    from_start = request.truncation_side == "right"
    if not isinstance(some[0], str):
        return [ids if not keep else ids[:keep] if from_start else ids[-keep:] for ids in some]
    assert card.embedding is not None
    texts = [card.embedding.prefix + text for text in some]
    return encoder.tokenize_each(texts, request.source.add_special_tokens, keep, from_start)


def _too_long(card: ModelCard, index: int, size: int) -> ApiError:
    return ApiError(
        f"This model's maximum context length is {card.max_model_len} tokens. The input at index "
        f"{index} has at least {size} tokens. Shorten it, or set truncate_prompt_tokens to -1.",
        "input",
    )
