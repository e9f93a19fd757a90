"""The replies, for the OpenAPI description. `replies.py` builds them as dicts, for speed."""

from typing import Literal

from pydantic import BaseModel


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None


class RankedToken(BaseModel):
    logprob: float
    # A beam's own token has none, unless it is among the likeliest that were asked for.
    rank: int | None
    decoded_token: str


class _PromptFields(BaseModel):
    prompt_token_ids: list[int] = []
    prompt_text: str = ""
    prompt_logprobs: list[dict[str, RankedToken] | None] = []


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    score: float | None = None
    item_ids: list[int | str] = []
    token_ids: list[int] = []
    logprobs_by_id: list[dict[str, RankedToken]] = []


class _Envelope(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    catalogue_version: str = ""
    usage: Usage


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    text_offset: list[int]
    top_logprobs: list[dict[str, float] | None]


class CompletionChoice(_Choice, _PromptFields):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ChatToken(BaseModel):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: "list[ChatToken]" = []


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class CustomCall(BaseModel):
    id: str
    type: Literal["custom"]
    custom: dict[Literal["name", "input"], str]


class Answer(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall | CustomCall] = []


class ChatChoice(_Choice):
    message: Answer
    logprobs: dict[Literal["content"], list[ChatToken]] | None


class ChatCompletion(_Envelope, _PromptFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
