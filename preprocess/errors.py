"""Why a request is refused. Each protocol gives the refusal its own shape."""


class RequestError(Exception):
    # The name of the model that the request was for, once that is known.
    model: str | None = None
    # The `x-request-id` that it came with.
    request_id: str | None = None
    # The message before the name of its field, and after it.
    around_field: tuple[str, str] | None = None
    # For a prompt that does not fit: its size in words, and the most tokens that would.
    overflow: tuple[str, int] | None = None

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, breaks_schema: bool = False
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.breaks_schema = param, status, breaks_schema
        self.headers: dict[str, str] = {}

    def rename_field(self, name: str) -> None:
        self.param = name
        if self.around_field:
            self.args = (name.join(self.around_field),)


def blame_field(before: str, param: str, after: str, status: int = 400) -> RequestError:
    """An error whose message names a field, which another protocol may call something else."""
    error = RequestError(before + param + after, param, status)
    error.around_field = before, after
    return error


def invalid(param: str, problem: str) -> RequestError:
    return blame_field("", param, f": {problem}")
