"""A request's settings for sampling or beam search, checked against the model and the limits."""

import secrets
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from engine.messages import SamplingParams, SearchParams
from postprocess.messages import RankingParams
from preprocess.card import EngineLimits, ModelCard
from preprocess.config import PreprocessConfig
from preprocess.errors import invalid
from preprocess.job import Prompt
from preprocess.requests import GenerationRequest

_LOWEST_TEMPERATURE = 0.01
_MAX_BIAS = 100.0


def sampling_of(
    request: GenerationRequest, max_tokens: int, config: PreprocessConfig, card: ModelCard
) -> SamplingParams:
    settings = request.sampling
    if settings.min_tokens > max_tokens:
        raise invalid("min_tokens", f"is over max_tokens, which is {max_tokens}")
    bias, allowed = settings.logit_bias or {}, settings.allowed_token_ids or []
    check_ids("stop_token_ids", settings.stop_token_ids, card)
    check_ids("logit_bias", bias, card)
    check_ids("allowed_token_ids", allowed, card)
    if card.defaults.suppress_tokens and not request.search:
        bias = dict.fromkeys(card.defaults.suppress_tokens, -_MAX_BIAS) | bias
    stops = {*settings.stop_token_ids, *(() if settings.ignore_eos else card.eos_token_ids)}
    if settings.min_tokens and allowed and stops.issuperset(allowed):
        raise invalid("allowed_token_ids", "holds only stop tokens, which min_tokens bars")

    def alternatives(field: str, count: int | None) -> int | None:
        if count is None:
            return None
        if (count := card.vocab_size if count == -1 else count) > config.max_logprobs:
            raise invalid(field, f"is over the limit of {config.max_logprobs}")
        return min(count, card.vocab_size)

    logprobs = alternatives("top_logprobs", request.alternatives)
    for_prompt = [alternatives("prompt_logprobs", request.prompt_alternatives)]
    for_prompt += [logprobs] * request.echoes_logprobs
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=settings.min_tokens,
        temperature=settings.temperature and max(settings.temperature, _LOWEST_TEMPERATURE),
        top_k=max(settings.top_k, 0),
        top_p=settings.top_p,
        min_p=settings.min_p,
        repetition_penalty=settings.repetition_penalty,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        seed=secrets.randbits(63) if settings.seed == -1 else settings.seed,
        logit_bias={key: min(max(value, -_MAX_BIAS), _MAX_BIAS) for key, value in bias.items()},
        allowed_token_ids=np.unique(np.array(allowed, np.int32)) if allowed else None,
        stop_token_ids=tuple(stops),
        logprobs=logprobs,
        prompt_logprobs=max((count for count in for_prompt if count is not None), default=None),
    )


def check_ids(field: str, token_ids: Collection[int], card: ModelCard) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < card.vocab_size:
        raise invalid(field, f"has a token id outside the vocabulary of {card.vocab_size}")


def as_search(
    prompt: Prompt, request: GenerationRequest, config: PreprocessConfig, limits: EngineLimits
) -> Prompt:
    assert request.search is not None
    widths, alternatives = request.search.widths, prompt.sampling.logprobs or 0
    width, field = max(widths, default=request.n), "beam_widths" if widths else "n"
    needed = prompt.sampling.max_tokens if request.max_tokens else request.least_output
    if width > limits.max_beams:
        raise invalid(field, f"is over the limit of {limits.max_beams} beams")
    # This bounds what the pool detokenizes and the ingress frames, all at once, at the end.
    allowed = config.max_search_tokens // (width * (1 + alternatives))
    if needed > allowed:
        problem = f"times max_tokens times (1 + {alternatives} top logprobs) is over the limit"
        raise invalid(field, f"{problem} of {config.max_search_tokens} for a beam search")
    fitting = limits.longest_search(len(prompt.token_ids), width)
    if needed > fitting:
        raise invalid(
            field,
            f"{width} beams of {needed} tokens cannot fit the KV cache beside a prompt of "
            f"{len(prompt.token_ids)}. Lower {field}, or lower max_tokens to {fitting}.",
        )
    max_tokens = min(prompt.sampling.max_tokens, allowed, fitting)
    logprobs = request.alternatives is not None
    return replace(
        prompt,
        sampling=replace(prompt.sampling, max_tokens=max_tokens, logprobs=None),
        search=SearchParams(width, alternatives, pool_chooses=bool(request.stop), widths=widths),
        ranking=RankingParams(
            width=request.n,
            widths=widths,
            max_tokens=max_tokens,
            length_penalty=request.search.length_penalty,
            early_stopping=request.search.early_stopping,
            logprobs=logprobs,
        ),
    )
