"""A sequence, and the stages of its life."""

import sys
import time
from dataclasses import dataclass, field
from enum import Enum, auto

from engine.constraints.states import GrammarState
from engine.messages import Generate, TokenIds
from engine.scheduling.teams import TeamAccount
from engine.scheduling.waits import Wait
from engine.snapshot import PrefixLoad, Tier, Timing
from engine.step.result import SearchResult


class Status(Enum):
    # In the queue, and never admitted so far.
    WAITING = auto()
    # Back in the queue, having given up its slot and its blocks.
    PREEMPTED = auto()
    # It has a slot, and the KV of its tokens is being computed.
    PREFILLING = auto()
    # It has a slot, and samples tokens.
    DECODING = auto()
    # It has a slot, whose blocks all its beams read.
    SEARCHING = auto()
    # It is an input to embed, which has left its slot and waits for its vector.
    PREFILLED = auto()
    FINISHED = auto()


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    """One sample of a request, a whole beam search, or one input to embed."""

    id: int
    request: Generate
    team: TeamAccount = field(default_factory=TeamAccount)
    status: Status = Status.WAITING
    # What it still needs while it is in the queue. It is waiting for the first of these.
    needs: list[Wait] = field(default_factory=list)
    # It may preempt those with a higher value. All have 0, except under the `priority` policy.
    priority: int = 0
    # What a prefill must cover: the prompt, and any output made before a preemption. For a search,
    # the prompt and the tokens that all its catalogue's items start with.
    tokens: TokenIds
    # Meaningful only while it is prefilling, decoding or searching.
    slot: int = -1
    # As in the `SlotTable`. One that was never admitted counts as the youngest.
    admission_id: int = sys.maxsize
    grammar: GrammarState | None = None
    # Set once its adapter is on the device.
    adapter_slot: int | None = None
    # A hash for each full block of `tokens`. The `KVManager` works them out as it needs them.
    prefix_hashes: list[bytes] = field(default_factory=list)
    # How much of its prompt was in the prefix cache when it was first admitted.
    num_cached_tokens: int = 0
    # Whether it is next in line, and waits for a prefix from host memory.
    is_loading: bool = False
    # What each tier has added to its prefix since it was last admitted, the furthest tier first.
    loads: list[PrefixLoad] = field(default_factory=list)
    # Whether this engine has produced a token for it.
    has_first_token: bool = False
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0.0
    first_token_at: float = 0.0
    # Set once its logits were not finite. It is then computed again, without the prefix cache.
    distrusts_cache: bool = False
    # With longrope: whether all its tokens take the long factors.
    is_long: bool = False
    # What a search keeps through a preemption: how many blocks its beams had come to hold, and with
    # longrope the results that it had with the short factors.
    blocks_reached: int = 0
    short_results: list[SearchResult] = field(default_factory=list)

    @property
    def is_queued(self) -> bool:
        return self.status is Status.WAITING or self.status is Status.PREEMPTED

    @property
    def decodes(self) -> bool:
        """Whether it samples tokens after its prefill."""
        return not (self.request.search or self.request.is_embedding)

    @property
    def owner(self) -> int:
        return self.request.owner

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.request.prompt) and not self.request.search

    @property
    def prompt_logprobs(self) -> int | None:
        """The alternatives to give with each prompt token, or None if it scores no prompt."""
        unscored = self.id == self.request.first_id and not self.has_output
        return self.request.sampling.prompt_logprobs if unscored else None

    def note_load(self, tier: Tier, tokens: int, began_at: float) -> None:
        self.loads.append(PrefixLoad(tier, tokens, time.monotonic() - began_at))

    def timing(self) -> Timing:
        """Up to now. It must have had its first token."""
        return Timing(
            queue=self.admitted_at - self.arrived_at,
            prefill=self.first_token_at - self.admitted_at,
            decode=time.monotonic() - self.first_token_at,
        )

    @property
    def awaits_mask(self) -> bool:
        return self.grammar is not None and not self.grammar.ready
