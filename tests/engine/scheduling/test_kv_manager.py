"""The KV manager alone, against a device that sees only the changes that it is sent."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.scheduling.kv.manager import KVManager
from engine.scheduling.sequence import Sequence
from engine.step.limits import Capacity
from harness.engine.driving import request
from tests.engine.scheduling.device import Device, audit_blocks, limits_of

FAMILIES, WIDTH, MAX_LENGTH = 3, 4, 48


class Family:
    """The forks of one prompt, and the tokens that each should have."""

    def __init__(self, number, kv, device):
        self.slots = np.arange(WIDTH) + number * WIDTH
        self.kv, self.device = kv, device
        self.texts = []

    def prefill(self, prompt):
        self.keep(0)
        message, limits = request(prompt, 1), self.device.limits
        sequence = Sequence(id=0, request=message, tokens=message.prompt, slot=self.slots[0])
        prefix = self.kv.find_prefix(sequence)
        if limits.blocks_for(len(prompt)) - self.kv.count_in_use(prefix) > self.kv.num_free:
            return
        self.kv.allocate(sequence, prefix)
        self.kv.cache_prefix(sequence, 0, len(prompt))
        self.device.catch_up(*self.kv.take_changes())
        for position in range(prefix.num_tokens, len(prompt)):
            self.device.write(sequence.slot, position, prompt[position])
        self.texts = [tuple(prompt)]

    def fork(self, count):
        """The first goes on, with so many copies in place of the others."""
        self.keep(1)
        if self.texts:
            self.kv.fork(self.slots[0], self.slots[1 : 1 + count])
            self.texts *= 1 + count

    def keep(self, count):
        for slot in self.slots[count : len(self.texts)]:
            self.kv.free(Sequence(id=0, request=request([], 1), tokens=np.zeros(0), slot=slot), 0)
        del self.texts[count:]

    def decode(self, token):
        if not self.texts or (position := len(self.texts[0])) == MAX_LENGTH:
            return
        slots, used = self.slots[: len(self.texts)], self.kv.num_used
        if not self.kv.reserve(slots, np.full(len(slots), position)):
            assert self.kv.num_used == used
            assert self.kv.num_free < len(slots)
            return
        self.device.catch_up(*self.kv.take_changes())
        for fork, slot in enumerate(slots):
            self.device.write(slot, position, token + fork)
            self.texts[fork] += (token + fork,)

    def check(self):
        for slot, text in zip(self.slots, self.texts, strict=False):
            assert self.device.context(slot, len(text) - 1) == text


actions = st.one_of(
    st.tuples(st.just("prefill"), st.lists(st.integers(1, 2), min_size=1, max_size=12)),
    st.tuples(st.just("fork"), st.integers(1, WIDTH - 1)),
    st.tuples(st.just("keep"), st.integers(0, WIDTH)),
    st.tuples(st.just("decode"), st.integers(1, 9)),
)


@settings(max_examples=300)
@given(
    events=st.lists(st.tuples(st.integers(0, FAMILIES - 1), actions), min_size=20, max_size=60),
    block_size=st.sampled_from([1, 2, 4]),
    capacity=st.integers(6, 50),
    caching=st.booleans(),
)
def test_any_forks_and_writes_keep_every_slots_tokens_and_leak_no_block(
    events, block_size, capacity, caching
):
    limits = limits_of(MAX_LENGTH, FAMILIES * WIDTH, 64, block_size)
    kv, device = KVManager(Capacity(limits=limits, num_blocks=capacity), caching), Device(limits)
    families = [Family(number, kv, device) for number in range(FAMILIES)]
    for family in families:
        family.prefill([1, 2, 1])
    for number, (action, argument) in events:
        getattr(families[number], action)(argument)
        audit_blocks(kv, range(FAMILIES * WIDTH))
        # Forks pile up unsent until the next prefill or decode.
        if action in ("prefill", "decode"):
            device.catch_up(*kv.take_changes())
            for family in families:
                family.check()
    for family in families:
        family.keep(0)
    assert kv.num_used == 0


def test_beams_fill_the_prompts_last_block_and_then_share_others_without_a_copy():
    capacity = Capacity(limits=limits_of(4096, 1, 64, 4), num_blocks=2000)
    kv, message = KVManager(capacity, prefix_caching=False), request([1] * 4001, 1)
    sequence = Sequence(id=0, request=message, tokens=message.prompt, slot=0)
    kv.allocate(sequence, kv.find_prefix(sequence))
    kv.take_changes()
    pages, cells = kv.pages_for_beams(sequence), []
    for _ in range(3):
        assert pages.reserve(30)
        cells += pages.take_cells(30)[0].tolist()
        changes, copies = kv.take_changes()
        assert len(changes.cells) == len(copies.targets) == 0
    assert (len(set(cells)), kv.num_used) == (90, -(-4091 // 4))
    pages.free()
    assert kv.num_used == 1001
