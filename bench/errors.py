"""The error that ends a command."""


class BenchError(Exception):
    """The message is one line, for the user."""
