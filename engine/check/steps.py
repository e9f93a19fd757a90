"""Whole steps through the real scheduler: are their tokens right, and how long do they take?"""

import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import compress
from statistics import median
from typing import NamedTuple, cast

import numpy as np
import torch

from engine.check.floor import StepShape
from engine.check.kernels import LONG_CONTEXTS
from engine.core import Engine
from engine.execution.executor import DeviceExecutor
from engine.kernels.quantized import FP8
from engine.kernels.reference.verification import Verdict
from engine.messages import Generate, SamplingParams, ScoreKind, SearchParams, TokenBatch, TokenIds
from engine.scheduling.planning.builder import Proposal
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.slots import SlotTable
from engine.scheduling.speculation.proposers import NgramProposer, Offer, known_proposal
from engine.step.limits import Capacity, Limits
from engine.step.plan import Indices

_PROMPT_LENGTHS, _OUTPUT_LENGTH = (3, 17, 64, 130, 600), 8
# How far below the best a greedy token's log-probability may be when it is computed another way.
# A wrong token is typically several units below.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.2, torch.bfloat16: 0.75, FP8: 0.75}
_TIMED_STEPS = 12
# Of a crowd, so many are verified. They are spread over its rows.
_VERIFIED_TEXTS = 8
# A prompt is timed several times if they add up to no more tokens than this.
_TIMED_PROMPT_TOKENS = 1536


def _shapes(context: int, crowds: tuple[int, ...], long: tuple[int, ...]) -> list[StepShape]:
    return [
        *(StepShape(context, count) for count in crowds),
        *map(StepShape, long),
        StepShape(context * 4, 32, are_beams=True),
        *(StepShape(tokens, is_prefill=True) for tokens in (512, *long)),
    ]


# A CPU would take many minutes to prefill as much as a GPU.
TIMED_SHAPES = {
    "cuda": _shapes(128, (1, 16, 32, 64, 256), LONG_CONTEXTS),
    "cpu": _shapes(8, (1, 16, 32, 64), (1000,)),
}


class Text(NamedTuple):
    """A prompt and its output."""

    tokens: TokenIds
    # What a search has reported of its output's tokens. Greedy ones should be the likeliest.
    logprobs: tuple[float, ...] | None = None


class TimedRun(NamedTuple):
    # From one batch of tokens to the next, the host's work included. It is the median.
    seconds: float
    texts: list[Text]


class _KnownAnswers(NgramProposer):
    """Proposes the tokens of an earlier run, with the third of each step wrong."""

    def __init__(self, running: SlotTable, texts: list[Text]) -> None:
        super().__init__(running, 1, 1)
        self._texts = texts

    def offer(self, slots: Indices, most: Indices) -> Offer:
        return Offer(most, np.zeros(len(slots)))

    def propose(self, slots: Indices, counts: Indices) -> Proposal:
        drafts = {}
        for slot, count in zip(slots.tolist(), counts, strict=True):
            text = self._texts[self._running.sequence_id[slot]].tokens
            drafts[slot] = text[self._running.num_tokens[slot] :][:count].astype(np.int64)
            drafts[slot][2:3] = drafts[slot][2:3] == 0
        return known_proposal(drafts, steps=[])


class _Driver:
    """A new engine on a warm executor. It has no prefix cache, so all work is really done."""

    def __init__(self, executor: DeviceExecutor, drafts: bool = False) -> None:
        """With `drafts`, it makes as many as it may, whether they pay or not."""
        capacity, speculation = executor.capacity, None
        if drafts and (speculation := capacity.speculation):
            config = speculation.config.model_copy(update={"adaptive": False})
            speculation = replace(speculation, config=config)
        capacity = replace(capacity, speculation=speculation)
        self.engine = Engine(Scheduler(capacity, False), executor)
        self._vocabulary = executor.runner.model.shape.vocab_size
        self._rng = np.random.default_rng(0)

    def random_prompt(self, length: int) -> TokenIds:
        return self._rng.integers(self._vocabulary, size=length, dtype=np.int32)

    def add(
        self,
        sequence_id: int,
        prompt: TokenIds,
        max_tokens: int,
        scored: bool = False,
        search: SearchParams | None = None,
    ) -> None:
        sampling = SamplingParams(
            max_tokens=max_tokens, temperature=0, prompt_logprobs=1 if scored else None
        )
        request = partial(Generate, first_id=sequence_id, n=1, destination=0, search=search)
        self.engine.receive(request(prompt=prompt, sampling=sampling))

    def step(self) -> list[TokenBatch]:
        return cast(list[TokenBatch], list(self.engine.step().values()))

    def next_batch(self) -> TokenBatch | None:
        while not self.engine.idle:
            if batches := self.step():
                return batches[0]
        return None


def verify_answers(executor: DeviceExecutor) -> Verdict:
    """Decode a mixed batch greedily, and then score each text in one pass with no graphs."""
    return verify_texts(executor, _decode(_Driver(executor)))


def verify_drafts(executor: DeviceExecutor) -> Verdict:
    """The same with drafts. They are of known answers, as few others would be right."""
    driver = _Driver(executor, drafts=True)
    scheduler = driver.engine.scheduler
    assert scheduler.speculator is not None
    scheduler.speculator.proposer = _KnownAnswers(scheduler.running, _decode(_Driver(executor)))
    return _verify_drafting(executor, driver)


