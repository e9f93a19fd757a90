"""The work of making something of a request body, and its result, as plain data."""

import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import orjson

from deployments.api.errors import unknown_model
from deployments.api.protocols.body import AdapterChange, Body, parse_object
from deployments.api.replies.reply import Reply, ReplyContext
from deployments.api.routes import ROUTES
from deployments.config import Config
from deployments.transport.failures import QueueFull
from engine.scheduling.searches import longest_search
from engine.snapshot import EngineCapacity
from preprocess.card import EngineLimits, ModelCard
from preprocess.errors import RequestError, invalid
from preprocess.families.family import VisionFamily
from preprocess.job import EmbeddingJob, Job
from preprocess.jobs.builder import AwaitingImages, ImageSizes, JobBuilder
from preprocess.prompts import PromptEncoder
from preprocess.requests import (
    DetokenizeRequest,
    EmbeddingRequest,
    GenerationRequest,
    Request,
    TokenizeRequest,
)

_Request = Request | AdapterChange


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    """All that it takes to read a model's requests."""

    config: Config
    card: ModelCard
    encoder: PromptEncoder
    family: VisionFamily | None = None
    # Readers try grammars on the same token bytes as the engines. An embedding model has none.
    packed_tokens: bytes = b""

    def context(self, capacity: EngineCapacity | None) -> int:
        """The model's own, unless none was configured and a KV cache is known to hold less."""
        return min(self.card.max_model_len, (capacity or self.card).max_model_len)

    def limits(self, capacity: EngineCapacity) -> EngineLimits:
        config = self.config
        longest = partial(longest_search, blocks=capacity.kv_blocks, block_size=config.block_size)
        return EngineLimits(
            self.context(capacity), min(config.max_num_beams, capacity.max_beams), longest
        )


class ModelStatus(NamedTuple):
    """How things stand with a model's engines."""

    # What every engine has room for, or None if no engine is known.
    capacity: EngineCapacity | None
    is_full: bool = False
    # The names of those of its adapters that the request's key may use.
    adapters: Collection[str] = ()
    # Whether that key may not use the model itself.
    is_barred: bool = False


class ReadTask(NamedTuple):
    path: str
    body: bytes
    # There is one for each model.
    statuses: Sequence[ModelStatus]
    request_id: str = ""
    # Whether it goes on with a `PausedRequest`, whose state then stands in place of the body.
    resumes: bool = False
    image_sizes: ImageSizes = ()


class PreparedJob(NamedTuple):
    job: Job | EmbeddingJob
    reply: Reply


class PausedRequest(NamedTuple):
    """A request that waits for the sizes of its images or, if it has no URLs, for an engine."""

    # Its parsed body and request. They stay pickled, since unpickling many small objects would
    # stall the ingress's event loop.
    state: bytes
    urls: list[str]
    optional: frozenset[int] = frozenset()
    is_streamed: bool = False


# Bytes are the whole answer, of a route that needs no engine.
Outcome = PreparedJob | AdapterChange | PausedRequest | bytes


class ReadResult(NamedTuple):
    # Its place among the app's models.
    model: int
    outcome: Outcome
    # The name of the adapter that the request is for.
    adapter: str | None = None
    # The types of its tools that cannot be called here.
    left_out_tools: tuple[str, ...] = ()


