"""The requests that came while their model had no engine, and why none comes."""

import asyncio

from deployments.metrics.ledger import Trouble
from deployments.transport.failures import Unavailable


class Waiters:
    def __init__(self) -> None:
        # They are woken in order of arrival.
        self._futures: dict[asyncio.Future[None], None] = {}
        self._trouble: Trouble | None = None

    def __len__(self) -> int:
        return len(self._futures)

    async def wait(self, patience_s: float) -> None:
        self._futures[future := asyncio.get_running_loop().create_future()] = None
        try:
            await asyncio.wait_for(future, patience_s)
        except TimeoutError:
            raise self.unavailable() from None
        finally:
            del self._futures[future]

    def release(self) -> None:
        for future in self._futures:
            if not future.done():
                future.set_result(None)

    def hear(self, trouble: Trouble | None, is_waking: bool) -> None:
        """Where an engine has died, they wait out a failed start, since Serve tries again."""
        before, self._trouble = self._trouble, trouble
        if is_waking and trouble and trouble.failed_at and trouble != before:
            self.refuse(self.unavailable().cause)

    def refuse(self, cause: str) -> None:
        for future in self._futures:
            if not future.done():
                future.set_exception(Unavailable(cause))

    def unavailable(self) -> Unavailable:
        if (trouble := self._trouble) and trouble.failed_at:
            return Unavailable(f"The engine cannot start: {trouble.cause}")
        return Unavailable(trouble.cause if trouble else None)
