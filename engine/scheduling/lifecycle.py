"""Where each sequence is, and all that it takes or gives back when its status changes.

Nothing else changes a status. When to do so is for `scheduler.py` and `results.py` to decide.
"""

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import dropwhile
from types import MappingProxyType

import numpy as np

from engine.config import SchedulingPolicy
from engine.constraints.states import Grammars
from engine.messages import Batches, Finish, Generate, TokenBatch
from engine.scheduling.adapters import AdapterSlots, LoadAdapter
from engine.scheduling.constraints import Constraints
from engine.scheduling.fetches import Fetches
from engine.scheduling.kv.manager import KVManager, Prefix
from engine.scheduling.queue import Queue
from engine.scheduling.searches import BeamBudget, SearchTable, longest_search
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.slots import SlotTable
from engine.scheduling.speculation.speculator import Speculator
from engine.scheduling.teams import Teams
from engine.scheduling.waits import Outcomes, Wait
from engine.snapshot import EngineCapacity, EngineSnapshot, PrefixLoad, Timing
from engine.step.limits import Capacity

_MOST_UNREAD = 4096


@dataclass(kw_only=True)
class Counters:
    steps: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    prefilled_tokens: int = 0
    encoded_image_tiles: int = 0
    generated_tokens: int = 0
    embedded_inputs: int = 0
    preemptions: int = 0


