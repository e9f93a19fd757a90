"""What the package raises."""


class RayloomError(Exception):
    pass


class AppError(RayloomError, RuntimeError):
    """The app cannot start, cannot be reached, or has ended. No prompt is to blame."""


class RequestError(RayloomError, ValueError):
    """One input was refused, or has failed."""

    def __init__(
        self, cause: str, param: str | None = None, status: int = 400, index: int = 0
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        # These are the request's field that is to blame, and the HTTP status for this error.
        self.param, self.status = param, status
        # This is the input's place among those of the call.
        self.index = index

    def __str__(self) -> str:
        return f"The input at index {self.index}: {self.cause}"
