"""The wait for a prefix that is elsewhere in the cluster, and the engine's answer to such a wait.

A sequence first asks the engine that its request names, and then the store. What comes goes into
host memory, and is loaded from there like any other prefix. Whatever does not come is computed.
"""

import time
from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from engine.messages import Finish, Generate, SamplingParams
from engine.prefix_hashes import FEW_BLOCKS
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.waits import Outcomes, Wait
from engine.snapshot import Tier

# The destination of a prompt that is computed only for its pages.
NOWHERE = -1
# A fetch is late once it has taken this much longer than computing would. An engine answers between
# its steps, and a step on a CPU can take a second.
_GRACE_S = 3.0
# Between two steps, the hashes of so many tokens are looked up at most.
_TOKENS_PER_POLL = 2**16


class Ask(NamedTuple):
    """To another engine, for the pages that it has of these blocks, past the first `start`."""

    sequence_id: int
    prefix_hashes: list[bytes]
    start: int


class Offer(NamedTuple):
    """The pages that the asker lacks to go on after `end` blocks. They are in host memory."""

    keys: list[bytes]
    end: int
    # Whether the asker's prompt is still being computed there.
    has_more: bool


@dataclass(eq=False, kw_only=True)
class Fetch:
    # The address of an engine, which says what it has. From the store, `keys` are fetched.
    source: int | None
    ask: Ask
    keys: list[bytes] = field(default_factory=list)
    # For a prefill engine to compute first. Such a fetch is never late.
    prompt: Generate | None = None
    patience_s: float
    # Set once nobody waits for it.
    is_over: bool = False


class Cluster(Protocol):
    """What is beyond an engine."""

    @property
    def stored(self) -> Set[bytes]:
        """The keys of the store's pages, as of a moment ago."""

    def fetch(self, fetch: Fetch) -> None:
        """Start it. However it ends, the engine then receives the `Fetch` as a message."""


@dataclass(slots=True, eq=False)
class _Waiters:
    """The samples of one prompt, which wait together."""

    sequences: dict[int, Sequence]
    tiers_left: list[Tier]
    fetch: Fetch | None = None
    began_at: float = 0.0


class Fetches(Wait):
    def __init__(self, kv: KVManager, sequences: dict[int, Sequence], block_size: int) -> None:
        self.cluster: Cluster | None = None
        self._kv, self._sequences, self._block_size = kv, sequences, block_size
        # By the identity of their array of tokens.
        self._waiters: dict[int, _Waiters] = {}
        self._waiters_of: dict[Fetch, _Waiters] = {}
        self._due: deque[_Waiters] = deque()
        self._seconds_per_token = 0.001

    @property
    def is_busy(self) -> bool:
        return bool(self._due)

    def request(self, sequence: Sequence) -> bool:
        if self.cluster is None or sequence.status is not Status.WAITING:
            return False
        if waiters := self._waiters.get(id(sequence.tokens)):
            waiters.sequences[sequence.id] = sequence
            return True
        request, tiers = sequence.request, list[Tier]()
        if request.kv_source is not None:
            tiers.append("engine")
        if self.cluster.stored or request.resumed:
            tiers.append("store")
        if request.prefill_engine is not None:
            tiers.append("prefill")
        if tiers:
            waiters = self._waiters[id(sequence.tokens)] = _Waiters({sequence.id: sequence}, tiers)
            self._due.append(waiters)
        return bool(tiers)

    def finish(self, fetch: Fetch) -> None:
        if waiters := self._waiters_of.pop(fetch, None):
            self._due.append(waiters)

    def poll(self, idle: bool) -> Outcomes:
        outcomes: Outcomes = []
        tokens = 0
        while self._due and tokens < _TOKENS_PER_POLL:
            waiters = self._due.popleft()
            if not (sequences := list(waiters.sequences.values())):
                continue
            tokens += len(sequences[0].tokens)
            if not self._fetch_next(waiters, sequences[0]):
                del self._waiters[id(sequences[0].tokens)]
                outcomes += [(one, Finish.RUNNING) for one in sequences]
        return outcomes

    def release(self, sequence: Sequence) -> None:
        if waiters := self._waiters.get(id(sequence.tokens)):
            waiters.sequences.pop(sequence.id, None)
            if not waiters.sequences:
                del self._waiters[id(sequence.tokens)]
                if waiters.fetch:
                    waiters.fetch.is_over = True
                    self._waiters_of.pop(waiters.fetch, None)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """Short ones would tell the time of a step, and not of a token."""
        if tokens >= 16 * self._block_size:
            self._seconds_per_token += (seconds / tokens - self._seconds_per_token) / 4

    def offer(self, ask: Ask) -> Offer:
        """It holds once the moves so far are over."""
        kv, hashes = self._kv, ask.prefix_hashes
        end = max(kv.reach(hashes), ask.start)
        had = set(kv.keys(hashes[: ask.start]))
        kv.moves.save(keys := [key for key in kv.keys(hashes[:end]) if key not in had])
        own = self._sequences.get(ask.sequence_id)
        is_computing = own is not None and own.request.destination == NOWHERE
        return Offer(keys, end, is_computing and end < len(hashes))

    def _fetch_next(self, waiters: _Waiters, sequence: Sequence) -> bool:
        """Returns whether there was a tier left that is worth a fetch."""
        assert self.cluster is not None
        kv, hashes, stored = self._kv, self._kv.usable_hashes(sequence), self.cluster.stored
        start = kv.reach(hashes)
        if last := waiters.fetch:
            tier, gained = waiters.tiers_left.pop(0), max(start - last.ask.start, 0)
            sequence.note_load(tier, gained * self._block_size, waiters.began_at)
        while waiters.tiers_left:
            tier, end = waiters.tiers_left[0], len(hashes)
            if tier == "store":
                end = kv.reach(hashes, lambda key: key in stored or kv.moves.has(key))
            if end - start >= (1 if sequence.has_output else FEW_BLOCKS):
                ask = Ask(sequence.id, hashes[:end], start)
                waiters.fetch, waiters.began_at = self._fetch(tier, sequence, ask), time.monotonic()
                self._waiters_of[waiters.fetch] = waiters
                self.cluster.fetch(waiters.fetch)
                return True
            del waiters.tiers_left[0]
        return False

    def _fetch(self, tier: Tier, sequence: Sequence, ask: Ask) -> Fetch:
        tokens, request = (len(ask.prefix_hashes) - ask.start) * self._block_size, sequence.request
        fetch = Fetch(
            source=request.kv_source,
            ask=ask,
            patience_s=_GRACE_S + tokens * self._seconds_per_token,
        )
        if tier == "store":
            keys = self._kv.keys(ask.prefix_hashes)
            fetch.source, fetch.keys = None, [key for key in keys if not self._kv.moves.has(key)]
        elif tier == "prefill":
            fetch.source, fetch.prompt = request.prefill_engine, _prompt_alone(sequence)
        return fetch


def _prompt_alone(sequence: Sequence) -> Generate:
    return replace(
        sequence.request,
        first_id=sequence.id,
        n=1,
        prompt=sequence.tokens,
        sampling=SamplingParams(max_tokens=1, temperature=0),
        destination=NOWHERE,
        outputs=None,
        search=None,
        kv_source=None,
        prefill_engine=None,
    )
