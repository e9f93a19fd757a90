"""The OpenAPI description. Replies are built as dicts, for speed, so their shapes stand here."""

from typing import Any, Literal

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from deployments.api import schema


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class RankedToken(BaseModel):
    logprob: float
    rank: int
    decoded_token: str


class _PromptFields(BaseModel):
    prompt_token_ids: list[int] = []
    prompt_logprobs: list[dict[str, RankedToken] | None] = []


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    score: float | None = None
    token_ids: list[int] = []


class _Envelope(BaseModel):
    id: str
    created: int
    model: str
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


class Answer(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(_Choice):
    message: Answer
    logprobs: dict[Literal["content"], list[ChatToken]] | None


class ChatCompletion(_Envelope, _PromptFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(BaseModel):
    prompt: str


class Version(BaseModel):
    version: str


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class Error(BaseModel):
    error: Problem


_Shapes = tuple[type[BaseModel], ...]
# What each route is for, the bodies that it takes, and its answer in JSON.
_ROUTES: dict[str, tuple[str, _Shapes, _Shapes]] = {
    "/v1/completions": ("Continue prompts", (schema.CompletionRequest,), (Completion,)),
    "/v1/chat/completions": ("Answer a chat", (schema.ChatRequest,), (ChatCompletion,)),
    "/v1/models": ("The model, under each name that it is served by", (), (Models,)),
    "/v1/models/{id}": ("The model, under one of its names", (), (Model,)),
    "/tokenize": (
        "Text or a chat to token ids",
        (schema.TokenizeRequest, schema.TokenizeChatRequest),
        (Tokens,),
    ),
    "/detokenize": ("Token ids to text", (schema.DetokenizeRequest,), (Text,)),
    "/version": ("Rayloom's version", (), (Version,)),
    "/health": ("200 while an engine and a pool replica are ready, else 503", (), ()),
    "/metrics": ("Prometheus text for the whole app", (), ()),
}
OPEN_ROUTES = ("/health", "/metrics", "/version", "/docs", "/openapi.json")


def describe(version: str, needs_key: bool) -> dict[str, Any]:
    shapes: list[Any] = [
        Error,
        *(one for _, bodies, answers in _ROUTES.values() for one in bodies + answers),
    ]
    references, definitions = models_json_schema(
        [(shape, "validation") for shape in shapes], ref_template="#/components/schemas/{model}"
    )

    def as_json(shapes: _Shapes) -> dict[str, Any]:
        forms = [references[shape, "validation"] for shape in shapes]
        return {"application/json": {"schema": forms[0] if len(forms) == 1 else {"anyOf": forms}}}

    paths = {}
    for path, (summary, bodies, answers) in _ROUTES.items():
        content = as_json(answers) if answers else {"text/plain": {}} if path == "/metrics" else {}
        if path.endswith("completions"):
            content["text/event-stream"] = {}
        failure = {
            "description": "An error",
            "content": {} if path == "/health" else as_json((Error,)),
        }
        answer = {"description": "The answer", "content": content}
        operation: dict[str, Any] = {
            "summary": summary,
            "responses": {"200": answer, "default": failure},
        }
        if "{id}" in path:
            name = {"type": "string", "minLength": 1}
            operation["parameters"] = [
                {"name": "id", "in": "path", "required": True, "schema": name}
            ]
        if bodies:
            operation["requestBody"] = {"required": True, "content": as_json(bodies)}
        if needs_key and path not in OPEN_ROUTES:
            operation["security"] = [{"key": []}]
        paths[path] = {"post" if bodies else "get": operation}
    key = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rayloom", "version": version},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": {"key": key}},
    }
