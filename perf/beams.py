"""Beam search on the CPU, beside transformers and a plain loop: python -m perf.beams"""

import time
from dataclasses import replace
from statistics import median
from timeit import timeit

import numpy as np

from engine.messages import ALTERNATIVE, CANDIDATE, BeamStep, BeamSteps, Finish, TokenBatch
from harness.engine.beams import assert_same_beams, messages
from harness.engine.driving import random_prompts, start
from harness.models.decoding import vocabulary_of
from harness.models.text import SMOLLM, Reference
from harness.serving.server import Server
from postprocess.table import StreamTable

PROMPT_TOKENS, WIDTH, TOKENS = 512, 30, 8
ROUNDS = 3


def timed(work, *arguments, **options):
    began = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - began


def whole_requests() -> None:
    # A new prompt each time, so that no prefix is cached.
    prompts = random_prompts([PROMPT_TOKENS] * ROUNDS, 49000)
    reference = Reference(SMOLLM)
    theirs = [timed(reference.beams, prompt, WIDTH, TOKENS) for prompt in prompts]
    with Server(show_log=False) as server:
        server.serve_run(dtype="float32")
        fields = {"n": WIDTH, "use_beam_search": True}
        server.complete([5], 2, **fields)
        ours = [timed(server.complete, prompt, TOKENS, **fields) for prompt in prompts]
    for (reply, _), (beams, _) in zip(ours, theirs, strict=True):
        assert_same_beams([(tuple(one.token_ids), one.score) for one in reply.choices], beams, 1e-3)
    our_s, their_s = (median(seconds for _, seconds in runs) for runs in (ours, theirs))
    print(f"request: {our_s:.2f} s, transformers {their_s:.1f} s, {their_s / our_s:.1f} times")


def kv_memory() -> None:
    engine, most = start(SMOLLM, block_size=16, max_model_len=1024), 0
    engine.receive(messages(0, random_prompts([PROMPT_TOKENS])[0], WIDTH, TOKENS)[0])
    while not engine.idle:
        engine.step()
        most = max(most, engine.snapshot.stats()["kv_blocks_used"])
    apart = WIDTH * engine.scheduler.limits.blocks_for(PROMPT_TOKENS + TOKENS - 1)
    print(f"KV blocks at most: {most}; {apart} if each beam had its own prompt")


def plain_step(beams: list[tuple[list[int], float]], offers: list[list[tuple[int, float]]]) -> list:
    candidates = [
        ([*tokens, token], score + logprob)
        for (tokens, score), offered in zip(beams, offers, strict=True)
        for token, logprob in offered
    ]
    return sorted(candidates, key=lambda one: -one[1])[: len(beams)]


def step_batch(rng: np.random.Generator, width: int, length: int) -> TokenBatch:
    """Twice the width of candidates, of which a few end. At the last step all do."""
    candidates = np.zeros(2 * width, CANDIDATE)
    candidates["parent"] = rng.integers(width if length > 1 else 1, size=2 * width)
    candidates["token"] = rng.integers(300, 5000, size=2 * width)
    candidates["score"] = -np.sort(rng.random(2 * width)) - length
    candidates["finish"][::20] = Finish.STOP_TOKEN
    if length == TOKENS:
        candidates["finish"] = Finish.LENGTH
    candidates["survives"][np.flatnonzero(candidates["finish"] == 0)[:width]] = True
    alternatives = np.empty((width, 0), ALTERNATIVE)
    step = BeamStep(
        sequence_id=0, attempt=0, length=length, candidates=candidates, alternatives=alternatives
    )
    return replace(TokenBatch.aborted([]), beams=BeamSteps.pack([step]))


def pool_work(width: int) -> None:
    rng, [prompt] = np.random.default_rng(0), random_prompts([PROMPT_TOKENS])
    batches = [step_batch(rng, width, length) for length in range(1, TOKENS + 1)]
    table, opening = StreamTable(vocabulary_of("byte-level")), messages(0, prompt, width, TOKENS)[1]

    def whole_search() -> None:
        table.open(opening)
        for batch in batches:
            table.process(batch, 0, 0)
        [delta] = table.take_outgoing().deltas_by_ingress[0]
        assert len(delta.beams) == width

    whole_search()
    ours = timeit(whole_search, number=50) / 50 / TOKENS
    offers = [list(enumerate(row)) for row in (-rng.random((width, 2 * width))).tolist()]
    beams = [(prompt.copy(), -1.0) for _ in range(width)]
    plain = median(timed(plain_step, beams, offers)[1] for _ in range(ROUNDS))
    print(
        f"pool, width {width}: {ours * 1e3:.3f} ms a step, the final text included; "
        f"plain loop {plain * 1e3:.1f} ms, {plain / ours:.0f} times"
    )


if __name__ == "__main__":
    pool_work(30)
    pool_work(512)
    kv_memory()
    whole_requests()
