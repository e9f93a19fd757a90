"""A model with linear attention, whose sequences have a state beside their KV."""

from itertools import count

import pytest
import torch

from engine.config import StartupError
from engine.execution.outputs.pending import PendingResult
from engine.messages import Constraint, Finish
from harness.engine.driving import (
    assert_every_row_equals,
    capture_stand_in_graphs,
    generate,
    logits_seen,
    random_prompts,
    request,
    start,
)
from tests.engine.gpu_path.traffic import token_bytes
from tests.engine.test_not_finite import run_to_the_end


@pytest.fixture(params=["qwen3_5_text", pytest.param("nemotron_h", marks=pytest.mark.long)])
def hybrid(request, tiny_family):
    return tiny_family(request.param)


@pytest.fixture(params=["in step", "as on a GPU"])
def engine(request, hybrid, monkeypatch):
    sizes = {"max_num_batched_tokens": 29, "max_num_seqs": 6, "max_num_beams": 4}
    engine = start(hybrid.name, token_bytes=token_bytes(211), **sizes)
    if request.param == "as on a GPU":
        monkeypatch.setattr(PendingResult, "ready", lambda _: False)
        capture_stand_in_graphs(engine)
    return engine


def cached_tokens(engine, reference, prompt):
    before = engine.snapshot.stats()["prefix_cache_hits"]
    assert_every_row_equals(reference, engine, [{"prompt": prompt, "max_tokens": 3}])
    return engine.snapshot.stats()["prefix_cache_hits"] - before


def test_the_next_turn_resumes_after_the_answer_or_before_it(engine, hybrid):
    prompt, more = random_prompts([67, 9])
    [answer] = generate(engine, [{"prompt": prompt, "max_tokens": 30}])
    assert cached_tokens(engine, hybrid, prompt + answer + more) == 96
    # As when a template leaves the answer's reasoning out, and the tags that opened it.
    assert cached_tokens(engine, hybrid, prompt[:-4] + more) == 56


def test_a_shared_system_prompt_gets_a_checkpoint_at_its_second_use(engine, hybrid):
    system, *questions = random_prompts([42, 30, 30, 30])
    assert [cached_tokens(engine, hybrid, system + one) for one in questions] == [0, 0, 40]


def test_samples_share_a_prefill_and_then_go_their_own_ways(engine, hybrid):
    job = {"prompt": random_prompts([37])[0], "max_tokens": 12, "n": 4, "temperature": 1}
    assert len(set(map(tuple, assert_every_row_equals(hybrid, engine, [job])))) == 4
    assert engine.snapshot.stats()["prefilled_tokens"] == 37


def test_a_row_that_is_fed_again_for_a_late_mask_counts_once(engine, hybrid, monkeypatch):
    constraints, running = engine.scheduler.lifecycle.constraints, engine.scheduler.running
    plan_masks, steps, skipped = constraints.plan_masks, count(), []

    def with_some_late(step, forward):
        late = list(step.grammars.values()) if next(steps) % 3 == 1 else []
        for grammar in late:
            grammar.ready = False
        masks = plan_masks(step, forward)
        for grammar in late:
            grammar.ready = True
        skipped.extend(masks.skipped_samples)
        running.can_decode[step.plan.sample_slots[masks.skipped_samples]] = True
        return masks

    monkeypatch.setattr(constraints, "plan_masks", with_some_late)
    constraint = Constraint(ending=7, bad_words=(b"5",))
    job = {"prompt": random_prompts([20])[0], "max_tokens": 12, "constraint": constraint}
    assert_every_row_equals(hybrid, engine, [job])
    assert len(skipped) > 3


def test_a_recovered_sequence_goes_on_with_the_same_bits(hybrid):
    job = {"prompt": random_prompts([50])[0], "max_tokens": 20}
    logits, output = logits_seen(start(hybrid.name, max_num_batched_tokens=7), job)
    again, rest = logits_seen(start(hybrid.name), job | {"outputs": {0: output[:11]}})
    assert rest == output[11:]
    assert torch.equal(again, logits)


def test_a_state_that_is_not_finite_reaches_no_other_request(hybrid, tmp_path):
    model = type(hybrid)(hybrid.name).model
    model.get_input_embeddings().weight.data[1] = torch.nan
    model.save_pretrained(tmp_path)
    engine, [prompt] = start(tmp_path, max_num_seqs=1, max_num_beams=1), random_prompts([40])
    engine.receive(request([*prompt[:30], 1, *prompt[30:]], 5))
    engine.receive(request(prompt, 5, first_id=1))
    outputs, finishes = run_to_the_end(engine)
    assert (finishes[0], outputs[1]) == (Finish.NOT_FINITE, hybrid.greedy(prompt, 5))


def test_the_limits_shrink_to_the_states_that_fit(hybrid, caplog):
    state_bytes = start(hybrid.name).executor.runner.cache_layout.state_bytes
    engine = start(
        hybrid.name, kv_cache_memory_bytes=2 * 20 * state_bytes, num_gpu_blocks_override=None
    )
    assert (engine.snapshot.max_sequences, engine.snapshot.capacity.max_beams) == (10, 5)
    assert "A step has at most 10 sequences and 5 beams" in caplog.text
    with pytest.raises(StartupError, match="linear attention needs a KV cache of"):
        start(hybrid.name, kv_cache_memory_bytes=state_bytes)