def verify_draft_model(executor: DeviceExecutor) -> Verdict:
    return _verify_drafting(executor, _Driver(executor, drafts=True))


def _verify_drafting(executor: DeviceExecutor, driver: _Driver) -> Verdict:
    passed, finding = verify_texts(executor, _decode(driver))
    stats = driver.engine.snapshot.stats()
    right = f"{stats['accepted_tokens']} of {stats['draft_tokens']} draft tokens were accepted"
    return Verdict(passed, f"{finding}, and {right}")


def _output_length(limits: Limits) -> int:
    return min(_OUTPUT_LENGTH, limits.max_model_len // 3) or 1


def _decode(driver: _Driver) -> list[Text]:
    """Each of some random prompts, with its output."""
    max_tokens = _output_length(limits := driver.engine.scheduler.limits)
    longest = max(limits.max_model_len - max_tokens - 1, 1)
    prompts = [driver.random_prompt(min(length, longest)) for length in _PROMPT_LENGTHS]
    batches: list[TokenBatch] = []
    # One joins in each step, so that prefills meet decodes.
    for number, prompt in enumerate(prompts):
        driver.add(number, prompt, max_tokens)
        batches += driver.step()
    return _texts(prompts, [*batches, *iter(driver.next_batch, None)])


def _texts(prompts: list[TokenIds], batches: list[TokenBatch]) -> list[Text]:
    outputs = defaultdict(list)
    for batch in batches:
        for number, token in zip(batch.sequence_ids.tolist(), batch.token_ids, strict=True):
            outputs[number].append(token)
    return [Text(np.append(prompt, outputs[number])) for number, prompt in enumerate(prompts)]


def _beams(prompt: TokenIds, batches: list[TokenBatch]) -> list[Text]:
    """The candidates of a search's last step."""
    beams = found = [Text(prompt, ())]
    for step in (step for batch in batches for step in batch.beams or ()):
        found = [
            Text(np.append(beams[parent].tokens, token), (*(beams[parent].logprobs or ()), logprob))
            for parent, token, logprob in step.candidates[["parent", "token", "logprob"]].tolist()
        ]
        beams = list(compress(found, step.candidates["survives"]))
    return found


def verify_texts(executor: DeviceExecutor, texts: list[Text]) -> Verdict:
    """Scores each in one pass with no graphs, and judges its last tokens."""
    runner, driver, errors = executor.runner, _Driver(executor), []
    last = slice(-_output_length(runner.limits), None)
    chosen = np.unique(np.linspace(0, len(texts) - 1, _VERIFIED_TEXTS).round().astype(int))
    with executor.graphs_off():
        for number in chosen.tolist():
            tokens, reported = texts[number]
            driver.add(number, tokens, 1, scored=True)
            found = (batch.scores for batch in iter(driver.next_batch, None))
            scores = np.concatenate([some for some in found if some is not None])
            own, best = (
                scores["logprob"][scores["kind"] == kind][last]
                for kind in (ScoreKind.PROMPT_TOKEN, ScoreKind.ALTERNATIVE)
            )
            errors += np.abs(own - (reported[last] if reported else best)).tolist()
    worst, limit = np.max(errors), _TOLERANCES[runner.kernels.cache_dtype]
    kind, truth = ("beams'", "their scores") if texts[0].logprobs else ("greedy", "the best")
    finding = f"{len(errors)} {kind} tokens are within {worst:.2g} of {truth} (limit {limit})"
    return Verdict(bool(worst <= limit), finding)


def fits(shape: StepShape, capacity: Capacity) -> bool:
    limits, tokens = capacity.limits, shape.tokens + _TIMED_STEPS + 1
    # Beams would need fewer.
    blocks = shape.sequences * limits.blocks_in_all_groups(tokens)
    most = limits.max_beams if shape.are_beams else limits.max_sequences
    return (
        tokens <= limits.max_model_len and shape.sequences <= most and blocks <= capacity.num_blocks
    )


def run(executor: DeviceExecutor, shape: StepShape) -> TimedRun:
    driver, batches, seconds = _Driver(executor), [], []

    def finish() -> None:
        began = time.perf_counter()
        for batch in iter(driver.next_batch, None):
            seconds.append(time.perf_counter() - began)
            batches.append(batch)
            began = time.perf_counter()

    if shape.is_prefill:
        for number in range(max(_TIMED_PROMPT_TOKENS // shape.tokens, 1)):
            driver.add(number, driver.random_prompt(shape.tokens), 1)
            finish()
        return TimedRun(median(seconds), [])
    search = SearchParams(shape.sequences) if shape.are_beams else None
    prompts = [driver.random_prompt(shape.tokens) for _ in range(1 if search else shape.sequences)]
    for number, prompt in enumerate(prompts):
        driver.add(number, prompt, _TIMED_STEPS, search=search)
    finish()
    texts = _beams(prompts[0], batches) if search else _texts(prompts, batches)
    return TimedRun(median(seconds), texts)
