"""Which engine gets a request: the one where its first token would come soonest.

Times are reckoned in the tokens of a prompt that could be computed meanwhile.
"""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Generic, NamedTuple, Protocol, TypeVar

from deployments.transport.contents import Changes
from engine.prefix_hashes import FEW_BLOCKS

# A token that is computed again also delays the requests that come after it.
_COMPUTED_TOKEN, _FETCHED_TOKEN = 8, 0.25
# A queue of so many tokens is gone in a step or two, so it counts for this little.
_SHORT_QUEUE, _SHORT_QUEUE_TOKEN = 2048, 1 / 16
# Each sequence makes an engine's steps longer, and an adapter must be read from its file.
_SEQUENCE, _ADAPTER_LOAD = 4, 512
# A sequence counts for this much more if it finds no slot, or if its engine has far more than the
# least busy one. So a popular prefix spreads before its first engine is full.
_EXCESS_SEQUENCE = 320
_TOLERATED_RATIO, _TOLERATED_EXTRA = 1.25, 4
# An engine is taken to have a prompt that was sent to it, for at least so long.
_EXPECTED_S = 2.0


class KnownContents:
    """An ingress replica's copy of an engine's prefix hashes, and of its adapters' digests."""

    def __init__(self) -> None:
        self.version = 0
        self._held: set[bytes] = set()
        self._expected: tuple[set[bytes], set[bytes]] = set(), set()
        self._turned_at = time.monotonic()

    def update(self, changes: Changes) -> None:
        changes.apply_to(self._held)
        self.version = changes.version
        if (now := time.monotonic()) - self._turned_at > _EXPECTED_S:
            self._expected, self._turned_at = (set(), self._expected[0]), now

    def expect(self, hashes: Sequence[bytes]) -> None:
        self._expected[0].update(hashes)

    def longest(self, hashes: Sequence[bytes]) -> int:
        """It looks from the end, since a window or a state needs no page of the start."""
        counts = range(len(hashes), 0, -1)
        return max(
            next(compress(counts, map(known.__contains__, reversed(hashes))), 0) if known else 0
            for known in (self._held, *self._expected)
        )


class Candidate(Protocol):
    contents: KnownContents
    num_slots: int

    @property
    def load(self) -> int: ...

    @property
    def queued_tokens(self) -> int: ...


_Candidate = TypeVar("_Candidate", bound=Candidate)


class Needs(NamedTuple):
    """What an engine may have of a request already."""

    prefix_hashes: Sequence[bytes] = ()
    block_size: int = 0
    # The digest of its adapter, if it has one.
    adapters: Sequence[bytes] = ()


class Route(NamedTuple, Generic[_Candidate]):
    engine: _Candidate
    # Another engine, from which it is to fetch more of the prefix.
    source: _Candidate | None
    cached_tokens: int


def choose(
    candidates: Sequence[_Candidate], needs: Needs, sources: Sequence[_Candidate] = ()
) -> Route[_Candidate]:
    """Ties go to the earlier candidate. Any of them can fetch from the `sources`."""
    hashes, size = needs.prefix_hashes, needs.block_size
    held = {id(one): one.contents.longest(hashes) for one in (*candidates, *sources) if hashes}
    richest = max(sources, key=lambda one: held.get(id(one), 0), default=None)
    most = held.get(id(richest), 0)
    tolerated = min(one.load for one in candidates) * _TOLERATED_RATIO + _TOLERATED_EXTRA

    def with_time(engine: _Candidate) -> tuple[float, Route[_Candidate]]:
        own = held.get(id(engine), 0)
        cached, source = (most, richest) if most - own >= FEW_BLOCKS else (own, None)
        excess = max(engine.load - min(tolerated, (engine.num_slots or tolerated) - 1), 0)
        work = _COMPUTED_TOKEN * (len(hashes) - cached) + _FETCHED_TOKEN * (cached - own)
        queued = engine.queued_tokens
        wait = max(queued - _SHORT_QUEUE, 0) + _SHORT_QUEUE_TOKEN * min(queued, _SHORT_QUEUE)
        wait += _SEQUENCE * engine.load + _EXCESS_SEQUENCE * excess
        if needs.adapters and not engine.contents.longest(needs.adapters):
            wait += _ADAPTER_LOAD
        return work * size + wait, Route(engine, source, cached * size)

    return min(map(with_time, candidates), key=lambda pair: pair[0])[1]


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
