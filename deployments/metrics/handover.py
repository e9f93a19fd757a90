"""The order in which a redeploy's new replicas take over from the old ones.

Serve replaces each deployment by itself. It starts a new ingress beside the old one, but tells an
old engine or pool replica to stop before its successor has started. So a new ingress replica asks
here whether it may take the traffic, and a replica that is to stop asks whether it may drain. Until
then the old ones serve as before. This knows nothing of Ray.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from deployments.log import log

# Each starting replica says so every second, and each ingress replica reports every three.
_FRESH_S = 5.0
# Once a redeploy has found no room, it does not wait as long again for each further replica.
_SHORT_PATIENCE_S = 10.0
# A replica whose process is slow to start looks like one without room. An old ingress replica
# refuses requests while it makes room, so that is never done on a short wait.
_LEAST_INGRESS_PATIENCE_S = 60.0

Verdict = Literal["wait", "take over", "give up"]


class Progress(NamedTuple):
    """What Serve says of a deployment."""

    starting: int = 0
    running: int = 0
    stopping: int = 0
    has_failed: bool = False
    is_updating: bool = False


class IngressState(NamedTuple):
    """What an ingress replica says of itself."""

    # The replicas of one deploy have the same.
    code_version: str | None
    # The time of day since when it takes traffic. 0 until it has been told to take over.
    serving_since: float
    room_timeout_s: float
    # The addresses of the actors that it works with, by their deployment.
    actors: Mapping[str, Collection[int]]
    # For each model, and each version of that, the deployments that it cannot do without.
    needs: Sequence[Sequence[Sequence[str]]]


class OldReplica(NamedTuple):
    deployment: str
    code_version: str | None
    # Its actor's.
    address: int


class Handover:
    def __init__(self, now: float) -> None:
        self._began_at = self._asked_at = now
        # When each replica that Ray has placed was last seen starting, with its deployment.
        self._placed: dict[tuple[str, str], float] = {}
        # Since when each deployment has lacked a replica that nothing is starting.
        self._unplaced_since: dict[str, float] = {}
        # Those that have waited long enough, so that the old replicas must make room.
        self._cramped: set[str] = set()
        self._has_been_cramped = False
        self._leaving: set[int] = set()
        # For each deployment: the code version that has started last, and how many of its replicas
        # have not been set against an old one.
        self._successors: dict[str, tuple[str | None, int]] = {}
        # The old ingress replica that is to end itself, as no new one finds room beside it.
        self.ingress_to_end: int | None = None

    def note_starting(self, now: float, deployment: str, replica: str) -> None:
        self._placed = {key: at for key, at in self._placed.items() if now - at < _FRESH_S}
        self._placed[deployment, replica] = now

    def note_started(self, deployment: str, code_version: str | None) -> None:
        latest, count = self._successors.get(deployment, (None, 0))
        self._successors[deployment] = code_version, count * (latest == code_version) + 1

    def may_take_over(
        self,
        now: float,
        new: IngressState,
        progress: Mapping[str, Progress],
        ingresses: Mapping[int, IngressState],
    ) -> Verdict:
        serving = [one for one in ingresses.values() if one.serving_since]
        if any(one.code_version == new.code_version for one in serving):
            return "take over"
        if not progress:  # Serve says nothing of any deployment while it builds the next app.
            return "wait" if serving else "take over"
        self._look_for_room(now, progress, [*ingresses.values(), new])
        failed = {name for name, one in progress.items() if one.has_failed}
        if any(all(failed.intersection(version) for version in model) for model in new.needs):
            # A ledger that has just started has not heard from the replicas that serve.
            return "give up" if serving else "wait"
        for name in progress.keys() - failed - {"Ingress"}:
            own = set(new.actors.get(name, ()))
            if name in self._cramped:
                # The old ones make room one by one, and the traffic moves at half way.
                old = {address for one in serving for address in one.actors.get(name, ())} - own
                # With an operator's `max_surge_percent`, Serve stops none before a new one runs.
                if len(old) > len(own) + 1 or (old and not (own or progress[name].stopping)):
                    return "wait"
            elif progress[name].starting or name in _lacks_of(new):
                return "wait"
        return "take over"

    def may_drain(
        self,
        now: float,
        old: OldReplica,
        progress: Mapping[str, Progress],
        ingresses: Mapping[int, IngressState],
    ) -> bool:
        """`progress` lacks a deployment that the new config does not have."""
        if now - self._began_at < _FRESH_S or not progress:
            return False
        self._look_for_room(now, progress, list(ingresses.values()))
        deployment, address = old.deployment, old.address
        ingress, own = progress.get("Ingress", Progress()), progress.get(deployment, Progress())
        users = [one for one in ingresses.values() if address in one.actors.get(deployment, ())]
        is_last = any({*one.actors[deployment]} - self._leaving <= {address} for one in users)
        # Serve starts the first new replica one turn of its loop after it has the new app.
        is_about_to_start = ingress.is_updating and not ingress.stopping
        is_switching = bool(ingress.starting or ingress.has_failed or is_about_to_start)
        if is_last and (is_switching or ingress.stopping or own.has_failed):
            self._make_room_for_ingress(now, ingress, ingresses)
            return False
        latest, spare = self._successors.get(deployment, (None, 0))
        # A new ingress replica uses it only if the weights stay, and then one successor is enough.
        if spare and latest != old.code_version and not all(one.serving_since for one in users):
            self._successors[deployment] = latest, spare - 1
        elif users and not self._cramped and (is_switching or own.starting or own.has_failed):
            return False
        self._leaving.add(address)
        return True

    def _look_for_room(
        self, now: float, progress: Mapping[str, Progress], ingresses: Sequence[IngressState]
    ) -> None:
        if now - self._asked_at > 2 * _FRESH_S:  # The last redeploy is over.
            self._unplaced_since, self._has_been_cramped = {}, False
        self._asked_at = now
        awaited = {name for one in ingresses if not one.serving_since for name in _lacks_of(one)}
        self._unplaced_since = {
            name: self._unplaced_since.get(name, now)
            for name, one in progress.items()
            # Serve starts none at all while there are more old ones than it now wants.
            if max(one.starting, name in awaited) > self._count_placed(now, name)
            and not one.has_failed
        }
        patience_s = ingresses[-1].room_timeout_s if ingresses else 0
        if self._has_been_cramped:
            patience_s = min(patience_s, _SHORT_PATIENCE_S)
        cramped = {
            name
            for name, at in self._unplaced_since.items()
            if now - at > max(patience_s, _LEAST_INGRESS_PATIENCE_S * (name == "Ingress"))
        }
        for name in cramped - self._cramped:
            log.warning("A new replica of %s finds no room, so old replicas go first.", name)
        self._cramped = cramped
        self._has_been_cramped |= bool(self._cramped)

    def _make_room_for_ingress(
        self, now: float, ingress: Progress, ingresses: Mapping[int, IngressState]
    ) -> None:
        """Serve would keep the old ones for ever, and they would keep the old engines."""
        is_stuck = ingress.is_updating and not (ingress.stopping or self._count_placed(now))
        if is_stuck and "Ingress" in self._cramped and self.ingress_to_end not in ingresses:
            self.ingress_to_end = next(iter(ingresses))
            del self._unplaced_since["Ingress"]

    def _count_placed(self, now: float, deployment: str = "Ingress") -> int:
        placed = self._placed.items()
        return sum(name == deployment and now - at < _FRESH_S for (name, _), at in placed)


def replaced_for(old: IngressState, ingresses: Iterable[IngressState]) -> set[str]:
    """The deployments that will have no more replicas with the weights that this one knows."""
    return {
        name
        for new in ingresses
        if new.code_version != old.code_version and new.serving_since > old.serving_since > 0
        for name, addresses in old.actors.items()
        if not addresses and new.actors.get(name, True)
    }


def _lacks_of(ingress: IngressState) -> set[str]:
    needed = (name for model in ingress.needs for version in model for name in version)
    return {name for name in needed if not ingress.actors.get(name)}
