"""The one actor that hears from a whole app, and outlives its replicas.

It adds up their metrics, so that no total falls when one ends. It adds up their demand for the
autoscaler, logs each decision and each loss once, and keeps what the status page shows. If it
dies, an empty one takes its place. No request passes through it.
"""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayError

from deployments import preload
from deployments.log import log
from deployments.metrics.catalogue import MetricsSnapshot, ModelKey
from deployments.metrics.demand import Demand, total
from deployments.metrics.handover import (
    Handover,
    IngressState,
    OldReplica,
    Progress,
    Verdict,
    replaced_for,
)
from deployments.metrics.overview import Event, History, OpenRequestRow, Overview, Replica
from deployments.metrics.shortfalls import Shortfalls
from deployments.metrics.turns import Turns
from deployments.metrics.usage import OwnUsage, SharedUsage, UsageBook

# A source that has been silent for this long no longer counts in gauges and in demand.
_FRESH_S = 5.0
# After this long it is taken for gone, and only its share of the totals is kept.
_GONE_S = 3600.0
ABANDONED_S = 600.0
# A failed start is news for so long.
_FAILURE_S = 2.5
_SHORTFALL_PERIOD_S = 15.0
_LOSSES_KEPT, _EVENTS_KEPT = 1024, 100
# Serve is asked so often at most which replicas are starting, and only while a page is open.
_STARTING_PERIOD_S = 4.0
# An engine counts its busy time by whole steps, so the load in one report may be far off.
_LOADS_AVERAGED = 5


class Loss(NamedTuple):
    """A replica has ended without being removed."""

    address: int
    deployment: str
    cause: Literal["died", "froze", "failed"]
    detail: str


class ShareOrder(NamedTuple):
    """An admin's shares for the versions of a model. `api/shares.py` says when they hold."""

    given_at: float
    # The weights and the share of each version, in the config that it was given under.
    config: dict[str, tuple[str, float | None]]
    shares: dict[str, float]

    def unless_older_than(self, other: "ShareOrder | None") -> "ShareOrder":
        return other if other and other.given_at > self.given_at else self


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    # By the address of their source.
    snapshots: dict[int, MetricsSnapshot]
    wants_totals: bool = False
    # The rest is an ingress replica's alone. Its last report has no demands.
    address: int = 0
    actor: Any = None
    demands: dict[str, Demand] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    state: IngressState | None = None
    share_orders: dict[str, ShareOrder] = field(default_factory=dict)
    usage: OwnUsage | None = None
    oldest_requests: list[OpenRequestRow] = field(default_factory=list)


class Trouble(NamedTuple):
    """Why a deployment lacks a replica."""

    cause: str
    # When a replica last failed to start, on the ledger's clock. None if one is only late.
    failed_at: float | None


class Answer(NamedTuple):
    totals: dict[ModelKey, float]
    troubles: dict[str, Trouble]
    has_ingress: bool
    usage: SharedUsage | None = None
    share_orders: Mapping[str, ShareOrder] = {}
    # Whether the ingress replica is to end, to make room for its successor.
    must_end: bool = False
    # The deployments that it waits for in vain, as a redeploy has given them other weights.
    replaced: Collection[str] = ()


class Abandonment:
    """Ends a detached actor that nobody needs, as nothing else does when the app is deleted."""

    _end: asyncio.TimerHandle | None = None

    def put_off(self) -> None:
        if self._end is not None:
            self._end.cancel()
        self._end = asyncio.get_running_loop().call_later(ABANDONED_S, _end_this_actor)


def _end_this_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)


def find_ledger(app_name: str) -> Any:
    # It outlives an upgrade, so a change to what it is sent needs a new namespace.
    return find_on_head(Ledger, app_name, "rayloom-ledger-3", app_name)


def find_on_head(actor_class: type, name: str, namespace: str, *arguments: object) -> Any:
    """The detached actor of this name, which is started if there is none."""
    remote_class: Any = ray.remote(actor_class)
    return remote_class.options(
        name=name,
        namespace=namespace,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        # On a worker it would die with the node, or keep the node from being given back.
        resources={"node:__internal_head__": 0.001},
        enable_task_events=False,
        runtime_env=preload.runtime_env("ray"),
    ).remote(*arguments)


