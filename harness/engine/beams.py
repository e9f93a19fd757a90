"""Beam searches through the engine and pool actors with no Ray between them, and a plain one."""

import asyncio
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.messages import SearchParams
from harness.engine.actors import PoolActor, SteppedEngineActor, network, settle
from harness.engine.driving import request
from harness.models.decoding import after_any_text, vocabulary_of
from postprocess.messages import Delta, Open, RankingParams, TextParams
from postprocess.table import StreamTable

# The pool's address is the destination of every `request`.
_POOL, _ENGINE = 0, 1


def messages(
    number,
    prompt,
    width,
    max_tokens,
    eos=(),
    length_penalty=1.0,
    early_stopping=False,
    stop=(),
    logprobs=None,
    **sampling,
):
    params = SearchParams(width, logprobs or 0, pool_chooses=bool(stop))
    generate = request(prompt, max_tokens, 1, number, None, params, stop_token_ids=eos, **sampling)
    text = TextParams(stop=stop, min_tokens=generate.sampling.min_tokens)
    ranking = RankingParams(
        width=width,
        max_tokens=max_tokens,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        logprobs=logprobs is not None,
    )
    return generate, Open(
        first_id=number,
        n=1,
        prompt_tail=[vocabulary_of("byte-level").anchor],
        text=text,
        engine=_ENGINE,
        reply_to=0,
        ranking=ranking,
    )


def search(engine, jobs, lag=0):
    """Each job's beams, as deltas. A busy engine runs `lag` steps ahead of the pool."""
    return asyncio.run(_search(engine, jobs, lag))


async def _search(engine, jobs, lag):
    table = StreamTable(vocabulary_of("byte-level"))
    async with network() as actors:
        stepped = await actors.add(_ENGINE, SteppedEngineActor(_ENGINE, engine))
        pool = await actors.add(_POOL, PoolActor(_POOL, table))
        for number, job in enumerate(jobs):
            generate, opening = messages(number, **job)
            await stepped.deliver([_with_stored_pixels(generate)])
            await pool.deliver([opening])
        while stepped.has_work or table.describing:
            for _ in range(1 + lag):
                stepped.turn()
            await settle()
        rows = pickle.loads(await pool.fetch(0))
        deltas = {delta.sequence_id: delta for delta in map(Delta._make, rows)}
    stats = engine.snapshot.stats()
    assert stats["kv_blocks_used"] == stats["running"] == stats["waiting"] == 0
    assert not table.streams
    return [deltas[number].beams for number in range(len(jobs))]


def _with_stored_pixels(generate):
    """An actor awaits each image's pixels, as it would a reference to the object store."""
    images = (replace(one, tiles=asyncio.sleep(0, one.tiles)) for one in generate.images)
    return replace(generate, images=tuple(images))


def scored(beams):
    return [(tuple(beam.token_ids), beam.score) for beam in beams]


def assert_same_beams(actual, expected, tolerance=1e-4):
    """Beams whose scores are within the tolerance of each other may be in either order."""
    close = {"abs": tolerance, "rel": 1e-5}
    assert dict(actual) == pytest.approx(dict(expected), **close)
    assert [one[1] for one in actual] == pytest.approx([one[1] for one in expected], **close)


ITEMS = ["in", "in the", "in the end", "inside", "out", "out of", "the", "日本", "a b c d e"]


def exhaustive(reference, text, items, eos=None):
    """Every item's own tokens with their mean log-probability, best first."""
    prompt, ranking = reference.tokenizer.encode(text) if isinstance(text, str) else text, []
    for item in items:
        tokens = reference.tokenizer.encode(item) if isinstance(item, str) else list(item)
        tokens += [] if eos is None else [eos]
        logprobs = reference.logits(prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(1)
        ranking.append((tuple(tokens), float(logprobs[range(len(tokens)), tokens].mean())))
    return sorted(ranking, key=lambda one: -one[1])


def plain_search(
    reference, prompt, width, max_tokens, eos=(), stop=(), min_tokens=0, adjust=None, **ranking
):
    """Token lists and sorting. `adjust` changes a beam's log-probabilities, given its tokens."""
    power, early = ranking.get("length_penalty", 1.0), ranking.get("early_stopping", False)
    live, finished = [((), 0.0)], []

    def stopped(tokens):
        before, text = (after_any_text("byte-level", list(part)) for part in (tokens[:-1], tokens))
        found = any(one in text[max(len(before) - len(one) + 1, 0) :] for one in stop)
        return found and len(tokens) > min_tokens

    for length in range(1, max_tokens + 1):
        candidates = []
        for tokens, score in live:
            logprobs = torch.log_softmax(reference.logits([*prompt, *tokens])[-1], 0).numpy().copy()
            logprobs = adjust(tokens, logprobs) if adjust else logprobs
            if length <= min_tokens:
                logprobs[list(eos)] = -np.inf
            possible = np.flatnonzero(logprobs > -np.inf).tolist()
            candidates += [((*tokens, one), score + float(logprobs[one])) for one in possible]
        candidates.sort(key=lambda one: -one[1])
        live = []
        for rank, (tokens, score) in enumerate(candidates[: max(2, 1 + len(eos)) * width]):
            if not (length == max_tokens or tokens[-1] in eos or stopped(tokens)):
                live.append((tokens, score))
            elif rank < width:
                finished.append((tokens, score / length**power))
        live, finished = live[:width], sorted(finished, key=lambda one: -one[1])[:width]
        if not live:
            break
        best = live[0][1] / (max_tokens if early == "never" and power > 0 else length) ** power
        if len(finished) == width and (early is True or best <= finished[-1][1]):
            break
    return finished
