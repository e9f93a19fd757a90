"""From a request to embed or to classify inputs to its job."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from engine.messages import TokenIds
from preprocess.card import EmbeddingCard, ModelCard
from preprocess.config import PreprocessConfig
from preprocess.errors import RequestError, invalid
from preprocess.job import EmbeddingJob
from preprocess.prompts import ForeignIds, PromptEncoder, PromptError
from preprocess.requests import EmbeddingRequest

# Texts are tokenized so many at a time, which bounds the tokenizer's own records of them.
TEXTS_AT_ONCE = 64
_ADVICE_ON_IDS = (
    ". If a client has tokenized it with tiktoken, have it send text: in LangChain, set "
    "check_embedding_ctx_length=False. To have the ids taken as they are, send "
    "add_special_tokens: false"
)


def embedding_job(
    request: EmbeddingRequest, config: PreprocessConfig, card: ModelCard, encoder: PromptEncoder
) -> EmbeddingJob:
    sent, embedding = request.source.each, card.embedding
    assert embedding is not None
    if len(sent) > config.max_embedding_inputs:
        raise invalid("input", f"is over the limit of {config.max_embedding_inputs} inputs")
    _check_dimensions(dimensions := request.dimensions or embedding.dimensions, embedding)
    keep = tokens_to_keep(request.truncate_to, config, card)

    inputs: list[TokenIds] = []
    try:
        for start in range(0, len(sent), TEXTS_AT_ONCE):
            for ids in _encode(sent[start : start + TEXTS_AT_ONCE], request, keep, card, encoder):
                if len(ids) > card.max_model_len:
                    raise too_long(card, len(inputs), len(ids))
                inputs.append(encoder.from_ids(ids))
    except PromptError as error:
        advice = _ADVICE_ON_IDS * isinstance(error, ForeignIds)
        problem = f"at index {len(inputs)}, {error}{advice}"
        raise invalid("input", problem) from None
    return job_of(inputs, card, request.priority, dimensions)


def tokens_to_keep(asked: int | None, config: PreprocessConfig, card: ModelCard) -> int | None:
    """None if an input that is too long is to be refused."""
    keep = asked or (-1 if config.auto_truncate else None)
    if keep and keep > card.max_model_len:
        raise invalid("truncate_prompt_tokens", f"is over {card.max_model_len}, the context")
    return card.max_model_len if keep == -1 else keep


def job_of(
    inputs: list[TokenIds], card: ModelCard, priority: int, dimensions: int = 1, num_cut: int = 0
) -> EmbeddingJob:
    assert card.embedding is not None
    return EmbeddingJob(
        token_ids=np.concatenate(inputs),
        lengths=np.array(list(map(len, inputs))),
        dimensions=dimensions,
        normalizes=card.embedding.normalizes,
        priority=priority,
        classifier=card.embedding.classifier,
        num_cut=num_cut,
    )


def _check_dimensions(wanted: int, embedding: EmbeddingCard) -> None:
    whole, shorter = embedding.dimensions, embedding.shorter_dimensions
    if wanted > whole:
        raise invalid("dimensions", f"is over the model's {whole}")
    if shorter is not None and wanted not in (trained := sorted({*shorter, whole})):
        advice = "" if shorter else ". If it was, the server needs is_matryoshka in hf_overrides"
        problem = f"must be {'one of ' * bool(shorter)}{', '.join(map(str, trained))}"
        raise invalid("dimensions", f"{problem}, as the model was trained for no other{advice}")


def _encode(
    some: list[Any],
    request: EmbeddingRequest,
    keep: int | None,
    card: ModelCard,
    encoder: PromptEncoder,
) -> Iterator[list[Any]]:
    from_start, is_framed = request.truncation_side == "right", request.source.add_special_tokens
    if isinstance(some[0], str):
        assert card.embedding is not None
        texts = [card.embedding.prefix + text for text in some]
        yield from encoder.tokenize_each(texts, is_framed, keep, from_start)
        return
    first, last = _frame(encoder) if is_framed or keep else ([], [])
    for ids in some:
        if is_framed and (keep or len(ids) <= card.max_model_len):
            _check_own_ids(ids, first, last, encoder)
        if not keep or len(ids) <= keep:
            yield ids
            continue
        # Ids that are taken unchecked may have the special tokens too, and pooling may read them.
        opening = first if ids[: len(first)] == first else []
        closing = last if ids[len(ids) - len(last) :] == last else []
        if (room := keep - len(opening) - len(closing)) < 1:
            raise PromptError(f"a truncation to {keep} tokens leaves no room for text")
        text = ids[len(opening) : len(ids) - len(closing)]
        yield opening + (text[:room] if from_start else text[-room:]) + closing


def _frame(encoder: PromptEncoder) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after every text."""
    framed, bare = (encoder.tokenize("a", special) for special in (True, False))
    start = framed.index(bare[0])
    return framed[:start], framed[start + len(bare) :]


def _check_own_ids(
    ids: list[Any], opening: list[int], closing: list[int], encoder: PromptEncoder
) -> None:
    packed, found = encoder.from_ids(ids).tobytes(), 0
    if opening or closing:
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            spelled = " ".join([*encoder.spell(opening), "...", *encoder.spell(closing)])
            raise ForeignIds(f"the ids lack the special tokens of the model's texts ({spelled})")
        return
    # Their text must give the same ids again, except at an end or beside a broken character.
    for part in encoder.bare(encoder.decode(ids, skip_special_tokens=True).split("\ufffd")):
        if (found := packed.find(np.array(part[1:-1], np.int32).tobytes(), found)) < 0:
            raise ForeignIds("the model's tokenizer gives these ids for no plain text")


def too_long(card: ModelCard, index: int, size: int, field: str = "input") -> RequestError:
    error = RequestError(
        f"This model's maximum context length is {card.max_model_len} tokens. The input at index "
        f"{index} has at least {size} tokens. Shorten it, set truncate_prompt_tokens to -1, or "
        "start the server with --auto-truncate.",
        field,
    )
    error.overflow = f"at least {size}", card.max_model_len
    return error
