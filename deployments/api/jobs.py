"""From a request body to a job: the checks that need the model, and tokenizing."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from deployments.api.body import parse_object
from deployments.api.errors import ApiError, invalid
from deployments.api.images import AwaitingImages
from deployments.api.schema import ChatRequest, CompletionRequest, GenerationRequest
from deployments.api.searches import as_search
from deployments.config import Config
from deployments.model_card import ModelCard
from deployments.transport.generation import Job, Prompt
from engine.messages import SamplingParams, TokenIds
from postprocess.messages import TextParams
from preprocess.families.family import Family, Size
from preprocess.messages import Message, for_template, without_images
from preprocess.prompts import (
    RESERVED_TEMPLATE_VARIABLES,
    PromptEncoder,
    PromptError,
    PromptTooLong,
)

_Request = TypeVar("_Request", bound=GenerationRequest)

_DEFAULT_COMPLETION_TOKENS = 16
_LOWEST_TEMPERATURE = 0.01
_MAX_BIAS = 100.0


class JobBuilder:
    """Safe to call from several threads."""

    def __init__(
        self,
        config: Config,
        card: ModelCard,
        encoder: PromptEncoder,
        family: Family | None,
        kv_blocks: Callable[[], int],
    ) -> None:
        self._kv_blocks = kv_blocks
        self._config = config
        self._card = card
        self._encoder = encoder
        self._family = family
        self._defaults = card.defaults.model_dump(exclude_unset=True, exclude={"max_new_tokens"})

    def completion(self, body: bytes) -> tuple[GenerationRequest, Job]:
        request = self._parse(CompletionRequest, body)
        prompts = _split_prompts(request.prompt)
        if len(prompts) > self._config.max_prompts:
            raise invalid("prompt", f"is over the limit of {self._config.max_prompts} prompts")
        self._check_choices(len(prompts) * request.n)
        encoded = (
            self._encoder.from_text(prompt, request.add_special_tokens)
            if isinstance(prompt, str)
            else self._encoder.from_ids(prompt)
            for prompt in prompts
        )
        with self._blaming("prompt", request):
            return request, self._job(request, encoded, "prompt", _DEFAULT_COMPLETION_TOKENS)

    def chat(self, body: bytes) -> tuple[GenerationRequest, Job | AwaitingImages]:
        request = self._parse(ChatRequest, body)
        request.max_tokens = request.max_completion_tokens or request.max_tokens
        self._check_choices(request.n)
        if request.continue_final_message and request.add_generation_prompt:
            raise invalid("continue_final_message", "excludes add_generation_prompt")
        if reserved := RESERVED_TEMPLATE_VARIABLES & request.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"may not set {min(reserved)}")
        with self._blaming("messages", request):
            # A message takes a token at least, and a template is slow over a great many.
            if len(request.messages) > self._card.max_model_len:
                raise PromptTooLong(len(request.messages))
            messages, urls = for_template(request.messages, vision=self._family is not None)
            if len(urls) > self._config.max_images:
                raise PromptError(f"the images are over the limit of {self._config.max_images}")
            text = self._render(request, messages)
            if self._family and "add_special_tokens" not in request.model_fields_set:
                # As transformers' processors do, since some of their templates leave BOS out.
                request.add_special_tokens = not self._encoder.starts_with_bos(text)
            if self._family and urls:
                self._check_markers(self._family.marker, request, messages, text, len(urls))
                finish = partial(self._with_images, self._family, request, text)
                return request, AwaitingImages(urls, self._family, finish)
            prompt = self._encoder.from_text(text, request.add_special_tokens)
            return request, self._chat_job(request, prompt)

    def _render(self, request: ChatRequest, messages: list[Message]) -> str:
        return self._encoder.render_chat(
            messages,
            request.add_generation_prompt is not False and not request.continue_final_message,
            request.continue_final_message,
            request.chat_template_kwargs,
        )

    def _check_markers(
        self, marker: str, request: ChatRequest, messages: list[Message], text: str, images: int
    ) -> None:
        if marker in self._render(request, without_images(messages)):
            raise PromptError(f"text that is sent with images may not contain {marker}")
        if (places := text.count(marker)) != images:
            raise PromptError(f"the chat template has a place for {places} of {images} images")

    def _with_images(
        self, family: Family, request: ChatRequest, text: str, sizes: list[Size]
    ) -> tuple[Job, list[list[int]]]:
        with self._blaming("messages", request):
            prompt, starts = family.expand(text, sizes, request.add_special_tokens)
            return self._chat_job(request, prompt), starts

    def _chat_job(self, request: ChatRequest, prompt: TokenIds) -> Job:
        default = self._card.defaults.max_new_tokens or self._card.max_model_len
        return self._job(request, [prompt], "messages", default)

    def _parse(self, kind: type[_Request], body: bytes) -> _Request:
        request = kind.parse(parse_object(body, self._config.max_json_depth), self._defaults)
        if request.model and request.model != self._card.name:
            raise ApiError(f"The model `{request.model:.200}` does not exist.", "model", 404)
        return request

    def _check_choices(self, choices: int) -> None:
        if choices > self._config.max_choices:
            raise invalid("n", f"times the prompts is over the limit of {self._config.max_choices}")

    def _job(
        self, request: GenerationRequest, encoded: Iterable[TokenIds], field: str, default: int
    ) -> Job:
        sampling = self._sampling(request, request.max_tokens or max(default, request.min_tokens))
        prompts = []
        for token_ids in encoded:
            room = self._card.max_model_len - len(token_ids)
            if room < request.least_output:
                raise self._too_long(field, str(len(token_ids)), request)
            fitted = sampling if sampling.max_tokens <= room else replace(sampling, max_tokens=room)
            tail = self._encoder.tail(token_ids, request.skip_special_tokens)
            prompt = Prompt(token_ids, tail, fitted)
            if request.use_beam_search:
                prompt = as_search(prompt, request, self._config, self._kv_blocks())
            prompts.append(prompt)
        # As in vLLM, a beam that ends with EOS names it as its stop_reason.
        silent_eos = not (request.ignore_eos or request.use_beam_search)
        text = TextParams(
            stop=tuple(request.stop),
            include_stop_str_in_output=request.include_stop_str_in_output,
            min_tokens=request.min_tokens,
            skip_special_tokens=request.skip_special_tokens,
            spaces_between_special_tokens=request.spaces_between_special_tokens,
            eos_token_ids=self._card.eos_token_ids if silent_eos else (),
        )
        return Job(prompts, request.n, text)

    def _sampling(self, request: GenerationRequest, max_tokens: int) -> SamplingParams:
        if request.min_tokens > max_tokens:
            raise invalid("min_tokens", f"is over max_tokens, which is {max_tokens}")
        bias, allowed = request.logit_bias or {}, request.allowed_token_ids or []
        self._check_ids("stop_token_ids", request.stop_token_ids)
        self._check_ids("logit_bias", bias)
        self._check_ids("allowed_token_ids", allowed)
        stops = {*request.stop_token_ids, *(() if request.ignore_eos else self._card.eos_token_ids)}
        if request.min_tokens and allowed and stops.issuperset(allowed):
            raise invalid("allowed_token_ids", "holds only stop tokens, which min_tokens bars")
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=request.min_tokens,
            temperature=request.temperature and max(request.temperature, _LOWEST_TEMPERATURE),
            top_k=max(request.top_k, 0),
            top_p=request.top_p,
            min_p=request.min_p,
            repetition_penalty=request.repetition_penalty,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            seed=secrets.randbits(63) if request.seed == -1 else request.seed,
            logit_bias={key: min(max(value, -_MAX_BIAS), _MAX_BIAS) for key, value in bias.items()},
            allowed_token_ids=np.unique(np.array(allowed, np.int32)) if allowed else None,
            stop_token_ids=tuple(stops),
        )

    def _check_ids(self, field: str, token_ids: Collection[int]) -> None:
        size = self._card.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            raise invalid(field, f"has a token id outside the vocabulary of {size}")

    @contextmanager
    def _blaming(self, field: str, request: GenerationRequest) -> Iterator[None]:
        try:
            yield
        except PromptError as error:
            raise invalid(field, str(error)) from None
        except PromptTooLong as error:
            raise self._too_long(field, f"at least {error.at_least}", request) from None

    def _too_long(self, field: str, prompt_size: str, request: GenerationRequest) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._card.max_model_len} tokens. "
            f"The prompt has {prompt_size} tokens, and the output needs "
            f"{request.least_output}. Shorten the {field} or lower max_tokens.",
            field,
        )


def _split_prompts(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list):
        if not prompt or isinstance(prompt[0], int):
            return [prompt]
        if set(map(type, prompt)) in ({str}, {list}):
            return prompt
    raise invalid("prompt", "must be a string, strings, token ids, or lists of token ids")
