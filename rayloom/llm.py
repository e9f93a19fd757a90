"""`LLM` and `AsyncLLM`, whose methods take vLLM's arguments."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from rayloom import bodies
from rayloom.bodies import Fields
from rayloom.client import Client
from rayloom.composition import with_model
from rayloom.errors import RequestError
from rayloom.outputs import (
    BeamSearchOutput,
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    Reply,
    RequestOutput,
    ScoringOutput,
    cached_tokens,
)
from rayloom.params import (
    BeamSearchParams,
    Conversation,
    LoRARequest,
    PoolingParams,
    Prompt,
    RequestOutputKind,
    SamplingParams,
)
from rayloom.sender import OPEN_PER_ENGINE, Request, wait_for

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Sampling = SamplingParams | Sequence[SamplingParams] | None
_Pooling = PoolingParams | Sequence[PoolingParams] | None
_Adapters = LoRARequest | Sequence[LoRARequest | None] | None
_Priorities = int | Sequence[int] | None
# This is whether to show a bar, or what makes one. None shows one except in the async form.
_Bar = bool | Callable[..., Any] | None
_COMPLETIONS, _CHATS = "/v1/completions", "/v1/chat/completions"
# An engine gets through an input to embed sooner than the ingress gets through a request.
_INPUTS_PER_REQUEST = 32


class _Calls(NamedTuple):
    """A request for each input, and how to read its reply."""

    path: str
    size: int
    request_at: Callable[[int], Request]
    result_at: Callable[[int, Reply], Any]


class _View:
    """One model of an app. Closing any view ends the app, if this process has started it."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        max_concurrency: int | None = None,
        **settings: Any,
    ) -> None:
        """Starts the app, and returns when it is ready. The settings are the config's keys."""
        self._client = Client.start(with_model(model, settings), max_concurrency)
        self._model: str | None = None

    @classmethod
    def _of(cls, client: Client, model: str | None) -> Self:
        view = cls.__new__(cls)
        view._client, view._model = client, model
        return view

    def with_model(self, name: str) -> Self:
        """Without this, a call goes to the first of the app's models that can answer it."""
        return self._of(self._client, name)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams()

    def get_tokenizer(self) -> Any:
        """Loads it in this process, with transformers."""
        from transformers import AutoTokenizer

        listed = wait_for(self._client.sender.ask("/v1/models"))["data"]
        root = next((one for one in listed if one["id"] == self._model), listed[0])["root"]
        options = {"pretrained_model_name_or_path": root} | self._client.tokenizer_options
        return AutoTokenizer.from_pretrained(**options)

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncLLM(_View):
    """Cancelling a call, or leaving a stream, aborts its requests.

    With `return_exceptions`, an input that fails has a `RequestError` in its result's place.
    """

    _shows_bar = False

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: _Sampling = None,
        *,
        use_tqdm: _Bar = None,
        lora_request: _Adapters = None,
        priority: _Priorities = None,
        tokenization_kwargs: Fields | None = None,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """Continues each prompt."""
        shared = bodies.tokenization_fields(tokenization_kwargs)
        inputs = bodies.as_list(prompts)
        calls = await self._generation(
            inputs, False, sampling_params, lora_request, priority, shared
        )
        return await self._answer_all(calls, use_tqdm, return_exceptions)

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Sampling = None,
        use_tqdm: _Bar = None,
        lora_request: _Adapters = None,
        priority: _Priorities = None,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        tools: list[Fields] | None = None,
        tool_choice: str | Fields | None = None,
        chat_template: None = None,
        chat_template_kwargs: Fields | None = None,
        tokenization_kwargs: Fields | None = None,
        mm_processor_kwargs: Fields | None = None,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """Answers each conversation."""
        if chat_template is not None:
            raise TypeError("chat_template is a setting of the app, so give it to LLM(...)")
        shared = bodies.tokenization_fields(tokenization_kwargs) | {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "tool_choice": tool_choice,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        inputs = bodies.as_conversations(messages)
        calls = await self._generation(
            inputs, True, sampling_params, lora_request, priority, shared
        )
        return await self._answer_all(calls, use_tqdm, return_exceptions)

    async def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int | None = None,
        tools: list[Fields] | None = None,
        chat_template_kwargs: Fields | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Yields one prompt's or one chat's answer as it grows. `output_kind` says in what form."""
        is_chat = isinstance(prompt, list) and any(isinstance(one, dict) for one in prompt[:1])
        if not is_chat and (tools or chat_template_kwargs):
            raise TypeError("tools and chat_template_kwargs need a list of messages")
        params = sampling_params or SamplingParams()
        shared = {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
        call = await self._generation([prompt], is_chat, params, lora_request, priority, shared)
        fields = call.request_at(0).fields
        if params.output_kind is RequestOutputKind.FINAL_ONLY:
            yield call.result_at(0, await self._client.sender.ask(call.path, fields))
            return
        usage = {"include_usage": True, "continuous_usage_stats": True}
        events: Any = self._client.sender.stream(
            call.path, fields | {"stream": True, "stream_options": usage}
        )
        first, so_far, unfinished = None, dict[int, CompletionOutput](), params.n or 1
        async with aclosing(events):
            async for event in events:
                if not event["choices"]:
                    continue
                latest = call.result_at(0, event)
                first, [new] = first or latest, latest.outputs
                if not (new.token_ids or new.text or new.finished()):
                    continue
                unfinished -= new.finished()
                outputs = [new]
                if params.output_kind is RequestOutputKind.CUMULATIVE:
                    earlier = so_far.get(new.index)
                    so_far[new.index] = earlier.followed_by(new) if earlier else new
                    outputs = [so_far[index] for index in sorted(so_far)]
                cached = cached_tokens(event)
                yield replace(
                    first, outputs=outputs, finished=not unfinished, num_cached_tokens=cached
                )

    async def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: _Adapters = None,
        use_tqdm: _Bar = None,
        *,
        return_exceptions: bool = False,
    ) -> list[BeamSearchOutput]:
        """Finds the likeliest continuations of each prompt, best first."""
        _check_kind("params", [params], BeamSearchParams)
        inputs, shared = bodies.as_list(prompts), bodies.given_fields(params)
        shared |= {"n": shared.pop("beam_width"), "use_beam_search": True, "logprobs": 0}
        shared |= {"logprobs_by_id": True, "return_token_ids": True, "fit_max_tokens": True}
        adapters, models = await self._models_of(lora_request, len(inputs))

        def request_at(index: int) -> Request:
            fields = shared | bodies.prompt_fields(inputs[index]) | {"model": models[index]}
            return Request(fields | {"return_prompt_text": _text_of(inputs[index]) is None})

        def result_at(index: int, reply: Reply) -> BeamSearchOutput:
            return BeamSearchOutput.read(reply, _text_of(inputs[index]), adapters[index])

        calls = _Calls(_COMPLETIONS, len(inputs), request_at, result_at)
        return await self._answer_all(calls, use_tqdm, return_exceptions)

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: _Bar = None,
        pooling_params: _Pooling = None,
        tokenization_kwargs: Fields | None = None,
        return_exceptions: bool = False,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Gives a vector for each prompt."""
        shared = bodies.tokenization_fields(tokenization_kwargs) | {"encoding_format": "base64"}
        inputs = {"input": bodies.as_list(prompts)}
        return await self._pool_all(
            "/v1/embeddings",
            EmbeddingOutput,
            inputs,
            pooling_params,
            shared,
            use_tqdm,
            return_exceptions,
        )

    async def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: _Bar = None,
        pooling_params: _Pooling = None,
        tokenization_kwargs: Fields | None = None,
        return_exceptions: bool = False,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Gives the probability of each label for each prompt."""
        shared = bodies.tokenization_fields(tokenization_kwargs)
        inputs = {"input": bodies.as_list(prompts)}
        return await self._pool_all(
            "/classify",
            ClassificationOutput,
            inputs,
            pooling_params,
            shared,
            use_tqdm,
            return_exceptions,
        )

    async def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: _Bar = None,
        pooling_params: _Pooling = None,
        tokenization_kwargs: Fields | None = None,
        return_exceptions: bool = False,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores each document against the one query, or against its own."""
        if "add_special_tokens" in (shared := bodies.tokenization_fields(tokenization_kwargs)):
            raise TypeError("tokenization_kwargs: add_special_tokens is not supported by score")
        queries, documents = bodies.as_list(data_1), bodies.as_list(data_2)
        queries = queries * len(documents) if len(queries) == 1 else queries
        inputs = {"queries": bodies.one_each("data_1", queries, len(documents))}
        inputs["documents"] = documents
        return await self._pool_all(
            "/score", ScoringOutput, inputs, pooling_params, shared, use_tqdm, return_exceptions
        )

    async def _models_of(
        self, lora_request: _Adapters, count: int
    ) -> tuple[Sequence[LoRARequest | None], list[str | None]]:
        adapters = bodies.one_each("lora_request", lora_request, count)
        _check_kind("lora_request", adapters, LoRARequest)
        return adapters, [
            await self._client.name_of(one) if one else self._model for one in adapters
        ]

    async def _generation(
        self,
        inputs: list[Any],
        is_chat: bool,
        sampling_params: _Sampling,
        lora_request: _Adapters,
        priority: _Priorities,
        shared: Fields,
    ) -> _Calls:
        count = len(inputs)
        params = bodies.one_each("sampling_params", sampling_params, count)
        _check_kind("sampling_params", params, SamplingParams)
        params = [one or SamplingParams() for one in params]
        priorities = bodies.one_each("priority", priority, count)
        adapters, models = await self._models_of(lora_request, count)
        read = bodies.chat_fields if is_chat else bodies.prompt_fields

        def request_at(index: int) -> Request:
            fields = bodies.sampling_fields(params[index], is_chat) | shared | read(inputs[index])
            fields |= {"model": models[index], "priority": priorities[index]}
            return Request(fields, max(n, 1) if isinstance(n := params[index].n, int) else 1)

        def result_at(index: int, reply: Reply) -> RequestOutput:
            text = _text_of(inputs[index])
            return RequestOutput.read(reply, text, adapters[index], params[index].detokenize)

        return _Calls(_CHATS if is_chat else _COMPLETIONS, count, request_at, result_at)

    async def _answer_all(self, calls: _Calls, bar: _Bar, return_exceptions: bool) -> list[Any]:
        with self._results(calls.size, bar, return_exceptions) as (results, record):

            def settle(index: int, answer: Reply | RequestError) -> None:
                record(
                    index, calls.result_at(index, answer) if isinstance(answer, dict) else answer
                )

            await self._client.sender.ask_all(calls.path, calls.size, calls.request_at, settle)
        return results

    async def _pool_all(
        self,
        path: str,
        kind: Any,
        columns: dict[str, Any],
        pooling_params: _Pooling,
        shared: Fields,
        bar: _Bar,
        return_exceptions: bool,
    ) -> list[Any]:
        """Inputs go in groups. Those of a group that fails go again alone, to find the bad one."""
        count = len(next(iter(columns.values())))
        params = bodies.one_each("pooling_params", pooling_params, count)
        _check_kind("pooling_params", params, PoolingParams)
        if kind is not EmbeddingOutput and any(one and one.dimensions for one in params):
            raise TypeError("pooling_params: dimensions is supported only by embed")
        shared = shared | {"model": self._model, "return_token_ids": True}
        size = 1 if isinstance(pooling_params, Sequence) else _INPUTS_PER_REQUEST
        groups = [range(at, min(at + size, count)) for at in range(0, count, size)]
        singles: list[range] = []

        def request_at(number: int) -> Request:
            group = groups[number]
            fields = bodies.given_fields(params[group[0]]) | shared
            for name, column in columns.items():
                fields[name] = [bodies.prompt_fields(column[at])["prompt"] for at in group]
            return Request(fields, len(group))

        with self._results(count, bar, return_exceptions) as (results, record):

            def settle(number: int, answer: Reply | RequestError) -> None:
                group = groups[number]
                if isinstance(answer, dict):
                    for index, entry in zip(group, answer["data"], strict=True):
                        output, ids = kind.read(entry), entry["prompt_token_ids"]
                        record(index, PoolingRequestOutput(f"{answer['id']}-{index}", output, ids))
                elif len(group) > 1:
                    singles.extend(range(index, index + 1) for index in group)
                else:
                    answer.cause = answer.cause.replace(" at index 0,", "").replace(
                        " at index 0", ""
                    )
                    record(group[0], answer)

            while groups:
                await self._client.sender.ask_all(path, len(groups), request_at, settle)
                groups, singles = sorted(singles, key=min), []
        return results

    @contextmanager
    def _results(
        self, count: int, use_tqdm: _Bar, return_exceptions: bool
    ) -> Iterator[tuple[list[Any], Callable[[int, Any], None]]]:
        """Gives the results in the order of the inputs, and a function that records one."""
        results: list[Any] = [None] * count
        bar = None
        if self._shows_bar if use_tqdm is None else use_tqdm:
            from tqdm import tqdm

            make = use_tqdm if callable(use_tqdm) else tqdm
            bar = make(total=count, desc="Processed prompts", dynamic_ncols=True)

        def record(index: int, result: Any) -> None:
            if isinstance(result, RequestError):
                result.index = index
                if not return_exceptions:
                    raise result
            results[index] = result
            if bar is not None:
                bar.update()

        try:
            yield results, record
        finally:
            if bar is not None:
                bar.close()


def _text_of(prompt: Any) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
    return text if isinstance(text, str) else None


def _check_kind(name: str, values: Sequence[Any], kind: type) -> None:
    for other in set(map(type, values)) - {type(None)}:
        if not issubclass(other, kind):
            raise TypeError(f"{name} must be a rayloom.{kind.__name__}, and not a {other.__name__}")


def _blocking(
    method: Callable[Concatenate[AsyncLLM, _Arguments], Coroutine[Any, Any, _Result]],
) -> Callable[Concatenate["LLM", _Arguments], _Result]:
    @wraps(method)
    def call(self: "LLM", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        (view := self.aio)._shows_bar = True
        return wait_for(method(view, *args, **kwargs))

    return call


class LLM(_View):
    """A model, with the methods of `AsyncLLM` as calls that wait. Any thread may make them."""

    generate = _blocking(AsyncLLM.generate)
    chat = _blocking(AsyncLLM.chat)
    beam_search = _blocking(AsyncLLM.beam_search)
    embed = _blocking(AsyncLLM.embed)
    classify = _blocking(AsyncLLM.classify)
    score = _blocking(AsyncLLM.score)

    @property
    def aio(self) -> AsyncLLM:
        """The async form, on the same app."""
        return AsyncLLM._of(self._client, self._model)


def connect(
    target: Any,
    *,
    model: str | None = None,
    api_key: str | None = None,
    max_concurrency: int = OPEN_PER_ENGINE,
) -> LLM:
    """An app that is running, by its URL, by its name in Serve, or by the handle from `bind`."""
    key = os.environ.get("RAYLOOM_API_KEY", "") if api_key is None else api_key
    return LLM._of(Client.join(target, key.strip(), max_concurrency), model)
