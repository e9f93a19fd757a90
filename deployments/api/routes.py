"""The table of routes. The app, the readers and the OpenAPI description all go by it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from deployments.api.errors import ANTHROPIC_ERRORS, OPENAI_ERRORS, ErrorShape
from deployments.api.protocols.adapters import AdapterState, LoadAdapterBody, UnloadAdapterBody
from deployments.api.protocols.body import Body
from deployments.api.protocols.catalogues import CatalogueStates, UpdateCatalogueBody
from deployments.api.protocols.completions.bodies import ChatBody, CompletionBody
from deployments.api.protocols.completions.shapes import ChatCompletion, Completion
from deployments.api.protocols.embeddings import EmbeddingBody, Embeddings
from deployments.api.protocols.messages.bodies import CountTokensBody, MessageBody
from deployments.api.protocols.messages.replies import Message, TokenCount
from deployments.api.protocols.responses.bodies import InputTokensBody, ResponseBody
from deployments.api.protocols.responses.replies import InputTokens, Response
from deployments.api.protocols.scoring import (
    Classifications,
    ClassifyBody,
    Ranking,
    RerankBody,
    RerankV2Body,
    ScoreBody,
    Scores,
)
from deployments.api.protocols.shares import SharesBody, SharesState
from deployments.api.protocols.tokens import (
    DetokenizeBody,
    Text,
    TokenizeChatBody,
    TokenizeTextBody,
    TokenList,
)
from preprocess.errors import RequestError


class ModelVersion(BaseModel):
    id: str
    root: str
    share: float
    ready: bool


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    # An adapter's parent is the model that it is served on.
    parent: str | None
    max_model_len: int
    versions: list[ModelVersion]


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Version(BaseModel):
    version: str


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    # The shape of its answer if that is JSON, or else its media type if it has a body.
    answer: type[BaseModel] | str | None
    # A GET names the method of `Pages` that answers it.
    page: str = ""
    # A POST has a body. It may have a second form, which is told by its `messages`.
    body: type[Body] | None = None
    chat_body: type[Body] | None = None
    needs_key: bool = True
    needs_admin: bool = False
    # Only a route that runs on an engine has one, since only its replies have an id.
    id_prefix: str = ""
    errors: ErrorShape = OPENAI_ERRORS
    # What this route calls the fields that an error may blame, where the chat route differs.
    field_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"

    @property
    def needs_engine(self) -> bool:
        return bool(self.id_prefix)

    def name_field_of(self, error: RequestError) -> None:
        if name := self.field_names.get(error.param or ""):
            error.rename_field(name)

    def parse(self, fields: dict[str, Any]) -> Body:
        kind = self.chat_body if fields.get("messages") is not None else None
        assert self.body is not None
        return (kind or self.body).parse(fields)


_RESPONSE_FIELDS = {"messages": "input", "max_tokens": "max_output_tokens"}
_TABLE = [
    Route(
        "/v1/completions",
        "Continue prompts",
        Completion,
        body=CompletionBody,
        id_prefix="cmpl-",
        field_names={"top_logprobs": "logprobs"},
    ),
    Route(
        "/v1/chat/completions",
        "Answer a chat",
        ChatCompletion,
        body=ChatBody,
        id_prefix="chatcmpl-",
    ),
    Route(
        "/v1/responses",
        "Answer a list of items",
        Response,
        body=ResponseBody,
        id_prefix="resp_",
        field_names=_RESPONSE_FIELDS,
    ),
    Route(
        "/v1/responses/input_tokens",
        "Count the tokens of a list of items",
        InputTokens,
        body=InputTokensBody,
        field_names=_RESPONSE_FIELDS,
    ),
    Route(
        "/v1/messages",
        "Answer a chat, in Anthropic's protocol",
        Message,
        body=MessageBody,
        id_prefix="msg_",
        errors=ANTHROPIC_ERRORS,
    ),
    Route(
        "/v1/messages/count_tokens",
        "Count the tokens of such a chat",
        TokenCount,
        body=CountTokensBody,
        errors=ANTHROPIC_ERRORS,
    ),
    Route(
        "/v1/embeddings",
        "A vector for each input",
        Embeddings,
        body=EmbeddingBody,
        id_prefix="embd-",
    ),
    *(
        Route(
            path,
            summary,
            answer,
            body=body,
            id_prefix="score-",
            field_names={"input": "documents"},
        )
        for path, summary, answer, body in (
            ("/v1/rerank", "Sort documents by their relevance to a query", Ranking, RerankBody),
            ("/v2/rerank", "The same, for Cohere's second API", Ranking, RerankV2Body),
            ("/rerank", "The same as /v1/rerank", Ranking, RerankBody),
            ("/score", "A score for each pair of texts", Scores, ScoreBody),
            ("/v1/score", "The same as /score", Scores, ScoreBody),
        )
    ),
    Route(
        "/classify",
        "A label for each input",
        Classifications,
        body=ClassifyBody,
        id_prefix="classify-",
    ),
    Route(
        "/tokenize",
        "Text or a chat to token ids",
        TokenList,
        body=TokenizeTextBody,
        chat_body=TokenizeChatBody,
    ),
    Route("/detokenize", "Token ids to text", Text, body=DetokenizeBody),
    Route(
        "/v1/load_lora_adapter",
        "Add an adapter",
        AdapterState,
        body=LoadAdapterBody,
        needs_admin=True,
    ),
    Route(
        "/v1/unload_lora_adapter",
        "Remove an adapter",
        AdapterState,
        body=UnloadAdapterBody,
        needs_admin=True,
    ),
    Route(
        "/v1/shares",
        "Change the shares of a model's versions",
        SharesState,
        body=SharesBody,
        needs_admin=True,
    ),
    Route(
        "/v1/update_catalogue",
        "Replace a catalogue, or add and remove items",
        CatalogueStates,
        body=UpdateCatalogueBody,
        needs_admin=True,
    ),
    Route("/v1/catalogues", "Each catalogue's version and size", CatalogueStates, "catalogues"),
    Route("/v1/models", "Each name of each model, and each adapter", Models, "models"),
    Route("/v1/models/{id:path}", "A model, under one of its names", Model, "model"),
    Route("/health", "200 while a model can answer, else 503", None, "health", needs_key=False),
    Route("/metrics", "Prometheus text for the app", "text/plain", "metrics", needs_key=False),
    Route("/version", "Rayloom's version", Version, "version", needs_key=False),
    Route("/openapi.json", "This description", "application/json", "openapi", needs_key=False),
    Route("/docs", "A page that shows this description", "text/html", "docs", needs_key=False),
    Route("/status", "What the status page shows", "application/json", "status"),
    Route("/static/{id}", "A file of the pages", "*/*", "static", needs_key=False),
    # It is last, since an unknown path gets the errors of the first route that it starts with.
    Route("/", "The status page", "text/html", "home", needs_key=False),
]
ROUTES = {route.path: route for route in _TABLE}
