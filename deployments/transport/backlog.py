"""How much work is open, in a form that lets requests share a queue fairly."""

from collections import Counter


class Backlog(Counter[int]):
    """How many requests there are with each number of unfinished sequences."""

    def resize(self, before: int, after: int) -> None:
        """Note a change in one request's number. It is 0 before its start and after its end."""
        if before:
            self[before] -= 1
            if not self[before]:
                del self[before]
        if after:
            self[after] += 1

    def ahead_of(self, sequences: int) -> int:
        """How many sequences a new request with so many has to wait for.

        Requests get equal shares of an engine, so none counts as larger than the new one. A huge
        request thus fills the queue for other huge ones, and leaves it open to small ones.
        """
        return sum(min(size, sequences) * count for size, count in self.items())
