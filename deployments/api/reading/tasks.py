"""The work of making something of a request body, and its result, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import orjson

from deployments.api.card import ModelCard
from deployments.api.errors import ApiError
from deployments.api.jobs.builder import AwaitingImages, JobBuilder
from deployments.api.replies.options import ReplyOptions, ReplySize
from deployments.config import Config
from deployments.transport.job import Job
from engine.snapshot import Room
from preprocess.families.family import Family, Size
from preprocess.prompts import PromptEncoder

Route = Literal["completion", "chat", "tokenize", "detokenize"]


class Task(NamedTuple):
    route: Route
    body: bytes
    # What every engine has room for, or None if no engine is known.
    room: Room | None
    # A chat with images is read twice: first for their URLs, and then with their sizes.
    image_sizes: list[Size] | None = None


class Prepared(NamedTuple):
    job: Job
    options: ReplyOptions
    size: ReplySize


# Bytes are the whole answer, of a route that needs no engine.
Result = Prepared | AwaitingImages | bytes


@dataclass(frozen=True, kw_only=True)
class ReaderSetup:
    config: Config
    card: ModelCard
    encoder: PromptEncoder
    family: Family | None
    # As the engines get them, for their grammars.
    packed_tokens: bytes


class TaskRunner:
    """Safe to call from several threads."""

    def __init__(self, setup: ReaderSetup, before_slow_work: Callable[[str], None]) -> None:
        """`before_slow_work` is as `JobBuilder` takes it."""
        self._max_reply_bytes = setup.config.max_reply_bytes
        self._room: Room | None = None
        self._jobs = JobBuilder(
            setup.config,
            setup.card,
            setup.encoder,
            setup.family,
            lambda: self._room,
            before_slow_work,
        )

    def run(self, task: Task) -> Result:
        self._room = task.room
        try:
            return self._run(task)
        except RecursionError:
            # `max_json_depth` does not see into strings, and some fields have JSON in those.
            raise ApiError("The request has JSON in a string that nests too deeply.") from None

    def _run(self, task: Task) -> Result:
        jobs = self._jobs
        if task.route == "tokenize":
            return orjson.dumps(jobs.tokenize(task.body))
        if task.route == "detokenize":
            return orjson.dumps(jobs.detokenize(task.body))
        is_chat = task.route == "chat"
        request, job = (
            jobs.chat(task.body, task.image_sizes) if is_chat else jobs.completion(task.body)
        )
        if isinstance(job, AwaitingImages):
            return job
        options = ReplyOptions.of(request)
        size = ReplySize.of(options, job, self._max_reply_bytes)
        # Output that may end early is checked as it comes.
        runs_to_the_end = request.ignore_eos and not (request.stop or request.stop_token_ids)
        lengths = (
            one.sampling.max_tokens if runs_to_the_end else request.min_tokens
            for one in job.prompts
        )
        size.check(output_tokens=job.n * sum(lengths))
        return Prepared(job, options, size)
