"""The ways in which the transport refuses a request, or gives one up."""

from preprocess.errors import RequestError


class QueueFull(RequestError):
    def __init__(self, message: str = "The server's queue is full. Try again shortly.") -> None:
        super().__init__(message, status=429)


class Failure(Exception):
    """The request was accepted and cannot go on. The message is for the client."""


class Stuck(Failure):
    """By the request's own constraints."""


class NoAdapter(Failure):
    """The engine could not load it."""


class RetriesExhausted(Failure):
    """Sending the request again is likely to do more harm."""


class Unavailable(Failure):
    def __init__(self, cause: str | None = None) -> None:
        self.cause = cause or "Try again shortly."
        super().__init__(f"No engine or postprocess replica became ready. {self.cause}")
