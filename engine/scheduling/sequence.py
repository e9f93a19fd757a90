"""A sequence, and the stages of its life."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto

from engine.constraints.states import GrammarState
from engine.messages import Generate, TokenIds
from engine.snapshot import Timing


class Status(Enum):
    # Its constraint is being compiled. It joins a queue when its first mask is ready.
    WAITING_FOR_GRAMMAR = auto()
    # Its LoRA adapter is being loaded, or waits for a slot on the device.
    WAITING_FOR_ADAPTER = auto()
    # A search that waits until there is a free slot for each of its beams.
    WAITING_FOR_BEAM_SLOTS = auto()
    # In the scheduler's queue, and never admitted so far.
    WAITING = auto()
    # Back in that queue, having given up its slot and its blocks.
    PREEMPTED = auto()
    # It has a slot, and the KV of its tokens is being computed.
    PREFILLING = auto()
    # It has a slot, and samples tokens.
    DECODING = auto()
    # A search whose prompt is prefilled. It has left its slot for the slots of its beams.
    SEARCHING = auto()
    FINISHED = auto()


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    """One sample of a request, or a whole beam search."""

    id: int
    request: Generate
    status: Status = Status.WAITING
    # It may preempt those with a higher value. All have 0, except under the `priority` policy.
    priority: int = 0
    # What a prefill must cover: the prompt, and any output made before a preemption.
    tokens: TokenIds
    # Meaningful only while it is prefilling or decoding.
    slot: int = -1
    grammar: GrammarState | None = None
    # Set once its adapter is on the device.
    adapter_slot: int | None = None
    # A hash for each full block of `tokens`. The `KVManager` works them out as it needs them.
    prefix_hashes: list[bytes] = field(default_factory=list)
    # How much of its prompt was in the prefix cache when it was first admitted.
    num_cached_tokens: int = 0
    # Whether this engine has produced a token for it.
    has_first_token: bool = False
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0.0
    first_token_at: float = 0.0
    # Set once its logits were not finite. It is then computed again, without the prefix cache.
    distrusts_cache: bool = False
    # With longrope: whether all its tokens take the long factors.
    is_long: bool = False

    @property
    def owner(self) -> int:
        return self.request.owner

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)

    @property
    def prompt_logprobs(self) -> int | None:
        """The alternatives to give with each prompt token, or None if it scores no prompt."""
        unscored = self.id == self.request.first_id and not self.has_output
        return self.request.sampling.prompt_logprobs if unscored else None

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
