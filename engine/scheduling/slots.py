"""The running sequences, as arrays with one entry per slot.

A step reads and updates all its sequences with a few array operations, and no loop over them.
"""

from collections import Counter
from itertools import count

import numpy as np
from numpy.typing import NDArray

from engine.messages import Finish, TokenIds
from engine.scheduling.sequence import Sequence
from engine.step.limits import Limits
from engine.step.plan import NO_ADAPTER, Indices

VACANT = -1
# An admission id that no slot ever has, for a result that is not to be kept.
DROPPED = -2
NOT_SCORED = -1


class SlotTable:
    def __init__(self, limits: Limits) -> None:
        size = limits.max_sequences
        self.short_context, self._has_rope_axes = limits.short_context, limits.has_rope_axes
        self._vacant = list(reversed(range(size)))
        self._admission_ids = count()
        self.sequences: dict[int, Sequence] = {}
        self.slots_by_owner: Counter[int] = Counter()

        # Each admission gets the next number. It orders sequences by age, and it shows whether a
        # slot has changed hands between the planning of a step and its result.
        self.admission_id = np.full(size, VACANT)
        self.sequence_id = np.zeros(size, np.int64)
        self.destination = np.zeros(size, np.int64)
        self.owner = np.zeros(size, np.int64)
        self.team = np.zeros(size, np.int64)
        self.priority = np.zeros(size, np.int64)
        self.arrived_at = np.zeros(size)
        # Set once a sequence is prefilled. Unset while a constrained one waits for a late mask.
        self.can_decode = np.zeros(size, bool)
        self.constrained = np.zeros(size, bool)
        self.adapter_slot = np.full(size, NO_ADAPTER)
        self.may_draft = np.zeros(size, bool)
        # The prompt and the output, as far as the host has seen it.
        self.tokens = np.zeros((size, limits.max_model_len), np.int32)
        self.num_tokens = np.zeros(size, np.int64)
        self.num_prompt_tokens = np.zeros(size, np.int64)
        # How many of those it has in common with other samples of its prompt.
        self.num_shared_tokens = np.zeros(size, np.int64)
        # The KV that a search's beams hold, in tokens.
        self.num_beam_cells = np.zeros(size, np.int64)
        # Tokens whose KV is written or planned. It can pass `num_tokens` while steps are running.
        # Others get a view that they cannot write to, so that it moves only through this class.
        self._num_computed = np.zeros(size, np.int64)
        self.num_computed = self._num_computed.view()
        self.num_computed.flags.writeable = False
        # How many of those are draft tokens, which count as accepted until they are verified.
        self.num_unverified = np.zeros(size, np.int64)
        # Whether its next row is one that it has fed before.
        self.feeds_again = np.zeros(size, bool)
        self.max_length = np.zeros(size, np.int64)
        # No more tokens than this are computed in the slot.
        self.max_computed = np.zeros(size, np.int64)
        # From the position of a token that follows all images to its place in the RoPE table.
        self.rope_offset = np.zeros(size, np.int64)
        # Padded with -1 to the longest list so far.
        self._stop_tokens = np.full((size, 1), -1, np.int32)
        # How many alternatives to give with each scored token of the output, and of the prompt.
        self.logprobs = np.zeros(size, np.int64)
        self.prompt_logprobs = np.zeros(size, np.int64)

    @property
    def num_vacant(self) -> int:
        return len(self._vacant)

    def count_with_owner_of(self, sequence: Sequence) -> int:
        return self.slots_by_owner.get(sequence.owner, 0)

    def occupy(self, sequence: Sequence, num_computed: int) -> None:
        slot = sequence.slot = self._vacant.pop()
        request, num_tokens = sequence.request, len(sequence.tokens)
        self.sequences[slot] = sequence
        self.admission_id[slot] = sequence.admission_id = next(self._admission_ids)
        self.sequence_id[slot] = sequence.id
        self.destination[slot] = request.destination
        self.slots_by_owner[request.owner] += 1
        self.owner[slot], self.priority[slot] = request.owner, sequence.priority
        self.team[slot] = sequence.team.number
        sequence.team.num_slots += 1
        self.arrived_at[slot] = sequence.arrived_at
        self.num_shared_tokens[slot] = len(request.prompt) if request.n > 1 else 0
        self.num_beam_cells[slot] = 0
        self.constrained[slot] = sequence.grammar is not None
        self.adapter_slot[slot] = (
            NO_ADAPTER if sequence.adapter_slot is None else sequence.adapter_slot
        )
        # A NaN from a wrong draft token would spread to the real token in its chunk.
        self.may_draft[slot] = not sequence.distrusts_cache
        self.tokens[slot, :num_tokens] = sequence.tokens
        self.num_tokens[slot], self.num_prompt_tokens[slot] = num_tokens, len(request.prompt)
        self._num_computed[slot] = num_computed
        self.num_unverified[slot] = self.feeds_again[slot] = 0
        self.max_length[slot] = len(request.prompt) + request.sampling.max_tokens
        # The last token of an output is never fed to the model.
        self.max_computed[slot] = len(request.prompt) + max(request.sampling.max_tokens - 1, 0)
        self.rope_offset[slot] = sequence.is_long * (self.short_context or 0)
        if self._has_rope_axes:
            self.rope_offset[slot] -= sum(image.saved_positions for image in request.images)
        if self.short_context and not sequence.is_long:
            self.max_computed[slot] = min(self.max_computed[slot], self.short_context)
        self._set_stop_tokens(slot, request.sampling.stop_token_ids)
        self.logprobs[slot], self.prompt_logprobs[slot] = (
            NOT_SCORED if alternatives is None else alternatives
            for alternatives in (request.sampling.logprobs, sequence.prompt_logprobs)
        )

    def vacate(self, sequence: Sequence) -> None:
        """Free a sequence's slot. It takes its tokens along, to be prefilled again if need be."""
        slot = sequence.slot
        sequence.tokens = self.tokens[slot, : self.num_tokens[slot]].copy()
        del self.sequences[slot]
        sequence.team.num_slots -= 1
        self.slots_by_owner[sequence.owner] -= 1
        if not self.slots_by_owner[sequence.owner]:
            del self.slots_by_owner[sequence.owner]
        self.admission_id[slot] = VACANT
        self.can_decode[slot] = False
        self._vacant.append(slot)

    def decodable(self) -> Indices:
        """The slots to decode next. One whose last token is being sampled needs no more steps."""
        return np.flatnonzero(self.can_decode & (self.num_computed < self.max_computed))

    def count_uncomputed(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - int(self._num_computed[sequence.slot])

    def advance(self, slots: Indices | int, count: int) -> None:
        """So many more tokens of each slot have been planned."""
        self._num_computed[slots] += count
        assert (self._num_computed[slots] <= self.max_computed[slots]).all()

    def add_draft(self, slot: int, count: int) -> None:
        self.advance(slot, count)
        self.num_unverified[slot] += count

    def settle_draft(self, slot: int, count: int, accepted: int) -> None:
        self._num_computed[slot] -= count - accepted
        self.num_unverified[slot] -= count

    def take_back_decode(self, slots: Indices) -> None:
        """Their last row has sampled nothing. They feed it again once `can_decode` is set anew."""
        self._num_computed[slots] -= 1
        self.can_decode[slots], self.feeds_again[slots] = False, True
        verified = self._num_computed[slots] - self.num_unverified[slots]
        assert (verified == self.num_tokens[slots] - 1).all()

    def count_before_stop(self, slot: int, tokens: TokenIds) -> int:
        is_stop = (tokens[:, None] == self._stop_tokens[slot]).any(axis=1)
        return int(is_stop.argmax()) if is_stop.any() else len(tokens)

    def append(self, slots: Indices, positions: Indices, tokens: TokenIds) -> NDArray[np.uint8]:
        """Returns a `Finish` for each token. A slot may get several, in order."""
        assert (positions <= self._num_computed[slots]).all(), "a token follows one without KV"
        self.tokens[slots, positions] = tokens
        self.num_tokens[slots], self.feeds_again[slots] = positions + 1, False
        finishes = np.zeros(len(slots), np.uint8)
        finishes[positions + 1 == self.max_length[slots]] = Finish.LENGTH
        finishes[(self._stop_tokens[slots] == tokens[:, None]).any(axis=1)] = Finish.STOP_TOKEN
        return finishes

    def _set_stop_tokens(self, slot: int, token_ids: tuple[int, ...]) -> None:
        if (missing := len(token_ids) - self._stop_tokens.shape[1]) > 0:
            padding = (0, 0), (0, missing)
            self._stop_tokens = np.pad(self._stop_tokens, padding, constant_values=-1)
        self._stop_tokens[slot] = -1
        self._stop_tokens[slot, : len(token_ids)] = token_ids