class ReadTaskRunner:
    """Safe to call from several threads."""

    def __init__(
        self, models: Sequence[ModelSetup], before_slow_work: Callable[[str], None]
    ) -> None:
        """`before_slow_work` is as `JobBuilder` takes it."""
        self._models = models
        self._by_name = {
            name: number for number, one in enumerate(models) for name in one.config.model_names
        }
        self._builders = [
            JobBuilder(one.config, one.card, one.encoder, one.family, before_slow_work)
            for one in models
        ]

    def run(self, task: ReadTask) -> ReadResult:
        number = None
        try:
            body, request = pickle.loads(task.body) if task.resumes else self._parse(task)
            number = self._choose_model(body.model, request, task.statuses)
            adapter = body.model if body.model and body.model not in self._by_name else None
            outcome = self._make(number, adapter, task, body, request)
            chat = request.chat if isinstance(request, GenerationRequest) else None
            return ReadResult(number, outcome, adapter, chat.left_out_tools if chat else ())
        except RecursionError:
            # `max_json_depth` does not see into strings, and some fields have JSON in those.
            raise RequestError("The request has JSON in a string that nests too deeply.") from None
        except RequestError as error:
            error.model = None if number is None else self._models[number].card.name
            raise

    def _parse(self, task: ReadTask) -> tuple[Body, _Request]:
        fields = parse_object(task.body, self._models[0].config.max_json_depth)
        return (body := ROUTES[task.path].parse(fields)), body.request()

    def _choose_model(
        self, name: str | None, request: _Request, statuses: Sequence[ModelStatus]
    ) -> int:
        """A request that names no model gets the first that can answer it."""
        candidates = [number for number, status in enumerate(statuses) if not status.is_barred]
        if name in self._by_name:
            candidates = [number for number in candidates if number == self._by_name[name]]
        elif name:
            candidates = [number for number, one in enumerate(statuses) if name in one.adapters]
        if not candidates:
            raise unknown_model(name) if name else invalid("model", "must be given with this key")
        if isinstance(request, AdapterChange):
            return self._choose_to_change(candidates, request)
        if not isinstance(request, GenerationRequest | EmbeddingRequest):
            return candidates[0]
        wants_vectors = isinstance(request, EmbeddingRequest)
        for number in candidates:
            if wants_vectors == (self._models[number].card.embedding is not None):
                return number
        served = self._models[candidates[0]].card.name
        if wants_vectors:
            raise invalid("model", f"`{served}` generates text, and gives no embeddings")
        raise invalid("model", f"`{served}` gives embeddings, and generates no text")

    def _choose_to_change(self, candidates: Sequence[int], change: AdapterChange) -> int:
        for number in candidates:
            if self._models[number].config.allow_runtime_lora_updating:
                if change.name in self._by_name:
                    raise invalid("lora_name", "is the name of a model")
                return number
        raise RequestError(
            "This route is off, as allow_runtime_lora_updating is not set.", status=404
        )

    def _make(
        self, number: int, adapter: str | None, task: ReadTask, body: Body, request: _Request
    ) -> Outcome:
        if isinstance(request, AdapterChange):
            return request
        model, builder, status = self._models[number], self._builders[number], task.statuses[number]
        context = ReplyContext(
            task.request_id,
            adapter or model.card.name,
            model.config.max_reply_bytes,
            model.config.enable_prompt_tokens_details,
        )
        made: object
        if isinstance(request, TokenizeRequest):
            made = builder.tokenize(request, model.context(status.capacity), task.image_sizes)
        elif isinstance(request, DetokenizeRequest):
            made = builder.detokenize(request)
        elif status.is_full:
            # Nothing is tokenized, so that an overloaded model takes little from the others.
            raise QueueFull
        elif isinstance(request, EmbeddingRequest):
            made = builder.embedding(request)
        elif status.capacity is None:
            is_streamed = bool(getattr(body, "stream", False))
            return PausedRequest(_pickled(body, request), [], is_streamed=is_streamed)
        else:
            made = builder.generation(request, model.limits(status.capacity), task.image_sizes)
        if isinstance(made, AwaitingImages):
            return PausedRequest(_pickled(body, made.request), made.urls, made.optional)
        if isinstance(reply := body.reply(context, made), dict):
            return orjson.dumps(reply)
        assert isinstance(made, Job | EmbeddingJob)
        if made.priority and model.config.scheduling_policy == "fcfs":
            raise invalid("priority", "must be 0, as this server's scheduling_policy is fcfs")
        reply.size.check(_sure_output(request, made))
        if isinstance(made, Job):
            made.event_templates.extend(reply.event_templates())
        return PreparedJob(made, reply)


def _pickled(body: Body, request: Request) -> bytes:
    body.drop_chat()
    return pickle.dumps((body, request), pickle.HIGHEST_PROTOCOL)


def _sure_output(request: _Request, job: Job | EmbeddingJob) -> int:
    """Counts the tokens that are sure to come. Output that may end early is checked as it comes."""
    if not (isinstance(request, GenerationRequest) and isinstance(job, Job)):
        return 0
    settings = request.sampling
    if settings.ignore_eos and not (request.stop or settings.stop_token_ids):
        return job.n * sum(prompt.sampling.max_tokens for prompt in job.prompts)
    return job.n * len(job.prompts) * settings.min_tokens
