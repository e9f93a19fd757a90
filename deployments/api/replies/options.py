"""What a request says of its reply's shape, and how large that makes the reply."""

from dataclasses import dataclass
from typing import Self

import orjson

from deployments.api.errors import ApiError
from deployments.api.schema import ChatRequest, GenerationRequest, StreamOptions
from deployments.transport.job import Job

# About what each of these takes in JSON.
_CHOICE_BYTES, _TEXT_BYTES, _TOKEN_ID_BYTES, _SCORE_BYTES = 200, 8, 7, 100


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyOptions:
    """A request itself may be megabytes of small objects, and is dropped once its job is built."""

    stream: bool
    include_usage: bool
    continuous_usage_stats: bool
    return_token_ids: bool
    return_tokens_as_token_ids: bool
    echo: bool
    echoes_logprobs: bool
    wants_no_output: bool
    # How many to give with each token of the output, and of the prompt. None for no scores.
    alternatives: int | None
    prompt_alternatives: int | None
    is_chat: bool
    include_reasoning: bool
    parallel_tool_calls: bool
    # Whether the request itself has chosen the tool to call.
    names_a_tool: bool

    @classmethod
    def of(cls, request: GenerationRequest) -> Self:
        usage = request.stream_options or StreamOptions()
        chat = request if isinstance(request, ChatRequest) else None
        return cls(
            stream=request.stream,
            include_usage=usage.include_usage,
            continuous_usage_stats=usage.continuous_usage_stats,
            return_token_ids=request.return_token_ids,
            return_tokens_as_token_ids=request.return_tokens_as_token_ids,
            echo=request.echo,
            echoes_logprobs=request.echoes_logprobs,
            wants_no_output=request.max_tokens == 0,
            alternatives=request.alternatives,
            prompt_alternatives=request.prompt_logprobs,
            is_chat=chat is not None,
            include_reasoning=bool(chat and chat.include_reasoning),
            parallel_tool_calls=bool(chat and chat.parallel_tool_calls),
            names_a_tool=bool(chat and chat.tool_mode == "named"),
        )


@dataclass(frozen=True, slots=True)
class ReplySize:
    """An estimate in bytes. The output of a stream does not count, since none of it is kept."""

    without_output: int
    per_output_token: int
    limit: int

    @classmethod
    def of(cls, options: ReplyOptions, job: Job, limit: int) -> Self:
        first = job.prompts[0]
        tokens = sum(len(prompt.token_ids) for prompt in job.prompts)
        id_bytes = _TOKEN_ID_BYTES * options.return_token_ids
        per_prompt_token = id_bytes + _score_bytes(first.sampling.prompt_logprobs)
        # A whole chat reply has its prompt's ids and scores once, and not in each choice.
        copies = 1 if options.is_chat and not options.stream else job.n
        per_choice = sum(_CHOICE_BYTES + len(orjson.dumps(one.echo)) for one in job.prompts)
        alternatives = first.search.alternatives if first.search else first.sampling.logprobs
        scores = 0 if options.alternatives is None else _score_bytes(alternatives)
        per_output_token = 0 if options.stream else _TEXT_BYTES + id_bytes + scores
        return cls(job.n * per_choice + copies * tokens * per_prompt_token, per_output_token, limit)

    def check(self, output_tokens: int) -> None:
        if (size := self.without_output + output_tokens * self.per_output_token) > self.limit:
            advice = (
                "use stream" if self.without_output <= self.limit else "repeat less of the prompt"
            )
            raise ApiError(
                f"The reply would take about {size} bytes, which is over the limit of "
                f"{self.limit}. Lower n, send fewer prompts, or {advice}.",
                "n",
            )


def _score_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else _SCORE_BYTES * (1 + alternatives)
