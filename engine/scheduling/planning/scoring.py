"""Which of a step's tokens need log-probabilities, and how those go to the postprocess pool."""

from dataclasses import dataclass

import numpy as np

from engine.messages import TOKEN_SCORE, ScoreKind, TokenScores
from engine.scheduling.slots import DROPPED, NOT_SCORED, SlotTable
from engine.step.plan import Indices, ScorePlan
from engine.step.result import Logprobs


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoredTokens:
    """A `ScorePlan`, and whose tokens it scores. Each array has an entry per token."""

    plan: ScorePlan
    slots: Indices
    admission_ids: Indices
    # Given only for the tokens of prompts.
    positions: Indices
    num_alternatives: Indices

    def drop_samples(self, samples: Indices) -> None:
        self.admission_ids[np.flatnonzero(np.isin(self.plan.samples, samples))] = DROPPED

    def by_destination(self, logprobs: Logprobs, running: SlotTable) -> dict[int, TokenScores]:
        """The scores of the sequences that are still running, each with its own alternatives."""
        wanted = np.arange(logprobs.tokens.shape[1]) <= self.num_alternatives[:, None]
        still_running = running.admission_id[self.slots] == self.admission_ids
        rows, columns = np.nonzero(wanted & still_running[:, None])
        sampled = rows < len(self.plan.samples)
        own_kind = np.where(sampled, ScoreKind.OUTPUT_TOKEN, ScoreKind.PROMPT_TOKEN)

        scores = np.empty(len(rows), TOKEN_SCORE)
        scores["sequence"] = running.sequence_id[self.slots[rows]]
        scores["kind"] = np.where(columns == 0, own_kind, ScoreKind.ALTERNATIVE)
        scores["position"] = self.positions[rows]
        scores["token"] = logprobs.tokens[rows, columns]
        scores["logprob"] = logprobs.values[rows, columns]
        scores["rank"] = np.where(columns == 0, logprobs.ranks[rows], columns)
        destinations = running.destination[self.slots[rows]]
        return {one: scores[destinations == one] for one in np.unique(destinations).tolist()}


def find_scored_tokens(
    running: SlotTable, slots: Indices, positions: Indices, num_decodes: int, sample_slots: Indices
) -> ScoredTokens | None:
    """`slots` and `positions` describe the rows of a step."""
    samples = np.flatnonzero(running.logprobs[sample_slots] != NOT_SCORED)
    # A row's logits score the token after it, so the last row of a prompt scores none of it.
    chunk_slots, following = slots[num_decodes:], positions[num_decodes:] + 1
    in_prompt = following < running.num_tokens[chunk_slots]
    wanted = in_prompt & (running.prompt_logprobs[chunk_slots] != NOT_SCORED)
    if not (len(samples) or wanted.any()):
        return None

    output_slots, prompt_slots = sample_slots[samples], chunk_slots[wanted]
    scored_slots = np.append(output_slots, prompt_slots)
    alternatives = np.append(running.logprobs[output_slots], running.prompt_logprobs[prompt_slots])
    plan = ScorePlan(
        samples=samples,
        prompt_rows=num_decodes + np.flatnonzero(wanted),
        prompt_tokens=running.tokens[prompt_slots, following[wanted]].astype(np.int64),
        num_alternatives=int(alternatives.max()),
    )
    return ScoredTokens(
        plan=plan,
        slots=scored_slots,
        admission_ids=running.admission_id[scored_slots],
        positions=np.append(np.zeros_like(samples), following[wanted]),
        num_alternatives=alternatives,
    )
