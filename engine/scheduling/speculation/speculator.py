"""Adds guesses to a step, and keeps those that the model would have drawn itself.

The model's draw at a position depends only on the tokens before it and on noise that is fixed in
advance. A step feeds a sequence's last token and its guesses as one chunk, and draws a token from
every row. For example, with the guesses B C X after the token A:

    rows    A B C X
    draws   B C D .     B and C were right, so the sequence gains B, C and D.

The output is thus the same as if no guess had been made.
"""

from dataclasses import dataclass

import numpy as np

from engine.messages import NO_TOKEN, TokenIds
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.planning.builder import ScheduledStep
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import DROPPED, SlotTable
from engine.scheduling.speculation.draft_model import DraftModelProposer
from engine.scheduling.speculation.ngram import NgramProposer
from engine.scheduling.speculation.policy import Acceptance, Load, choose_counts
from engine.scheduling.speculation.proposer import Proposer
from engine.step.executor import Executor
from engine.step.limits import Speculation
from engine.step.plan import AcceptedTokens, Indices

# Only so many sequences are considered in a step, which bounds the host's work.
_MOST_GUESSERS = 64
# A proposer's preparation must pay for itself within this many steps, or within as many as the
# sequence has run already.
_PAYBACK_STEPS = 64


@dataclass(kw_only=True)
class SpeculationCounters:
    # In vLLM's words. A draft is one sequence's guesses for one step.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


def make_proposer(
    speculation: Speculation, running: SlotTable, executor: Executor | None, prefix_caching: bool
) -> Proposer:
    if speculation.draft is None:
        return NgramProposer(running, *speculation.config.ngram_lengths)
    assert executor is not None
    return DraftModelProposer(running, speculation.draft, executor, prefix_caching)


class Speculator:
    def __init__(
        self, speculation: Speculation, running: SlotTable, kv: KVManager, proposer: Proposer
    ) -> None:
        self._config, self._costs = speculation.config, speculation.costs
        self._running, self._kv = running, kv
        self.proposer = proposer
        self.counters = SpeculationCounters()
        self._acceptance = Acceptance(len(running.num_tokens))
        # What the device has yet to hear of: a slot and a token for each accepted guess.
        self._accepted: list[tuple[int, int]] = []

    def would_guess(self, load: Load) -> bool:
        """Judged by the tokens that the host has seen, while a step is still running."""
        return bool(len(self._choose(np.flatnonzero(self._running.can_decode), load)[0]))

    def guess(self, decoding: Indices, load: Load) -> dict[int, int]:
        """Writes guesses after the tokens of some of these slots, and reserves their blocks.

        Returns how many each has.
        """
        running = self._running
        self._acceptance.fade()
        is_up_to_date = running.num_computed[decoding] == running.num_tokens[decoding] - 1
        slots, counts = self._choose(decoding[is_up_to_date], load)
        if not len(slots):
            return {}
        guessed = {}
        for slot, tokens in zip(slots.tolist(), self.proposer.guess(slots, counts), strict=True):
            start, count = int(running.num_tokens[slot]), running.count_before_stop(slot, tokens)
            if count and self._kv.extend(slot, start + count):
                running.tokens[slot, start : start + count] = tokens[:count]
                guessed[slot] = count
        return guessed

    def judge(self, step: ScheduledStep, drawn: TokenIds) -> None:
        """Drop from the step each sample that follows a wrong guess, and free its blocks."""
        running, rejected = self._running, list[int]()
        for slot, admission_id, first_sample, guesses in step.guessed:
            if running.admission_id[slot] != admission_id:
                continue
            samples = range(first_sample + 1, first_sample + 1 + len(guesses))
            count = 0
            for sample, guess in zip(samples, guesses, strict=True):
                # A row whose logits are not finite is left for the next step, which deals with it.
                is_usable = drawn[sample] != NO_TOKEN and step.admission_ids[sample] != DROPPED
                if drawn[sample - 1] != guess or not is_usable:
                    break
                self._accepted.append((slot, int(drawn[sample])))
                count += 1
            rejected += samples[count:]
            running.num_computed[slot] += count
            self._kv.truncate(slot, int(running.num_computed[slot]))
            self._record(slot, len(guesses), count)
        step.drop_samples(np.array(rejected, np.int64))

    def take_accepted(self) -> AcceptedTokens | None:
        accepted, self._accepted = self._accepted, []
        if not accepted:
            return None
        slots, tokens = np.array(accepted).T
        return AcceptedTokens(slots=slots, tokens=tokens)

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.forget(sequence.slot)
        self.proposer.forget(sequence)

    def _choose(self, slots: Indices, load: Load) -> tuple[Indices, Indices]:
        """The slots that are to have guesses, and how many each."""
        running = self._running
        # No guess is made for a sequence's last token, as nothing is drawn after it.
        tokens_left = running.max_computed[slots] - running.num_tokens[slots]
        slots = slots[(tokens_left > 0) & running.may_guess[slots]]
        slots = slots[np.argsort(-self._acceptance.rates(slots))[:_MOST_GUESSERS]]
        tokens_left = running.max_computed[slots] - running.num_tokens[slots]
        most = tokens_left.clip(max=self._config.num_speculative_tokens)
        # First as if the proposer had all that it could be asked for, so that a busy engine is
        # spared its look-ups.
        if not self._counts(slots, most, np.zeros(len(slots)), load).any():
            return slots[:0], most[:0]
        offer = self.proposer.offer(slots, most)
        so_far = running.num_tokens[slots] - running.num_prompt_tokens[slots]
        payback_steps = np.minimum(so_far.clip(min=_PAYBACK_STEPS), tokens_left)
        counts = self._counts(slots, offer.counts, offer.preparation / payback_steps, load)
        return slots[counts > 0], counts[counts > 0]

    def _counts(self, slots: Indices, most: Indices, surcharges: np.ndarray, load: Load) -> Indices:
        if not self._config.adaptive:
            return np.clip(load.room - (most.cumsum() - most), 0, most)
        rates = self._acceptance.rates(slots)
        return choose_counts(rates, most, surcharges, load, self._costs, self.proposer.seconds_for)

    def _record(self, slot: int, guessed: int, accepted: int) -> None:
        self.proposer.note_accepted(slot, accepted)
        self._acceptance.record(slot, guessed, accepted)
        self.counters.drafts += 1
        self.counters.draft_tokens += guessed
        self.counters.accepted_tokens += accepted
