"""The work of making something of a request body, and its result, as plain data."""

import hashlib
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import orjson

from deployments.api.errors import unknown_model
from deployments.api.protocols.body import AdapterChange, Body, Change, parse_object
from deployments.api.reading.versions import (
    VERSION_HEADER,
    VersionStatus,
    choose_version,
    conversation_of,
)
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
    ScoreRequest,
    TokenizeRequest,
)

_Request = Request | Change
_DOES = {
    "generate": "generates text",
    "embed": "gives embeddings",
    "score": "gives scores",
    "classify": "classifies into several labels",
}
_DOES_NOT = {
    "generate": "generates no text",
    "embed": "gives no embeddings",
    "score": "gives no score for a pair",
    "classify": "classifies nothing",
}


def fingerprint(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    """All that it takes to read a model's requests."""

    config: Config
    card: ModelCard
    encoder: PromptEncoder
    family: VisionFamily | None = None
    # Readers try grammars on the same token bytes as the engines. An embedding model has none.
    packed_tokens: bytes = b""

    @cached_property
    def version(self) -> str:
        """Without a `model_version`, the weights themselves name it."""
        return self.config.model_version or fingerprint(self.card.model_id)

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
    version: VersionStatus = VersionStatus()


class ReadTask(NamedTuple):
    path: str
    body: bytes
    # There is one for each model.
    statuses: Sequence[ModelStatus]
    request_id: str = ""
    # Whether it goes on with a `PausedRequest`, whose state then stands in place of the body.
    resumes: bool = False
    image_sizes: ImageSizes = ()
    # The only version that may answer.
    version: str | None = None


class PreparedJob(NamedTuple):
    job: Job | EmbeddingJob
    reply: Reply


class PausedRequest(NamedTuple):
    """A request that waits for the sizes of its images or, if it has no URLs, for an engine."""

    # Its body, request and conversation. They stay pickled, since unpickling many small objects
    # would stall the ingress's event loop.
    state: bytes
    urls: list[str]
    optional: frozenset[int] = frozenset()
    is_streamed: bool = False


# Bytes are the whole answer, of a route that needs no engine.
Outcome = PreparedJob | Change | PausedRequest | bytes


class ReadResult(NamedTuple):
    # Its place among the app's models.
    model: int
    outcome: Outcome
    # The name of the adapter that the request is for.
    adapter: str | None = None
    # The types of its tools that cannot be called here.
    left_out_tools: tuple[str, ...] = ()
    # The place of the version that the shares give it, if that one has no engine.
    passed_over: int | None = None


class ReadTaskRunner:
    """Safe to call from several threads."""

    def __init__(
        self, models: Sequence[ModelSetup], before_slow_work: Callable[[str], None]
    ) -> None:
        """`before_slow_work` is as `JobBuilder` takes it."""
        self._models = models
        self._by_name: dict[str, list[int]] = {}
        for number, one in enumerate(models):
            for name in one.config.model_names:
                self._by_name.setdefault(name, []).append(number)
        self._has_versions = any(len(numbers) > 1 for numbers in self._by_name.values())
        self._builders = [
            JobBuilder(one.config, one.card, one.encoder, one.family, before_slow_work)
            for one in models
        ]

    def run(self, task: ReadTask) -> ReadResult:
        number = None
        try:
            parsed = pickle.loads(task.body) if task.resumes else self._parse(task)
            body, request, conversation = parsed
            candidates = self._choose_model(body.model, request, task.statuses)
            number, by_shares = self._choose_version(candidates, conversation, task)
            adapter = body.model if body.model and body.model not in self._by_name else None
            outcome = self._make(number, adapter, task, *parsed)
            chat = request.chat if isinstance(request, GenerationRequest) else None
            passed_over = by_shares if by_shares != number else None
            tools = chat.left_out_tools if chat else ()
            return ReadResult(number, outcome, adapter, tools, passed_over)
        except RecursionError:
            # `max_json_depth` does not see into strings, and some fields have JSON in those.
            raise RequestError("The request has JSON in a string that nests too deeply.") from None
        except RequestError as error:
            error.model = None if number is None else self._models[number].config.label
            raise

    def _parse(self, task: ReadTask) -> tuple[Body, _Request, bytes]:
        fields = parse_object(task.body, self._models[0].config.max_json_depth)
        request = (body := ROUTES[task.path].parse(fields)).request()
        return body, request, conversation_of(fields, request) if self._has_versions else b""

    def _choose_model(
        self, name: str | None, request: _Request, statuses: Sequence[ModelStatus]
    ) -> list[int]:
        """Those that can answer it. A request that names no model gets the first of them."""
        candidates = [number for number, status in enumerate(statuses) if not status.is_barred]
        if name in self._by_name:
            candidates = [number for number in candidates if number in self._by_name[name]]
        elif name:
            candidates = [number for number, one in enumerate(statuses) if name in one.adapters]
        if not candidates:
            raise unknown_model(name) if name else invalid("model", "must be given with this key")
        if isinstance(request, AdapterChange):
            return self._choose_to_change(candidates, request)
        if not isinstance(request, GenerationRequest | EmbeddingRequest | ScoreRequest):
            return candidates
        task = "generate" if isinstance(request, GenerationRequest) else request.task
        if able := [one for one in candidates if task in self._models[one].card.tasks]:
            return able
        card = self._models[candidates[0]].card
        raise invalid("model", f"`{card.name}` {_DOES[card.tasks[0]]}, and {_DOES_NOT[task]}")

    def _choose_to_change(self, candidates: Sequence[int], change: AdapterChange) -> list[int]:
        able = [one for one in candidates if self._models[one].config.allow_runtime_lora_updating]
        if not able:
            raise RequestError(
                "This route is off, as allow_runtime_lora_updating is not set.", status=404
            )
        if change.name in self._by_name:
            raise invalid("lora_name", "is the name of a model")
        return able

    def _choose_version(
        self, candidates: list[int], conversation: bytes, task: ReadTask
    ) -> tuple[int, int]:
        """Of the first candidate's versions: the one to answer, and the one by the shares."""
        if len(candidates) == 1 and not task.version:
            return candidates[0], candidates[0]
        name = self._models[candidates[0]].card.name
        places = {
            self._models[one].version: one for one in candidates if one in self._by_name[name]
        }
        if not task.version:
            statuses = {version: task.statuses[one].version for version, one in places.items()}
            chosen, by_shares = choose_version(conversation, statuses)
            return places[chosen], places[by_shares]
        if task.version not in places:
            problem = f"`{name}` has no version {task.version!r:.70} that can answer this"
            raise RequestError(f"{VERSION_HEADER}: {problem}; there are {', '.join(places)}.")
        return places[task.version], places[task.version]

    def _make(
        self,
        number: int,
        adapter: str | None,
        task: ReadTask,
        body: Body,
        request: _Request,
        conversation: bytes,
    ) -> Outcome:
        if isinstance(request, Change):
            return request
        model, builder, status = self._models[number], self._builders[number], task.statuses[number]
        context = ReplyContext(
            task.request_id,
            adapter or model.card.name,
            model.config.max_reply_bytes,
            model.config.enable_prompt_tokens_details,
            model.version,
        )
        # While none is ready, the request goes to whichever version is ready first.
        has_choice = not task.version and len(self._by_name[model.card.name]) > 1
        is_undecided = has_choice and not status.version.is_ready
        made: object
        if isinstance(request, TokenizeRequest):
            made = builder.tokenize(request, model.context(status.capacity), task.image_sizes)
        elif isinstance(request, DetokenizeRequest):
            made = builder.detokenize(request)
        elif status.is_full:
            # Nothing is tokenized, so that an overloaded model takes little from the others.
            raise QueueFull
        elif isinstance(request, EmbeddingRequest | ScoreRequest) and not is_undecided:
            made = builder.embedding(request)
        elif status.capacity is None or is_undecided:
            is_streamed = bool(getattr(body, "stream", False))
            return PausedRequest(_pickled(body, request, conversation), [], is_streamed=is_streamed)
        else:
            assert isinstance(request, GenerationRequest)
            made = builder.generation(request, model.limits(status.capacity), task.image_sizes)
        if isinstance(made, AwaitingImages):
            state = _pickled(body, made.request, conversation)
            return PausedRequest(state, made.urls, made.optional)
        if isinstance(reply := body.reply(context, made), dict):
            return orjson.dumps(reply)
        assert isinstance(made, Job | EmbeddingJob)
        if made.priority and model.config.scheduling_policy == "fcfs":
            raise invalid("priority", "must be 0, as this server's scheduling_policy is fcfs")
        reply.size.check(_sure_output(request, made))
        # A named catalogue adds to the events, and its version is not known yet.
        if isinstance(made, Job) and not made.wanted_items:
            made.event_templates.extend(reply.event_templates())
        return PreparedJob(made, reply)


def _pickled(body: Body, request: Request, conversation: bytes) -> bytes:
    body.drop_chat()
    return pickle.dumps((body, request, conversation), pickle.HIGHEST_PROTOCOL)


def _sure_output(request: _Request, job: Job | EmbeddingJob) -> int:
    """Counts the tokens that are sure to come. Output that may end early is checked as it comes."""
    if not (isinstance(request, GenerationRequest) and isinstance(job, Job)):
        return 0
    settings = request.sampling
    if settings.ignore_eos and not (request.stop or settings.stop_token_ids):
        return job.n * sum(prompt.sampling.max_tokens for prompt in job.prompts)
    return job.n * len(job.prompts) * settings.min_tokens
