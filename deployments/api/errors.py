"""Errors in OpenAI's shape."""

from typing import Any

import orjson
from starlette.responses import Response

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    422: "UnprocessableEntityError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "Service Unavailable",
}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": "1"} if status in (429, 503) else {}
        kind = kind or _TYPES.get(status, "BadRequestError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(f"{param}: {problem}", param)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")
