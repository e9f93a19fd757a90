"""The seams of a step: plain data across the executor, logits computed once, and the snapshot."""

import dataclasses
import pickle
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from engine.messages import Abort, SearchParams
from harness.engine.driving import capture_stand_in_graphs, generate, random_prompts, request, start
from harness.models.vision import chat, noise
from tests.imaging import prepare
from tests.pipeline import Pipeline


class Pickling:
    """Stands where an executor in another process would, and notes which fields were used."""

    def __init__(self, executor):
        self.capacity, self.fallbacks = executor.capacity, executor.fallbacks
        self.used = set()
        self._executor = executor
        self.runner, self.describe_pages = executor.runner, executor.describe_pages

    def submit(self, plan):
        return self._pending(self._executor.submit(self._send(plan)))

    def submit_forward(self, plan):
        forward = self._executor.submit_forward(self._send(plan))
        return SimpleNamespace(
            ready=lambda: False,
            draft_token_ids=forward.draft_token_ids,
            finish=lambda masks: self._pending(forward.finish(self._send(masks))),
        )

    def _pending(self, pending):
        return SimpleNamespace(ready=lambda: False, result=lambda: self._send(pending.result()))

    def _send(self, record):
        self._assert_plain(record, "")
        return pickle.loads(pickle.dumps(record))

    def _assert_plain(self, value, name):
        if dataclasses.is_dataclass(value):
            assert type(value).__module__.startswith(("engine.step.", "engine.messages"))
            for field in dataclasses.fields(value):
                inner = f"{type(value).__name__}.{field.name}"
                self._assert_plain(getattr(value, field.name), inner)
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                self._assert_plain(item, name)
        elif isinstance(value, np.ndarray):
            assert not value.dtype.hasobject
            if value.size:
                self.used.add(name)
        else:
            assert value is None or isinstance(value, int | float | str), name


def test_answers_are_the_same_when_every_plan_and_result_is_pickled(small_model):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {50: 2}}
    letters = {"structured_outputs": {"regex": "[a-z]{40}"}}
    beams = {"n": 4, "use_beam_search": True, "logprobs": 2}
    kinds = [
        {"n": 3, "top_p": 0.9, "min_tokens": 4} | penalties,
        {"echo": True, "logprobs": 2, "allowed_token_ids": [50, 60, 70]},
        letters | penalties,
        beams | penalties,
        beams | letters,
        beams | {"stop": ["e"]},
        beams | {"structured_outputs": {"choice": ["a b", "a c", "d"], "normalize": True}},
    ]
    common = {"prompt": "Say a word:", "max_tokens": 10, "seed": 1}
    plain, pickled = (Pipeline(small_model.name, max_num_beams=12) for _ in range(2))
    pickled.engine.executor = executor = Pickling(pickled.engine.executor)
    # One at a time, so that both engines make the same batches and round alike.
    for kind in kinds:
        assert pickled.ask(**common | kind)["choices"] == plain.ask(**common | kind)["choices"]
    assert executor.used >= {
        "BlockCopies.targets",
        "BeamRows.chosen",
        "BlockTableChanges.cells",
        "Logprobs.values",
        "MaskPlan.beam_masks",
        "MaskPlan.masks",
        "ScorePlan.prompt_rows",
        "SearchPlan.among",
        "SearchResult.alternatives",
        "TokenBias.allowed_tokens",
    }


def test_images_survive_pickling_too(tiny_vision_models):
    reference, messages = tiny_vision_models("gemma3"), chat([noise(50, 40), "What is it?"])
    (prompt, vision), (ids, inputs) = prepare(reference.name, messages), reference.inputs(messages)
    engine = start(reference.name, vision)
    engine.executor = Pickling(engine.executor)
    job = {"prompt": prompt.token_ids, "images": prompt.images, "max_tokens": 6}
    assert generate(engine, [job]) == [reference.greedy(ids, 6, **inputs)]
    assert "ImageTilePlan.pixels" in engine.executor.used


def head_calls(engine, *requests):
    """How many rows the model's head gets in each call, while the engine runs these requests."""
    model = engine.executor.runner.model
    with patch.object(model, "logits", wraps=model.logits) as logits:
        for message in requests:
            engine.receive(message)
        while not engine.idle:
            engine.step()
    return [len(call.args[0]) for call in logits.call_args_list]


def test_sampled_scored_and_beam_rows_share_one_call_of_the_head(tiny_llama):
    first, second, third = random_prompts([20, 9, 30])
    calls = head_calls(
        start(tiny_llama.name),
        request(first, 3, n=4, logprobs=2),
        request(second, 3, first_id=4, logprobs=0, prompt_logprobs=1),
        request(third, 3, first_id=5, search=SearchParams(5, alternatives=2)),
    )
    # At first: one row for four samples, every row of the scored prompt, and one for the search.
    assert calls == [1 + 9 + 1, 4 + 1 + 5, 4 + 1 + 5]


def test_with_graphs_a_token_is_scored_from_the_logits_that_it_was_drawn_from(tiny_llama):
    engine = start(tiny_llama.name, max_num_seqs=4, max_num_beams=1)
    capture_stand_in_graphs(engine)
    assert head_calls(engine, request([5, 6, 7], 3, n=2, logprobs=2)) == [1, 2, 2]


def test_the_head_does_not_run_for_a_chunk_that_samples_nothing(tiny_llama):
    engine = start(tiny_llama.name, max_num_batched_tokens=8)
    assert head_calls(engine, request(random_prompts([30])[0], 1, temperature=1)) == [1]


def test_only_a_step_that_is_all_greedy_does_without_logits(tiny_llama):
    engine, prompt = start(tiny_llama.name), random_prompts([30])[0]
    assert head_calls(engine, request(prompt, 3, n=2)) == []
    for other in ({"temperature": 1}, {"presence_penalty": 1}, {"logprobs": 0}):
        both = request(prompt, 3), request(prompt, 2, first_id=1, **other)
        assert head_calls(engine, *both) == [2, 2]


def test_a_snapshot_never_changes_and_each_receive_and_step_makes_a_new_one(tiny_llama):
    engine = start(tiny_llama.name, max_num_seqs=2)
    snapshots = [engine.snapshot]
    for act in (
        lambda: engine.receive(request([5] * 9, 50, n=3)),
        engine.step,
        engine.step,
        lambda: engine.receive(Abort([0, 1, 2])),
        engine.step,
    ):
        act()
        snapshots.append(engine.snapshot)

    def history(name):
        return [getattr(snapshot, name) for snapshot in snapshots]

    assert history("num_running") == [0, 0, 2, 2, 0, 0]
    assert history("num_waiting") == [0, 3, 1, 1, 0, 0]
    assert history("kv_blocks_used") == [0, 0, 2, 2, 0, 0]
    assert history("demand") == [0, 1.5, 1.5, 1.5, 0, 0]
    assert [counters["generated_tokens"] for counters in history("counters")] == [0, 0, 0, 2, 2, 2]
    assert list(map(len, history("timings"))) == [0, 0, 0, 0, 2, 0]
    with pytest.raises(dataclasses.FrozenInstanceError):
        engine.snapshot.demand = 1
    with pytest.raises(TypeError):
        engine.snapshot.counters["preemptions"] = 1
