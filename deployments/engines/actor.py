"""The actor that runs an engine's scheduler and its step loop. It is rank 0."""

import asyncio
import os
import pickle
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from deployments.catalogue_keeper import Edition
from deployments.config.replicas import EngineReplicaConfig
from deployments.engines.cache import EngineCache, Membership, start_store
from deployments.engines.log_lines import TRAFFIC_PERIOD_S, ModelLabel, summary_lines, traffic_line
from deployments.engines.rank import RankPlacement, start_rank
from deployments.garbage import collection_paused
from deployments.kv.store import Parcel
from deployments.log import log
from deployments.transport.endpoint import (
    CATCH_UP_TICK_S,
    ActorStatus,
    Endpoint,
    HolderStatus,
)
from deployments.transport.link import inline
from engine.constraints.lanes import ENGINE_STACK_BYTES, stacks_of
from engine.messages import (
    Abort,
    Batches,
    Constraint,
    Embed,
    Generate,
    Survivors,
    TokenBatch,
    Trie,
    VectorBatch,
    VisionSpec,
)
from engine.scheduling.fetches import NOWHERE, Ask, Fetch, Offer
from engine.snapshot import EngineSnapshot

if TYPE_CHECKING:
    from engine import core
    from engine.sharding.ranks import Ranks


_Batch = TokenBatch | VectorBatch
_Command = Callable[[], Batches]

_METRIC_OF_STAT = {
    "running": "vllm:num_requests_running",
    "waiting": "vllm:num_requests_waiting",
    "preemptions": "vllm:num_preemptions",
    "prefix_cache_queries": "vllm:prefix_cache_queries",
    "prefix_cache_hits": "vllm:prefix_cache_hits",
    "drafts": "vllm:spec_decode_num_drafts",
    "draft_tokens": "vllm:spec_decode_num_draft_tokens",
    "accepted_tokens": "vllm:spec_decode_num_accepted_tokens",
    "kv_blocks": "rayloom:kv_blocks",
    "kv_blocks_used": "rayloom:kv_blocks_used",
}


