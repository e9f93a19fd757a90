"""Which of a step's rows need log-probabilities, and those as facts for the pool."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.messages import FACT, Fact, Facts
from engine.scheduling.plan import ScorePlan, StepPlan
from engine.scheduling.slots import SlotTable

FactsByDestination = dict[int, list[Facts]]


class Scores(NamedTuple):
    """A row for each of a `ScorePlan`: its own token in column 0, and then the likeliest."""

    tokens: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    # Of its own token.
    ranks: NDArray[np.int64]


def plan_scores(plan: StepPlan, running: SlotTable) -> ScorePlan | None:
    samples = np.flatnonzero(running.logprobs[plan.sample_slots] >= 0)
    chunk_slots, following = plan.slots[plan.num_decodes :], plan.positions[plan.num_decodes :] + 1
    wanted = (running.prompt_logprobs[chunk_slots] >= 0) & (following < running.known[chunk_slots])
    if not (len(samples) or wanted.any()):
        return None
    sample_slots, prompt_slots = plan.sample_slots[samples], chunk_slots[wanted]
    slots = np.append(sample_slots, prompt_slots)
    return ScorePlan(
        rows=np.append(plan.sample_rows[samples], plan.num_decodes + np.flatnonzero(wanted)),
        samples=samples,
        prompt_tokens=running.tokens[prompt_slots, following[wanted]].astype(np.int64),
        positions=np.append(np.zeros_like(samples), following[wanted]),
        alternatives=np.append(
            running.logprobs[sample_slots], running.prompt_logprobs[prompt_slots]
        ),
        slots=slots,
        tickets=running.ticket[slots],
    )


def score_facts(plan: ScorePlan, scores: Scores, running: SlotTable) -> FactsByDestination:
    columns = np.arange(scores.tokens.shape[1])
    still_here = running.ticket[plan.slots] == plan.tickets
    rows, column = np.nonzero((columns <= plan.alternatives[:, None]) & still_here[:, None])
    facts = np.empty(len(rows), FACT)
    facts["sequence"] = running.sequence_id[plan.slots[rows]]
    own = np.where(rows < len(plan.samples), Fact.OUTPUT_TOKEN, Fact.PROMPT_TOKEN)
    facts["kind"] = np.where(column == 0, own, Fact.ALTERNATIVE)
    facts["position"] = plan.positions[rows]
    facts["token"], facts["logprob"] = scores.tokens[rows, column], scores.logprobs[rows, column]
    facts["rank"] = np.where(column == 0, scores.ranks[rows], column)
    destinations = running.destination[plan.slots[rows]]
    return {one: [facts[destinations == one]] for one in np.unique(destinations).tolist()}