class Ledger:
    def __init__(self, app_name: str) -> None:
        self._latest: dict[int, tuple[float, MetricsSnapshot]] = {}
        # The counts of sources that are gone, and its own.
        self._counts: Counter[ModelKey] = Counter()
        self._ingresses: dict[int, tuple[float, Report]] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._has_reported: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._model_of: dict[str, str | None] = {}
        self._lost: deque[int] = deque(maxlen=_LOSSES_KEPT)
        self._failures: dict[str, Trouble] = {}
        self._shortfalls = Shortfalls(app_name)
        self._turns, self._usage = Turns(), UsageBook()
        self._started_at, self._since = time.monotonic(), time.time()
        self._history = History()
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        # The deployment of each replica that is at work, by its address.
        self._members: dict[int, str] = {}
        self._recent_loads: dict[int, deque[float]] = {}
        self._starting: dict[str, int] = {}
        self._is_watched = asyncio.Event()
        self._handover = Handover(time.monotonic())
        self._share_orders: dict[str, ShareOrder] = {}
        self._abandonment = Abandonment()
        self._abandonment.put_off()
        self._watchers.add(asyncio.create_task(self._check_shortfalls_forever()))
        self._watchers.add(asyncio.create_task(self._count_starting_while_watched()))

    async def record(self, report: Report) -> Answer:
        now = time.monotonic()
        for source, snapshot in report.snapshots.items():
            if source not in self._latest or snapshot.taken_at > self._latest[source][1].taken_at:
                self._latest[source] = now, snapshot
        for source in [key for key, (heard, _) in self._latest.items() if now - heard > _GONE_S]:
            self._counts.update(self._latest.pop(source)[1].counts)
            self._members.pop(source, None)
            self._recent_loads.pop(source, None)
        self._hear_ingress(report, now)
        self._abandonment.put_off()
        # A new ledger hears of all that was counted before it, which would look like a burst.
        if now - self._started_at > _FRESH_S and self._history.is_due(now):
            self._history.add(now, self._totals(now))
        totals = self._totals(now) if report.wants_totals else {}
        others = [one.usage for one in self._fresh_reports() if one is not report and one.usage]
        usage = self._usage.trade(report.usage, others) if report.usage else None
        replaced = replaced_for(report.state, self._states().values()) if report.state else ()
        must_end = report.address == self._handover.ingress_to_end
        return Answer(
            totals,
            self._troubles(),
            bool(self._ingresses),
            usage,
            self._share_orders,
            must_end,
            replaced,
        )

    async def overview(self) -> Overview:
        now, reports = time.monotonic(), self._fresh_reports()
        totals = self._totals(now)
        self._is_watched.set()
        return Overview(
            at=time.time(),
            since=self._since,
            totals=totals,
            last_minute=self._history.last_minute(now, totals),
            points={model: list(points) for model, points in self._history.points.items()},
            replicas=[self._replica(*one, now) for one in self._replicas_in_use().items()],
            starting=self._starting,
            troubles={name: trouble.cause for name, trouble in self._troubles().items()},
            events=list(self._events),
            model_of=self._model_of,
            oldest_requests=[row for report in reports for row in report.oldest_requests],
            open_by_key=sum(
                (Counter(one.usage.open_requests) for one in reports if one.usage), Counter()
            ),
        )

    async def next_demand(self, deployment: str) -> Demand | None:
        """Waits until an ingress replica has reported it. None if none does."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FRESH_S):
                await self._has_reported[deployment].wait()
        self._has_reported[deployment].clear()
        now, reports = time.monotonic(), self._fresh_reports()
        demands = [one.demands[deployment] for one in reports if deployment in one.demands]
        if not demands:
            return None
        demand = replace(total(demands), has_failed=self._has_failed(deployment))
        return replace(demand, must_yield=self._turns.must_yield(now, deployment, demand))

    async def note_decision(self, deployment: str, cause: str, line: str) -> None:
        log.info("%s", line)
        self._count("rayloom:scaling_decisions", deployment, cause)
        self._note_event(deployment, "scaled", f"{line} The cause: {cause}.")
        self._shortfalls.expect_a_start(deployment)
        if cause == "idle":  # A replica that was starting has been called off.
            self._turns.placed.discard(deployment)

    async def note_placed(self, deployment: str) -> None:
        self._turns.placed.add(deployment)

    async def trade_orders(self, orders: dict[str, ShareOrder]) -> dict[str, ShareOrder]:
        """Waits a little for each ingress replica to report that it has these, or newer ones."""
        self._keep_newest(orders)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FRESH_S):
                while any(  # noqa: ASYNC110
                    report.share_orders.get(name, (0,))[0] < order.given_at
                    for report in self._fresh_reports()
                    for name, order in orders.items()
                    if report.state and report.state.serving_since
                ):
                    await asyncio.sleep(0.05)
        return self._share_orders

    def _keep_newest(self, orders: Mapping[str, ShareOrder]) -> None:
        for name, order in orders.items():
            self._share_orders[name] = order.unless_older_than(self._share_orders.get(name))

    async def note_starting(self, deployment: str, replica: str) -> None:
        self._handover.note_starting(time.monotonic(), deployment, replica)

    async def note_started(self, deployment: str, code_version: str | None) -> None:
        self._handover.note_started(deployment, code_version)

    async def may_take_over(self, new: IngressState, progress: dict[str, Progress]) -> Verdict:
        return self._handover.may_take_over(time.monotonic(), new, progress, self._states())

    async def may_drain(self, old: OldReplica, progress: dict[str, Progress]) -> bool:
        return self._handover.may_drain(time.monotonic(), old, progress, self._states())

    def _states(self) -> dict[int, IngressState]:
        return {address: one.state for address, (_, one) in self._ingresses.items() if one.state}

    async def note_failed_start(self, deployment: str, cause: str) -> None:
        """The replica has logged it."""
        self._failures[deployment] = Trouble(cause, time.monotonic())
        self._count("rayloom:restarts", deployment, "failed_start")
        self._note_event(deployment, "failed_start", cause)

    def _troubles(self) -> dict[str, Trouble]:
        troubles = {name: Trouble(cause, None) for name, cause in self._shortfalls.causes.items()}
        self._failures = {
            name: failure
            for name, failure in self._failures.items()
            if name in troubles or self._has_failed(name)
        }
        return troubles | self._failures

    def _fresh_reports(self) -> list[Report]:
        now = time.monotonic()
        return [report for heard, report in self._ingresses.values() if now - heard < _FRESH_S]

    def _has_failed(self, deployment: str) -> bool:
        failed_at = self._failures.get(deployment, Trouble("", None)).failed_at
        return failed_at is not None and time.monotonic() - failed_at < _FAILURE_S

    def _hear_ingress(self, report: Report, now: float) -> None:
        if not report.demands:
            self._ingresses.pop(report.address, None)
        else:
            if report.address not in self._ingresses:
                self._watchers.add(watcher := asyncio.create_task(self._watch(report)))
                watcher.add_done_callback(self._watchers.discard)
            self._ingresses[report.address] = now, report
        for deployment, demand in report.demands.items():
            self._model_of[deployment] = demand.model
            self._has_reported[deployment].set()
        self._keep_newest(report.share_orders)
        for loss in report.losses:
            self._note_loss(loss)
        self._follow_members(report)

    def _follow_members(self, report: Report) -> None:
        """Notes the loads, and each replica that has begun to take work or to drain."""
        for deployment, demand in report.demands.items():
            for address in demand.loads.keys() & self._latest.keys():
                loads = self._recent_loads.setdefault(address, deque(maxlen=_LOADS_AVERAGED))
                loads.append(demand.loads[address])
            for address in (demand.loads.keys() & report.snapshots.keys()) - self._members.keys():
                if address not in self._lost and not _is_draining(self._latest[address][1]):
                    self._members[address] = deployment
                    self._note_event(deployment, "ready", self._process(address))
        for address in report.snapshots.keys() & self._members.keys():
            if _is_draining(self._latest[address][1]):
                self._note_event(self._members.pop(address), "removed", self._process(address))

    def _replicas_in_use(self) -> dict[int, str]:
        """The deployment of each replica that some ingress replica works with."""
        newest = max((heard for heard, _ in self._ingresses.values()), default=0)
        return {
            address: deployment
            for heard, report in self._ingresses.values()
            for deployment, demand in report.demands.items()
            # What a silent one last said of the others is out of date.
            if deployment == "Ingress" or newest - heard < _FRESH_S
            for address in demand.loads
            if address in self._recent_loads and address not in self._lost
        }

    def _replica(self, address: int, deployment: str, now: float) -> Replica:
        heard, snapshot = self._latest[address]
        state = "draining" if _is_draining(snapshot) else "ready"
        return Replica(
            deployment=deployment,
            process=snapshot.process,
            state="silent" if now - heard > _FRESH_S else state,
            load=fmean(self._recent_loads[address]),
            levels={key: value for (_, key), value in snapshot.levels.items()},
        )

    def _process(self, address: int) -> str:
        return f"Process {self._latest[address][1].process}." if address in self._latest else ""

    def _note_event(self, deployment: str, kind: str, detail: str) -> None:
        self._events.append(Event(time.time(), deployment, kind, detail))

    async def _watch(self, ingress: Report) -> None:
        """One that is silent may only be busy, so Ray is asked whether it has died."""
        while last := self._ingresses.get(ingress.address):
            try:
                if time.monotonic() - last[0] > _FRESH_S:
                    await ingress.actor.__ray_ready__.remote()
            except ActorDiedError as error:
                del self._ingresses[ingress.address]
                self._note_loss(Loss(ingress.address, "Ingress", "died", why_dead(error)))
            except RayError:
                pass
            await asyncio.sleep(_FRESH_S / 2)

    def _note_loss(self, loss: Loss) -> None:
        """Each ingress replica tells of it."""
        if loss.address not in self._lost:
            self._lost.append(loss.address)
            self._members.pop(loss.address, None)
            line = "A replica of %s %s, and Serve is to replace it: %s"
            log.warning(line, loss.deployment, loss.cause, loss.detail)
            self._count("rayloom:restarts", loss.deployment, loss.cause)
            detail = f"{self._process(loss.address)} {loss.detail}".strip()
            self._note_event(loss.deployment, loss.cause, detail)

    async def _check_shortfalls_forever(self) -> None:
        while True:
            await asyncio.sleep(_SHORTFALL_PERIOD_S)
            before = self._shortfalls.causes
            await asyncio.to_thread(self._shortfalls.check)
            for name, cause in self._shortfalls.causes.items() - before.items():
                log.warning("%s is short of replicas. %s", name, cause)
                self._note_event(name, "short", cause)

    async def _count_starting_while_watched(self) -> None:
        while await self._is_watched.wait():
            self._is_watched.clear()
            self._starting = await asyncio.to_thread(self._shortfalls.count_starting)
            await asyncio.sleep(_STARTING_PERIOD_S)
            if not self._is_watched.is_set():
                self._starting = {}

    def _key(self, name: str, deployment: str, *labels: str) -> ModelKey:
        role = deployment.partition("-")[0]
        return self._model_of.get(deployment), (name, ",".join((role, *labels)))

    def _count(self, name: str, deployment: str, cause: str) -> None:
        self._counts[self._key(name, deployment, cause)] += 1

    def _totals(self, now: float) -> dict[ModelKey, float]:
        totals = self._counts.copy()
        totals.update(
            self._key("rayloom:short_of_replicas", one) for one in self._shortfalls.causes
        )
        for heard, snapshot in self._latest.values():
            totals.update(snapshot.counts)
            if now - heard < _FRESH_S:
                totals.update(snapshot.levels)
        return dict(totals)


def _is_draining(snapshot: MetricsSnapshot) -> bool:
    levels = snapshot.levels.items()
    return any(name == "rayloom:replicas" and not value for (_, (name, _)), value in levels)


def why_dead(error: BaseException) -> str:
    """Ray's message has a table of the actor's ids before the cause, and advice after it."""
    cause = str(error).strip().rpartition("\n")[2].rpartition("Worker exit detail: ")[2]
    return cause.partition(" Some common causes")[0].partition(" There are some potential")[0]
