"""The `Postprocess` deployment, and the actor that turns tokens to text for each replica."""

import asyncio
import time
import zlib
from importlib import import_module
from typing import Any

from deployments.failed_start import reporting_failure
from deployments.server_folder import ServerFolder
from deployments.transport.endpoint import (
    CATCH_UP_TICK_S,
    ActorStatus,
    Endpoint,
    HolderStatus,
)
from deployments.transport.host import ActorHost
from deployments.transport.link import Link, inline
from engine.messages import Abort, TokenBatch
from postprocess.messages import Close, Delta, FormedEvent, Open
from postprocess.table import StreamTable
from postprocess.vocabulary import Vocabulary


class Postprocess(ActorHost):
    async def __init__(  # type: ignore[misc]
        self,
        model_id: str,
        tokenizers: list[bytes],
        templated: bool,
        server_folder: ServerFolder | None,
    ) -> None:
        with reporting_failure(server_folder):
            await self._launch(PostprocessActor, tokenizers, templated)
            await self._announce(model_id)


class PostprocessActor(Endpoint[Delta | FormedEvent]):
    deployment = "Postprocess"
    most_unfetched = 2**15

    def __init__(self, address: int, tokenizers: list[bytes], templated: bool = False) -> None:
        """`tokenizers` are compressed. `templated` says that a model has a response template."""
        super().__init__()
        if templated:
            # It is imported now, as that takes a second in which every stream would stall.
            import_module("postprocess.markup.templated")
        self._address = address
        self._table = StreamTable(
            *(Vocabulary(zlib.decompress(one).decode()) for one in tokenizers)
        )
        self._engines: dict[int, Link] = {}
        self._followers: dict[int, asyncio.Task[None]] = {}
        self._describer: asyncio.Task[None] | None = None
        self._opened = 0

    async def deliver(self, messages: list[Open | Close]) -> None:
        began = time.monotonic()
        for message in messages:
            if isinstance(message, Close):
                self._table.close(message)
                continue
            if message.engine not in self._engines:
                link = self._engines[message.engine] = Link(message.engine)
                self._followers[message.engine] = asyncio.create_task(self._follow(link))
            self._table.open(message)
            self._opened += message.n
        self._send_outgoing()
        self._busy_s += time.monotonic() - began

    async def fetch(self, receiver: int) -> bytes:
        # Plain tuples are pickled without a call to Python for each.
        return inline(list(map(tuple, await self._take(receiver))))

    async def stats(self) -> dict[str, Any]:
        return await super().stats() | {
            "streams": len(self._table.streams),
            "unclaimed": len(self._table.unclaimed),
            "opened": self._opened,
        }

    async def _follow(self, engine: Link) -> None:
        """Fetch an engine's tokens for as long as it lives. Serve kills one that hangs."""

        def consume(batch: TokenBatch) -> None:
            # Time in Ray's calls is not counted: each new replica would add as much of it again.
            began = time.monotonic()
            self._table.process(batch, engine.address, began)
            self._send_outgoing()
            self._busy_s += time.monotonic() - began

        async def fetch_forever() -> None:
            while True:
                await engine.fetch(self._address, consume)
                # An ingress that falls behind slows the pool, which in turn slows the engines.
                while self._is_backed_up:  # noqa: ASYNC110
                    await asyncio.sleep(CATCH_UP_TICK_S)

        try:
            await engine.run(fetch_forever)
        except Exception as error:
            del self._engines[engine.address], self._followers[engine.address]
            self._table.fail_where(
                lambda request: request.engine == engine.address,
                f"Its engine was lost ({type(error).__name__}).",
            )
            self._send_outgoing()

    async def _describe_searches(self) -> None:
        while self._table.describing:
            began = time.monotonic()
            self._table.describe_some()
            self._send_outgoing()
            self._busy_s += time.monotonic() - began
            # A sleep of 0 would keep Python's lock from Ray's threads, which deliver other streams.
            await asyncio.sleep(0.001)

    def _send_outgoing(self) -> None:
        if self._table.describing and (self._describer is None or self._describer.done()):
            self._describer = asyncio.create_task(self._describe_searches())
        outgoing = self._table.take_outgoing()
        for ingress, deltas in outgoing.deltas_by_ingress.items():
            self._mailboxes[ingress].put(*deltas)
        for engine, sequence_ids in outgoing.aborts_by_engine.items():
            if link := self._engines.get(engine):
                link.send(Abort(sequence_ids))
        for engine, survivors in outgoing.survivors_by_engine.items():
            if link := self._engines.get(engine):
                link.send(*survivors)

    def _report(self, status: HolderStatus) -> ActorStatus:
        self._metrics.set("rayloom:pool_busy_seconds", self._busy_s)
        self._metrics.set("rayloom:dropped_tokens", self._table.dropped_tokens)
        return super()._report(status)

    def _forget(self, receiver: int) -> None:
        self._table.fail_where(lambda request: request.reply_to == receiver, "Nobody fetched it.")
        self._send_outgoing()

    def _sweep(self, before: float) -> None:
        super()._sweep(before)
        self._table.expire(before)
        self._send_outgoing()
