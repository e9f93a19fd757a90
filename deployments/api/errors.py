"""What a client is told when its request fails, in OpenAI's shape or in Anthropic's."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import orjson
from pydantic import BaseModel
from starlette.responses import Response

from deployments.log import log
from deployments.transport.failures import Failure, RetriesExhausted, Stuck, Unavailable
from preprocess.errors import RequestError

_OPENAI_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    422: "UnprocessableEntityError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "Service Unavailable",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def unknown_model(name: str) -> RequestError:
    return RequestError(f"The model `{name:.200}` does not exist.", "model", 404)


def is_unknown_model(error: RequestError) -> bool:
    return (error.param, error.status) == ("model", 404)


def as_request_error(error: Exception, request_id: str, label: str) -> RequestError:
    """Logs a fault of ours. A client's mistake may quote its text, and so is not logged."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, Stuck):
        return RequestError(str(error))
    if not isinstance(error, Failure):
        log.error("Request %s failed.", label, exc_info=error)
        message = f"The server failed; its log has the cause. (request {request_id})"
        return RequestError(message, status=500)
    log.error("Request %s failed. %s", label, error)
    status = 503 if isinstance(error, Unavailable) else 500
    answer = RequestError(f"{error} (request {request_id})", status=status)
    if isinstance(error, RetriesExhausted):
        answer.headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients obey this.
    return answer


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: int | Literal["context_length_exceeded"]
    request_id: str | None = None


class Error(BaseModel):
    error: Problem


class MessagesProblem(BaseModel):
    type: str
    message: str


class MessagesError(BaseModel):
    type: Literal["error"]
    error: MessagesProblem
    request_id: str | None = None


class ErrorShape(NamedTuple):
    body: Callable[[RequestError], dict[str, Any]]
    # The OpenAPI description shows this.
    schema: type[BaseModel]

    def response(self, error: RequestError) -> Response:
        advice = {"Retry-After": "1"} if error.status in (429, 503) else {}
        return json_response(self.body(error), error.status, advice | error.headers)


def _for_openai(error: RequestError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(
        error.status, "Bad Request" if error.breaks_schema else "BadRequestError"
    )
    # On this code, and on Anthropic's words below, an agent shortens its history.
    code = "context_length_exceeded" if error.overflow else error.status
    problem = {"message": str(error), "type": kind, "param": error.param, "code": code}
    return {"error": problem | _id_of(error)}


def _for_anthropic(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    message = str(error)
    if error.overflow:
        message = "prompt is too long: {} tokens > {} maximum".format(*error.overflow)
    return {"type": "error", "error": {"type": kind, "message": message}} | _id_of(error)


def _id_of(error: RequestError) -> dict[str, Any]:
    return {"request_id": error.request_id} if error.request_id else {}


OPENAI_ERRORS = ErrorShape(_for_openai, Error)
ANTHROPIC_ERRORS = ErrorShape(_for_anthropic, MessagesError)