class Lifecycle:
    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        grammars: Grammars,
        load_adapter: LoadAdapter | None,
        policy: SchedulingPolicy,
    ) -> None:
        self.capacity = capacity
        self.limits = limits = capacity.limits
        self.kv = KVManager(capacity, prefix_caching)
        # Every sequence that has not finished, by id. Its status says where else it is.
        self.sequences: dict[int, Sequence] = {}
        self.teams = Teams(limits.max_sequences)
        self.waiting = Queue(policy, self.teams)
        self.running = SlotTable(limits)
        # The prefills that have begun and are unfinished. Each has passed those before it.
        self.prefilling: list[Sequence] = []
        self.searches = SearchTable(limits, self.kv, grammars)
        self.speculator = None
        if speculation := capacity.speculation:
            self.speculator = Speculator(speculation, self.running, self.kv, prefix_caching)

        self.fetches = Fetches(self.kv, self.sequences, limits.block_size)
        self.constraints = Constraints(grammars, self.sequences, self.running)
        self.adapters = AdapterSlots(limits.max_adapters, load_adapter)
        self.beam_budget = BeamBudget(limits, self.waiting)
        # A sequence goes through these in order, so it holds no beams while its grammar compiles.
        self.waits: list[Wait] = [self.fetches, self.constraints, self.adapters, self.beam_budget]

        self.counters = Counters()
        # These three are for the metrics, which another thread reads.
        self.hits_by_tier: Counter[str] = Counter()
        self.loads: deque[PrefixLoad] = deque(maxlen=_MOST_UNREAD)
        self.recomputed: deque[tuple[str, int]] = deque(maxlen=_MOST_UNREAD)
        self.unfinished_by_owner: Counter[int] = Counter()
        self._num_requested_beams = 0
        self._timings: list[Timing] = []
        self._offered = EngineCapacity(
            limits.max_model_len, limits.max_beams, capacity.num_whole_blocks
        )

    def add(self, request: Generate) -> Batches:
        # It would stay at the head of the queue for ever, and hold up all behind it.
        if not self._can_ever_run(request):
            return request.dropped()
        # A constraint is compiled once for all the samples.
        grammars = self.constraints.grammars.begin(request) if request.is_masked else {}
        team = self.teams.account_of(request.team if self.waiting.policy == "fair" else None)
        for sample, output in request.samples().items():
            tokens = request.prompt
            if known := self.searches.opening_tokens(request) if request.search else output:
                tokens = np.append(tokens, np.array(known, np.int32))
            sequence = Sequence(
                id=request.first_id + sample, request=request, team=team, tokens=tokens
            )
            sequence.arrived_at -= request.waited_s
            sequence.priority = request.priority if self.waiting.policy == "priority" else 0
            sequence.is_long = self.limits.is_long(len(tokens))
            sequence.grammar = grammars.get(sequence.id)
            self.sequences[sequence.id] = sequence
            if request.owner not in self.unfinished_by_owner:
                self.teams.count_owner(team, 1)
            self.unfinished_by_owner[request.owner] += 1
            self._num_requested_beams += request.width
            # One that began on another engine has waited its turn, and its client is mid-stream.
            self._enqueue(sequence, first=request.resumed)
        return {}

    def settle(self, outcomes: Outcomes) -> Batches:
        """Let sequences go on from a wait, or end them without a token and tell the pool why."""
        ended: dict[int, dict[int, Finish]] = defaultdict(dict)
        for sequence, why in outcomes:
            if why is Finish.RUNNING:
                self._request_needs(sequence, sequence.needs[1:])
            elif sequence.status is not Status.FINISHED:
                self.finish(sequence)
                if not sequence.request.is_embedding:
                    ended[sequence.request.destination][sequence.id] = why
        return {to: TokenBatch.aborted([*whys], [*whys.values()]) for to, whys in ended.items()}

    def admit(self, sequence: Sequence, prefix: Prefix) -> None:
        """Give a sequence a slot, and blocks for all its tokens."""
        hits = self._count_hits(sequence, prefix.num_tokens) if self.kv.capacity else 0
        if sequence.has_output:
            cause = "moved" if sequence.status is Status.WAITING else "preempted"
            self.recomputed.append((cause, len(sequence.tokens) - prefix.num_tokens))
        elif sequence.status is Status.WAITING:
            sequence.num_cached_tokens = hits
        self.teams.charge(sequence.team, len(sequence.tokens) - prefix.num_tokens)
        self._occupy(sequence, prefix.num_tokens)
        self.kv.allocate(sequence, prefix)

    def admit_fork(self, sequence: Sequence, parent: Sequence) -> None:
        """Give a slot to another sample of a prefilled prompt. The caller forks the blocks."""
        self._occupy(sequence, len(parent.tokens))
        sequence.prefix_hashes = parent.prefix_hashes.copy()

    def end_prefill(self, sequence: Sequence) -> None:
        self.prefilling.remove(sequence)
        if sequence.decodes:
            sequence.status = Status.DECODING
            self.running.can_decode[sequence.slot] = True
        elif sequence.request.search:
            sequence.status = Status.SEARCHING
            self.searches.branch_out(sequence)
        else:
            sequence.status = Status.PREFILLED

    def vacate(self, sequence: Sequence) -> None:
        """Free a sequence's slot and its blocks."""
        num_computed = int(self.running.num_computed[sequence.slot])
        self.running.vacate(sequence)
        self.kv.free(sequence, min(num_computed, len(sequence.tokens)))
        if self.speculator:
            self.speculator.forget(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """It gives up its slot and its blocks, and goes back to the head of the queue."""
        self._withdraw(sequence)
        self.beam_budget.release(sequence)
        if not sequence.is_queued:
            sequence.status = Status.PREEMPTED
            self.counters.preemptions += 1
            self.kv.moves.note_reuse()
        self._enqueue(sequence, first=True)

    def finish(self, sequence: Sequence) -> None:
        """The one way out, which frees all that a sequence holds."""
        self._withdraw(sequence)
        for wait in self.waits:
            wait.release(sequence)
        sequence.status = Status.FINISHED
        del self.sequences[sequence.id]
        self.unfinished_by_owner[sequence.owner] -= 1
        if not self.unfinished_by_owner[sequence.owner]:
            del self.unfinished_by_owner[sequence.owner]
            self.teams.count_owner(sequence.team, -1)
        self._num_requested_beams -= sequence.request.width
        if sequence.has_first_token:
            self._timings.append(sequence.timing())

    def take_snapshot(self) -> EngineSnapshot:
        """Reads only running totals, so its cost does not grow with the number of sequences."""
        timings, self._timings = tuple(self._timings), []
        of_speculation = vars(self.speculator.counters) if self.speculator else {}
        return EngineSnapshot(
            num_running=len(self.sequences) - len(self.waiting),
            num_waiting=len(self.waiting),
            max_sequences=self.limits.max_sequences,
            capacity=self._offered,
            kv_blocks_used=-(-self.kv.num_used // (len(self.limits.windows) or 1)),
            demand=self._demand(),
            counters=MappingProxyType(vars(self.counters) | of_speculation),
            timings=timings,
        )

    def _count_hits(self, sequence: Sequence, num_tokens: int) -> int:
        """Returns how many were cached, which those that a prefill engine has computed were not."""
        loads, sequence.loads = sequence.loads, []
        self.loads += loads
        hits, left = Counter[str](), num_tokens
        for tier, tokens, _ in loads:
            # What came from further away has passed through host memory too.
            own = min(tokens - hits.total() * (tier == "host"), left)
            hits[tier] += max(own, 0)
            left = num_tokens - hits.total()
        hits["device"] = left
        self.hits_by_tier.update(hits)
        self.counters.prefix_cache_queries += len(sequence.tokens)
        self.counters.prefix_cache_hits += num_tokens - hits["prefill"]
        return num_tokens - hits["prefill"]

    def _demand(self) -> float:
        limits, kv, waiting = self.limits, self.kv, self.waiting
        if not kv.capacity:
            # Without a cache nothing stays after its step, so the work is measured in steps. One
            # request can queue a great many, which no second engine could take over.
            queued = (
                len(waiting) / limits.max_sequences,
                waiting.num_tokens / limits.max_step_tokens,
            )
            is_busy = len(self.sequences) > len(waiting)
            return min(is_busy + max(queued), len(self.unfinished_by_owner))
        blocks_wanted = kv.num_used + len(limits.windows) * limits.blocks_for(waiting.num_tokens)
        return max(
            len(self.sequences) / limits.max_sequences,
            self._num_requested_beams / max(limits.max_beams, 1),
            blocks_wanted / kv.capacity,
        )

    def _can_ever_run(self, request: Generate) -> bool:
        """The ingress checks this too, but an engine with a smaller cache may have joined since."""
        limits, prompt, output = self.limits, len(request.prompt), request.sampling.max_tokens
        # The last token is never fed to the model, so it needs no KV.
        fits_the_cache = limits.blocks_in_all_groups(prompt + output - 1) <= self.kv.capacity
        if prompt + output > limits.max_model_len or not fits_the_cache:
            return False
        if width := request.width:
            longest = longest_search(prompt, width, self._offered.kv_blocks, limits.block_size)
            if width > limits.max_beams or output > longest:
                return False
        return bool(limits.max_adapters or not request.adapter)

    def _enqueue(self, sequence: Sequence, first: bool) -> None:
        self.waiting.add(sequence, first)
        self._request_needs(sequence, self.waits)

    def _request_needs(self, sequence: Sequence, waits: list[Wait]) -> None:
        needs = dropwhile(lambda wait: not wait.request(sequence), waits)
        self.waiting.set_needs(sequence, list(needs))

    def _occupy(self, sequence: Sequence, num_computed: int) -> None:
        self.waiting.remove(sequence)
        if sequence.status is Status.WAITING:
            sequence.admitted_at = time.monotonic()
        sequence.status = Status.PREFILLING
        self.prefilling.append(sequence)
        self.running.occupy(sequence, num_computed)

    def _withdraw(self, sequence: Sequence) -> None:
        """Take a sequence from wherever its status says that it is."""
        if sequence.is_queued:
            self.waiting.remove(sequence)
        elif sequence.status is not Status.PREFILLED:
            self.searches.stop(sequence)
            if sequence.status is Status.PREFILLING:
                self.prefilling.remove(sequence)
            self.vacate(sequence)
