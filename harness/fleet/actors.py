"""The real engine and pool actors, with arithmetic in place of the model and of the text."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

from deployments.engines.actor import EngineActor
from deployments.postprocess import PostprocessActor
from deployments.transport.contents import Contents
from deployments.transport.link import inline
from engine.messages import Abort
from engine.snapshot import EngineCapacity, EngineSnapshot
from postprocess.messages import Delta
from postprocess.table import Outgoing

_LONGEST_SKIP_S = 0.2


class Hardware(NamedTuple):
    """A step takes as long as its reading of memory or its arithmetic, whichever is longer."""

    slots: int
    step_tokens: int
    kv_tokens: int
    weights_s: float
    token_s: float = 0.0
    # To read one token's keys and values.
    context_token_s: float = 0.0

    def step_s(self, tokens, context):
        return max(self.weights_s + context * self.context_token_s, tokens * self.token_s)


@dataclass(slots=True)
class _Sequence:
    destination: int
    uncomputed: int
    kv_tokens: int
    output_left: int
    unsent: int = 0


class SimulatedEngine(EngineActor):
    """It starts prompts in order of arrival, in chunks beside its decodes, and never preempts.

    Unless it `streams`, it sends only a sequence's first and last token, and skips ahead.
    """

    fallbacks, has_pages_to_give = (), False

    def __init__(self, address, config, hardware, streams):
        super().__init__(address, config, None, None, b"", None, None)
        self._engine = self._cache = self
        self._hardware, self._streams = hardware, streams
        limits = SimpleNamespace(short_context=None, max_step_tokens=hardware.step_tokens)
        self.scheduler = SimpleNamespace(limits=limits)
        self._waiting, self._decoding = {}, {}
        self._contents, self._has_arrivals = Contents(), asyncio.Event()

    async def start(self):
        self._sweeper = asyncio.create_task(self._step_forever())

    async def deliver(self, messages):
        for one in messages:
            if isinstance(one, Abort):
                for number in one.sequence_ids:
                    self._waiting.pop(number, None), self._decoding.pop(number, None)
                continue
            prompt, output = len(one.prompt), one.sampling.max_tokens
            done = len(one.outputs[0]) if one.outputs else 0
            sequence = _Sequence(one.destination, prompt, prompt + output, output - done)
            self._waiting[one.first_id] = sequence
            # Each prompt changes what a real engine has cached, and so is news for the ingress.
            self._contents.change(b"any", 1 - self._contents.version % 2 * 2)
        self._has_arrivals.set()

    async def fetch(self, receiver):
        return inline(await self._take(receiver))

    @property
    def snapshot(self):
        hardware, sequences = self._hardware, (*self._waiting.values(), *self._decoding.values())
        kv_tokens = sum(one.kv_tokens for one in sequences)
        return EngineSnapshot(
            num_running=len(self._decoding),
            num_waiting=len(self._waiting),
            max_sequences=hardware.slots,
            capacity=EngineCapacity(hardware.kv_tokens, 0, hardware.kv_tokens),
            kv_blocks_used=0,
            demand=max(len(sequences) / hardware.slots, kv_tokens / hardware.kv_tokens),
            counters={},
            timings=(),
        )

    def contents(self):
        return self._contents

    def holds_up_a_gpu(self):
        return False

    def set_metrics(self, with_hits):
        pass

    async def hand_over(self):
        pass

    async def _step_forever(self):
        while True:
            self._has_arrivals.clear()
            if not (self._waiting or self._decoding):
                await self._has_arrivals.wait()
                continue
            decoding = self._decoding.copy()
            context = sum(one.kv_tokens for one in decoding.values())
            decode_s = self._hardware.step_s(len(decoding), context)
            tokens, prefilled = self._fill_step(context)
            if tokens or self._streams:
                steps, seconds = 1, self._hardware.step_s(len(decoding) + tokens, context)
                await asyncio.sleep(seconds)
                self._count_busy(seconds, seconds - decode_s)
            else:
                steps = await self._decode_until_a_change(decode_s)
                self._count_busy(steps * decode_s, 0)
            self._commit(decoding, steps, prefilled)

    def _fill_step(self, held):
        """Gives its prompt tokens, and the sequences whose prompts end in it."""
        hardware, tokens, prefilled = self._hardware, 0, {}
        budget = hardware.step_tokens - len(self._decoding)
        for number, sequence in self._waiting.items():
            held += sequence.kv_tokens
            is_full = len(self._decoding) + len(prefilled) == hardware.slots
            if is_full or held > hardware.kv_tokens or tokens == budget:
                break
            chunk = min(sequence.uncomputed, budget - tokens)
            tokens, sequence.uncomputed = tokens + chunk, sequence.uncomputed - chunk
            if not sequence.uncomputed:
                prefilled[number] = sequence
        return tokens, prefilled

    async def _decode_until_a_change(self, step_s):
        began, most = time.monotonic(), min(one.output_left for one in self._decoding.values())
        # Its load is known only for the steps that it has counted.
        most = min(most, math.ceil(_LONGEST_SKIP_S / step_s))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(most * step_s):
                await self._has_arrivals.wait()
        steps = min(max(math.ceil((time.monotonic() - began) / step_s), 1), most)
        await asyncio.sleep(began + steps * step_s - time.monotonic())
        return steps

    def _commit(self, decoding, steps, prefilled):
        rows = defaultdict(list)
        for number, sequence in (decoding | prefilled).items():
            if is_first := self._waiting.pop(number, None) is not None:
                self._decoding[number] = sequence
            if number not in self._decoding:
                continue
            sequence.output_left -= steps
            sequence.unsent += steps
            if is_last := sequence.output_left <= 0:
                del self._decoding[number]
            if is_first or is_last or self._streams:
                rows[sequence.destination].append((number, sequence.unsent, is_last))
                sequence.unsent = 0
        for destination, batch in rows.items():
            self._mailboxes[destination].put(*batch)


class _TableWithoutText:
    describing, dropped_tokens = (), 0

    def __init__(self):
        self._reply_to, self._outgoing = {}, Outgoing()

    def open(self, message):
        self._reply_to[message.first_id] = message.reply_to

    def close(self, message):
        for number in message.sequence_ids:
            self._reply_to.pop(number, None)

    def process(self, rows, *_):
        for number, tokens, is_last in rows:
            if ingress := (self._reply_to.pop if is_last else self._reply_to.get)(number, None):
                delta = Delta(number, "", [0] * tokens, 0, "length" if is_last else None, None)
                self._outgoing.deltas_by_ingress[ingress].append(delta)

    def take_outgoing(self):
        outgoing, self._outgoing = self._outgoing, Outgoing()
        return outgoing

    def fail_where(self, *_):
        """Engines are only ever removed, which leaves no request behind."""


class SimulatedPool(PostprocessActor):
    def __init__(self, address):
        super().__init__(address, [])
        self._table = _TableWithoutText()

    async def start(self):
        self._sweeper = asyncio.Future()