class EngineActor(Endpoint[tuple[float, _Batch]]):
    """The engine lives on a thread of its own, so that calls are answered during a step.

    The event loop passes work to that thread as commands. It reads the engine's snapshot, and what
    `EngineCache` shares with it.
    """

    deployment = "Engine"
    # These are batches, so it runs at most so many steps ahead of the pool.
    most_unfetched = 64
    _counts_requests = True
    _engine: "core.Engine"
    _cache: EngineCache

    def __init__(
        self,
        address: int,
        config: EngineReplicaConfig,
        label: ModelLabel,
        vision: VisionSpec | None,
        packed_tokens: bytes,
        placement: RankPlacement,
        member: Membership,
    ) -> None:
        super().__init__()
        self._address, self._member = address, member
        self._config, self._label = config, label
        self._start_engine = partial(
            start_rank, config, 0, placement, partial(_start_engine, config, vision, packed_tokens)
        )
        self._commands: SimpleQueue[list[_Command]] = SimpleQueue()
        self._failure: BaseException | None = None
        self._step_began: float | None = None
        self._stored_batches = self._inline_batches = 0
        self._handing_over: asyncio.Task[None] | None = None
        self._trial_holder: int | None = None
        self._paused_s = 0.0
        # By version: the trie of each named catalogue, and when it was last named.
        self._tries: dict[str, tuple[Trie, float]] = {}

    async def start(self) -> None:
        warm: Future[None] = Future()
        loop, began = asyncio.get_running_loop(), time.monotonic()
        # It frees grammars, which llguidance also does by recursion.
        with stacks_of(ENGINE_STACK_BYTES):
            threading.Thread(target=self._run, args=(loop, warm), name="steps", daemon=True).start()
        await asyncio.gather(asyncio.wrap_future(warm), start_store(self._config, self._member))
        self._join_cluster()
        await self._cache.wait_for_store()
        seconds = time.monotonic() - began
        log.info("%s", summary_lines(self._label, os.getpid(), self._engine.summary, seconds))
        if not self._config.disable_log_stats:
            self._traffic_logger = asyncio.create_task(self._log_traffic_forever())
        await super().start()

    async def check_health(self) -> None:
        await super().check_health()
        if self._failure is not None:
            raise RuntimeError(f"the engine has failed: {self._failure!r}")
        began, limit = self._step_began, self._config.step_timeout_s
        if began is not None and time.monotonic() - began > limit:
            raise TimeoutError(f"a step has run for more than {limit} s")

    async def deliver(self, messages: list[Generate | Embed | Abort | Survivors]) -> None:
        commands: list[_Command] = []
        for message in messages:
            if isinstance(message, Generate) and message.images:
                message = await _with_pixels(message)
            try:
                if isinstance(message, Generate) and message.items:
                    message = await self._with_trie(message)
                commands.append(partial(self._engine.receive, message))
            except RayError:  # The catalogue's keeper has died. The ingress will try again.
                assert isinstance(message, Generate)
                commands.append(message.dropped)
        self._commands.put(commands)

    async def hold_catalogue(self, edition: Edition) -> None:
        """Bring it to this node and to the device, and keep it there for a while."""
        if held := self._tries.get(edition.version):
            trie = held[0]
        else:
            trie = (await edition.stored).trie
            await asyncio.to_thread(self._engine.executor.load_catalogue, trie)
        self._tries[edition.version] = trie, time.monotonic()

    async def offer(self, messages: list[Generate | Abort], asks: list[Ask]) -> list[Offer]:
        """To another engine. Its messages are of prompts that it wants computed here."""
        self._commands.put([partial(self._engine.receive, message) for message in messages])
        fetches = self._engine.scheduler.lifecycle.fetches
        return await self._on_engine(lambda: list(map(fetches.offer, asks)))

    async def read(self, format: bytes, run: list[bytes]) -> list[Parcel]:
        return await self._cache.read(format, run)

    async def drain(self) -> bool:
        await self.check_health()
        self._handing_over = self._handing_over or asyncio.create_task(self._hand_over())
        return await super().drain() and self._handing_over.done()

    async def fetch(self, receiver: int) -> "bytes | ray.ObjectRef":
        if not (posted := await self._take(receiver)):
            return inline(None)
        batches: list[Any] = [batch for _, batch in posted]
        batch = type(batches[0]).concatenate(batches) if len(batches) > 1 else batches[0]
        if isinstance(batch, TokenBatch):
            self._metrics.observe("rayloom:pool_lag_seconds", time.monotonic() - posted[0][0])
        if batch.nbytes < self._config.inline_batch_bytes:
            self._inline_batches += 1
            return inline(batch)
        self._stored_batches += 1
        return ray.put(batch)

    async def stats(self) -> dict[str, Any]:
        if not hasattr(self, "_engine"):
            return await super().stats()
        batches = {"stored_batches": self._stored_batches, "inline_batches": self._inline_batches}
        return await super().stats() | self._engine.snapshot.stats() | batches

    async def _with_trie(self, request: Generate) -> Generate:
        if not ((items := request.items) and isinstance(edition := items.trie, Edition)):
            return request
        await self.hold_catalogue(edition)
        constraint = Constraint(items=replace(items, trie=self._tries[edition.version][0]))
        return replace(request, sampling=replace(request.sampling, constraint=constraint))

    def _count_busy(self, seconds: float, of_prompts_s: float) -> None:
        """Long prompts fill its steps while its slots stay empty, so their time counts in full.

        Time in which it waits for the pool does not count, since more engines would not help.
        """
        self._busy_s += max(seconds * min(self._engine.snapshot.demand, 1), of_prompts_s)

    def _join_cluster(self) -> None:
        def on_fetched(fetch: Fetch) -> None:
            self._commands.put([partial(self._engine.receive, fetch)])

        self._cache = EngineCache(
            self._address, self._member, self._engine, self._on_engine, on_fetched, self._metrics
        )

    async def _on_engine(self, function: Callable[[], Any]) -> Any:
        """Call it on the engine's thread. Gives its result once the moves so far are over."""
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()

        def command() -> Batches:
            self._engine.scheduler.kv.moves.when_finished(partial(result.set_result, function()))
            return {}

        self._commands.put([command])
        return await asyncio.wrap_future(result)

    async def _hand_over(self) -> None:
        """Until the store has its cache, other engines can fetch from this one."""
        await self._cache.hand_over()
        while self._holds:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        await self._cache.hand_over()

    async def _log_traffic_forever(self) -> None:
        while True:
            before, began = self._engine.snapshot, time.monotonic()
            await asyncio.sleep(TRAFFIC_PERIOD_S)
            if line := traffic_line(before, self._engine.snapshot, time.monotonic() - began):
                log.info("Engine %d of %s: %s.", os.getpid(), self._label.name, line)

    def _has_news(self, status: HolderStatus) -> bool:
        return (
            status.has_suspects
            or (status.has_choice and status.contents_version < self._cache.contents().version)
            or super()._has_news(status)
        )

    def _report(self, status: HolderStatus) -> ActorStatus:
        snapshot = self._engine.snapshot
        stats = snapshot.stats()
        self._cache.set_metrics(with_hits=self._counts_requests)
        self._metrics.set("rayloom:queued_prompt_tokens", self._queued_tokens, self.deployment)
        for stat, name in _METRIC_OF_STAT.items() if self._counts_requests else ():
            self._metrics.set(name, stats.get(stat, 0))
        self._metrics.set("rayloom:engine_paused_seconds", self._paused_s)
        for part in self._engine.fallbacks:
            self._metrics.set("rayloom:engine_fallbacks", 1, part)
        # One ingress at a time tries its suspects here, so that a death points to one request.
        asking = [key for key, hold in self._holds.items() if hold.status.has_suspects]
        if self._trial_holder not in asking:
            self._trial_holder = next(iter(asking), None)
        # An ingress with one engine wants the contents only to be ready for a second.
        can_wait = not status.has_choice and self._cache.holds_up_a_gpu()
        return replace(
            super()._report(status),
            num_slots=snapshot.max_sequences,
            step_tokens=self._engine.scheduler.limits.max_step_tokens,
            capacity=snapshot.capacity,
            may_try_suspects=status.holder == self._trial_holder,
            contents=None if can_wait else self._cache.contents().since(status.contents_version),
            short_context=self._engine.scheduler.limits.short_context,
            has_pages_to_give=self._cache.has_pages_to_give,
        )

    def _forget(self, receiver: int) -> None:
        self._commands.put([partial(self._engine.abort_destination, receiver)])

    def _sweep(self, before: float) -> None:
        super()._sweep(before)
        self._tries = {version: held for version, held in self._tries.items() if held[1] >= before}
        # Or the journal would grow while no ingress asks.
        self._cache.contents()

    def _post(self, batches: Batches, snapshot: EngineSnapshot) -> None:
        for destination, batch in batches.items():
            if destination != NOWHERE:
                self._mailboxes[destination].put((time.monotonic(), batch))
        # A sequence ends only with a batch, so no snapshot that has timings is missed here.
        metrics = self._metrics
        for timing in snapshot.timings if self._counts_requests else ():
            metrics.observe("vllm:request_queue_time_seconds", timing.queue)
            metrics.observe("vllm:request_prefill_time_seconds", timing.prefill)
            metrics.observe("vllm:request_decode_time_seconds", timing.decode)
            metrics.observe("vllm:request_inference_time_seconds", timing.prefill + timing.decode)

    def _run(self, loop: asyncio.AbstractEventLoop, warm: Future[None]) -> None:
        try:
            self._engine = self._start_engine()
        except BaseException as error:
            warm.set_exception(error)
            return
        warm.set_result(None)
        try:
            while True:
                self._turn(loop)
                self._wait_for_the_pool()
        except BaseException as error:
            log.exception("The engine has failed")
            self._failure = error

    def _wait_for_the_pool(self) -> None:
        while self._is_backed_up:
            began = time.monotonic()
            time.sleep(CATCH_UP_TICK_S)
            self._paused_s += time.monotonic() - began

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        # In a call of its own, no local keeps a request's pixels through the next wait.
        commands = self._commands.get() if self._engine.idle else []
        for _ in range(self._commands.qsize()):
            commands += self._commands.get()
        began, prompt_s = time.monotonic(), self._engine.prompt_s
        self._step_began = began
        for command in (*commands, self._engine.step):
            if batches := command():
                loop.call_soon_threadsafe(self._post, batches, self._engine.snapshot)
        self._step_began = None
        self._count_busy(time.monotonic() - began, self._engine.prompt_s - prompt_s)


class PrefillActor(EngineActor):
    """Its requests come from the other engines, which count them."""

    deployment = "Prefill"
    _counts_requests = False


async def _with_pixels(request: Generate) -> Generate:
    """They are read in place, and stay in the store for as long as the engine has the request."""
    references: list[Any] = [image.tiles for image in request.images]
    pixels = zip(request.images, await asyncio.gather(*references), strict=True)
    return replace(request, images=tuple(replace(image, tiles=tiles) for image, tiles in pixels))


def _start_engine(
    config: EngineReplicaConfig, vision: VisionSpec | None, packed_tokens: bytes, ranks: "Ranks"
) -> "core.Engine":
    # The import is here, so that the replica, which shares this module, never loads torch.
    with collection_paused():
        from engine import core

    return core.Engine.start(config, vision, pickle.loads(zlib.decompress(packed_tokens)), ranks)
