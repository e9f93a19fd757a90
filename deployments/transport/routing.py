"""Which engine gets a request: the one where its first token would come soonest.

Times are reckoned in the tokens of a prompt that could be computed meanwhile.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from deployments.transport.contents import Holdings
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


class Candidate(Protocol):
    # What stands for it in `Holdings`.
    bit: int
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
    candidates: Sequence[_Candidate],
    needs: Needs,
    holdings: Holdings,
    sources: Sequence[_Candidate] = (),
) -> Route[_Candidate]:
    """Ties go to the earlier candidate. Any of them can fetch from the `sources`."""
    hashes, size = needs.prefix_hashes, needs.block_size
    held, has_adapter = holdings.longest(hashes), holdings.longest(needs.adapters)
    richest = max(sources, key=lambda one: held.get(one.bit, 0), default=None)
    most = held.get(richest.bit, 0) if richest else 0
    loads = [one.load for one in candidates]
    tolerated = min(loads) * _TOLERATED_RATIO + _TOLERATED_EXTRA

    def cached_blocks(own: int) -> int:
        return most if most - own >= FEW_BLOCKS else own

    def time_at(engine: _Candidate, load: int) -> float:
        cached = cached_blocks(own := held.get(engine.bit, 0))
        excess = max(load - min(tolerated, (engine.num_slots or tolerated) - 1), 0)
        work = _COMPUTED_TOKEN * (len(hashes) - cached) + _FETCHED_TOKEN * (cached - own)
        queued = engine.queued_tokens
        wait = max(queued - _SHORT_QUEUE, 0) + _SHORT_QUEUE_TOKEN * min(queued, _SHORT_QUEUE)
        wait += _SEQUENCE * load + _EXCESS_SEQUENCE * excess
        if needs.adapters and engine.bit not in has_adapter:
            wait += _ADAPTER_LOAD
        return work * size + wait

    times = list(map(time_at, candidates, loads))
    chosen = candidates[times.index(min(times))]
    cached = cached_blocks(own := held.get(chosen.bit, 0))
    return Route(chosen, richest if cached > own else None, cached * size)


class Backlog(Counter[int]):
    """How many requests there are with each number of unfinished sequences."""

    @property
    def sequences(self) -> int:
        return sum(size * count for size, count in self.items())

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
