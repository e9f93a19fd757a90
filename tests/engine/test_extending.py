"""A cache of a new shape and a new thing to wait for, each added here and nowhere else."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

from engine.kv_cache import CacheSpec
from engine.messages import Abort, Finish
from engine.models.families import FAMILIES
from engine.scheduling.waits import Wait
from harness.engine.driving import assert_every_row_equals, random_prompts, request, start
from tests.engine.test_not_finite import run_to_the_end


@dataclass(frozen=True, kw_only=True)
class InputCacheSpec(CacheSpec):
    """A layer's inputs, from which it makes its keys and values anew. Latent attention is alike."""

    hidden_size: int

    def shapes(self, format):
        return ((format.block_size, self.hidden_size),)


def attend_to_cached_inputs(model, layer, context, x):
    """In place, with transformers' own attention."""
    [blocks] = context.kv_cache.layers[layer]
    rows = context.layouts[context.kv_cache.layout.places[layer].group]
    tables, positions = rows.block_table[rows.slots[: len(x)]], rows.positions[: len(x)]
    size = rows.block_size
    blocks[tables[range(len(x)), positions // size], positions % size] = x
    for row, (table, end) in enumerate(zip(tables, positions + 1, strict=True)):
        inputs = blocks[table].flatten(0, 1)[None, :end]
        rotation = model.rotary_emb(inputs, torch.arange(end)[None])
        x[row] = model.layers[layer].self_attn(inputs, rotation, None)[0][0, -1]


@pytest.fixture
def toy(tiny_llama, monkeypatch):
    class Toy(FAMILIES["llama"]):
        def cache_spec(self, layer):
            toy = InputCacheSpec(hidden_size=self.config.hidden_size)
            return toy if layer % 2 else super().cache_spec(layer)

        def attention(self, layer, index, rope):
            def toy(x, context):
                attend = partial(attend_to_cached_inputs, tiny_llama.model.model, index, context)
                layer.kernels.change_rows(x, attend)
                return x

            usual = super().attention(layer, index, rope)
            return toy if index % 2 else usual

    monkeypatch.setitem(FAMILIES, "llama", Toy)
    return partial(start, tiny_llama.name, max_model_len=96, max_num_batched_tokens=29)


def test_a_new_cache_is_chunked_forked_cached_and_preempted(toy, tiny_llama):
    engine, (shared, *ends) = toy(num_gpu_blocks_override=14), random_prompts([35, 3, 20, 9])
    assert InputCacheSpec in map(type, engine.executor.runner.cache_layout.groups)
    jobs = [{"prompt": shared + end, "max_tokens": 20, "n": 2, "temperature": 1} for end in ends]
    assert_every_row_equals(tiny_llama, engine, jobs)
    stats = engine.snapshot.stats()
    assert min(stats["preemptions"], stats["prefix_cache_hits"]) > 0


def test_a_new_cache_goes_to_host_memory_and_back(toy, tiny_llama):
    engine, prompts = toy(num_gpu_blocks_override=14), random_prompts([75] * 3)
    for prompt in prompts * 2:
        assert_every_row_equals(tiny_llama, engine, [{"prompt": prompt, "max_tokens": 5}])
    assert +engine.scheduler.lifecycle.hits_by_tier == {"host": 3 * 72}


class Approval(Wait):
    """A request with a salt runs only once somebody has approved of it."""

    def __init__(self):
        self.waiting, self.approved, self.answers = {}, set(), []

    @property
    def is_busy(self):
        return bool(self.answers)

    def request(self, sequence):
        if must_wait := bool(sequence.request.salt) and sequence.id not in self.approved:
            self.waiting[sequence.id] = sequence
        return must_wait

    def poll(self, idle):
        answers, self.answers = self.answers, []
        self.approved |= {number for number, why in answers if why is Finish.RUNNING}
        return [(self.waiting.pop(number), why) for number, why in answers]

    def release(self, sequence):
        self.waiting.pop(sequence.id, None)
        self.approved.discard(sequence.id)


def test_a_new_wait_holds_up_nobody_else_and_is_released_on_every_way_out(tiny_llama):
    engine, [prompt] = start(tiny_llama.name), random_prompts([20])
    engine.scheduler.lifecycle.waits.append(approval := Approval())
    for number, salt in enumerate([b"approved", b"refused", b"aborted", b""]):
        engine.receive(request(prompt, 6, first_id=number, salt=salt))
    expected = tiny_llama.greedy(prompt, 6)
    assert run_to_the_end(engine) == ({3: expected}, {3: Finish.LENGTH})
    assert engine.snapshot.num_waiting == 3

    engine.receive(Abort([2]))
    approval.answers = [(0, Finish.RUNNING), (1, Finish.STUCK)]
    outputs, finishes = run_to_the_end(engine)
    assert (outputs[0], finishes) == (expected, {0: Finish.LENGTH, 1: Finish.STUCK})
    assert (approval.waiting, approval.approved, engine.scheduler.sequences) == ({}, set(), {})
