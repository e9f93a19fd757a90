"""Masks and searches depend on the last step's result, and still join every step."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from engine.constraints.matchers import BadWordsMatcher
from engine.execution.outputs.pending import PendingResult
from engine.messages import Constraint, ScoreKind, SearchParams
from harness.engine.driving import random_prompts, request, start

TOKEN_BYTES = [b"%03d" % token for token in range(211)]
PROMPTS = random_prompts([9, 12, 7, 20])
# After any even token, no odd one may come.
RULE = Constraint(bad_words=tuple(a + b for a in TOKEN_BYTES[::2] for b in TOKEN_BYTES[1::2]))
KINDS = [
    {},
    {"constraint": RULE, "logprobs": 0, "frequency_penalty": 0.7},
    {"search": SearchParams(3)},
    {"search": SearchParams(3), "constraint": RULE},
]


def run(model, before_each_step=lambda: None):
    """What each sequence was sent, and how many steps' batches it was missing from meanwhile."""
    engine = start(model, token_bytes=TOKEN_BYTES, max_num_beams=6)
    for number, fields in enumerate(KINDS):
        engine.receive(request(PROMPTS[number], 12, first_id=number, **fields))
    sent, seen_in = {number: [] for number in range(len(KINDS))}, []
    while not engine.idle:
        before_each_step()
        for batch in engine.step().values():
            news = list(zip(batch.sequence_ids.tolist(), batch.token_ids.tolist(), strict=True))
            for step in batch.beams or ():
                news.append((step.sequence_id, step.candidates[["parent", "token"]].tolist()))
            if batch.scores is not None:
                scored = batch.scores[batch.scores["kind"] == ScoreKind.OUTPUT_TOKEN]
                news += [(1, ("scored", token)) for token in scored["token"].tolist()]
            for number, item in news:
                sent[number].append(item)
            seen_in.append({number for number, _ in news})
    assert engine.snapshot.kv_blocks_used == 0
    steps = {one: [at for at, seen in enumerate(seen_in) if one in seen] for one in sent}
    return sent, {one: at[-1] - at[0] + 1 - len(at) for one, at in steps.items()}


@pytest.fixture
def patient(monkeypatch):
    """No mask is ever late, however busy the machine."""
    monkeypatch.setattr("engine.constraints.states._GRACE_S", 60)


def test_all_join_every_step_of_an_engine_that_runs_ahead(tiny_llama, monkeypatch, patient):
    in_step, _ = run(tiny_llama.name)
    monkeypatch.setattr(PendingResult, "ready", lambda _: False)
    ahead, missed = run(tiny_llama.name)
    assert ahead == in_step
    assert missed == {0: 0, 1: 0, 2: 0, 3: 0}


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_late_mask_changes_no_token_and_delays_no_one_else(tiny_llama, monkeypatch, runs_ahead):
    on_time, _ = run(tiny_llama.name)
    monkeypatch.setattr(PendingResult, "ready", lambda _: not runs_ahead)
    consume, steps, stepped = BadWordsMatcher.consume, Counter(), threading.Condition()

    def count_step():
        with stepped:
            steps["taken"] += 1
            stepped.notify_all()

    def consume_late(matcher, token):
        with stepped:
            due = steps["taken"] + 5
            stepped.wait_for(lambda: steps["taken"] >= due, timeout=60)
        consume(matcher, token)

    monkeypatch.setattr(BadWordsMatcher, "consume", consume_late)
    late, missed = run(tiny_llama.name, count_step)
    assert late == on_time
    assert (missed[0], missed[2]) == (0, 0)
    assert missed[1] + missed[3] > 0


def test_a_slow_mask_holds_up_no_other_mask_of_its_batch(tiny_llama, monkeypatch):
    release, consume = threading.Event(), BadWordsMatcher.consume

    def consume_slowly_if_marked(matcher, token):
        if matcher._words == [b"210210"]:
            release.wait(60)
        consume(matcher, token)

    monkeypatch.setattr(BadWordsMatcher, "consume", consume_slowly_if_marked)
    engine, tokens = start(tiny_llama.name, token_bytes=TOKEN_BYTES), Counter()
    for number, word in enumerate([b"210210", b"005005", b"006006"]):
        engine.receive(request([5], 20, first_id=number, constraint=Constraint(bad_words=(word,))))
    while tokens[1] + tokens[2] < 40 or not tokens[0]:
        tokens.update(
            one for batch in engine.step().values() for one in batch.sequence_ids.tolist()
        )
    assert tokens[0] == 1
    release.set()
    while not engine.idle:
        tokens.update(
            one for batch in engine.step().values() for one in batch.sequence_ids.tolist()
        )
    assert tokens == {0: 20, 1: 20, 2: 20}


@pytest.mark.parametrize(("wait_s", "barely_waits"), [(0, True), (100, False)])
def test_an_engine_knows_whether_it_waits_for_steps(tiny_llama, monkeypatch, wait_s, barely_waits):
    engine, result, now = start(tiny_llama.name), PendingResult.result, [0]

    def passed(seconds):
        now[0] += seconds
        return now[0]

    monkeypatch.setattr("engine.core.time", SimpleNamespace(monotonic=lambda: passed(1)))
    monkeypatch.setattr(PendingResult, "result", lambda self: passed(wait_s) and result(self))
    engine.receive(request(PROMPTS[0], 100))
    seen = []
    while not engine.idle:
        seen.append(engine.barely_waits)
        engine.step()
    assert (seen[0], seen[-1], engine.barely_waits) == (False, barely_waits, False)
