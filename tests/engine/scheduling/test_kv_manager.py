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
        self.prompt, self.texts = (), []

    def prefill(self, prompt):
        self.fork([])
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
        self.prompt, self.texts = tuple(prompt), [tuple(prompt)]

    def fork(self, choices):
        if self.texts:
            parents = np.array(choices, np.int64) % len(self.texts)
            self.kv.fork(self.slots, parents, len(self.prompt))
            self.texts = [self.texts[parent] for parent in parents]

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
    st.tuples(st.just("fork"), st.lists(st.integers(0, 11), max_size=WIDTH)),
    st.tuples(st.just("fork"), st.lists(st.integers(0, 11), min_size=2, max_size=WIDTH)),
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
        if action != "fork":
            device.catch_up(*kv.take_changes())
            for family in families:
                family.check()
    for family in families:
        family.fork([])
    assert kv.num_used == 0


def test_a_fork_sends_the_device_none_of_the_prompt_and_copies_only_shared_blocks():
    capacity, message = (
        Capacity(limits=limits_of(4096, 30, 64, 4), num_blocks=2000),
        request([1] * 4001, 1),
    )
    kv, slots = KVManager(capacity, prefix_caching=False), np.arange(30)
    sequence = Sequence(id=0, request=message, tokens=message.prompt, slot=0)
    kv.allocate(sequence, kv.find_prefix(sequence))
    kv.take_changes()
    sent = []
    for position, parents in [(4001, slots * 0), (4002, slots[::-1]), (4003, slots // 2)]:
        kv.fork(slots, parents, num_prompt_tokens=4001)
        assert kv.reserve(slots, np.full(30, position))
        changes, copies = kv.take_changes()
        sent.append((len(changes.target_rows), len(changes.cells), len(copies.targets)))
    assert sent == [(29, 29, 29), (30, 0, 0), (29, 15, 15)]
    assert kv.num_used == 1000 + 30
