"""A request for text, in flight."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from deployments.metrics.catalogue import MetricValues
from deployments.transport.in_flight import Assignment, InFlightRequest
from deployments.transport.line import Claim
from deployments.transport.routing import Needs
from engine.messages import Abort, Generate
from engine.prefix_hashes import extend_prefix_hashes, root_hash
from postprocess.messages import Close, Delta, Open, Update
from preprocess.job import Job, Prompt

# About what a buffered delta takes in memory besides its text.
_DELTA_BYTES = 200
# A reply that is not streamed has no use for its deltas yet, so it is woken for so many at a time.
_DELTAS_PER_GATHERING = 32

# The tokens delivered so far, for each unfinished sample of a prompt.
_Outputs = Mapping[int, Sequence[int]]


@dataclass(slots=True)
class _ChoiceProgress:
    delivered: list[int] = field(default_factory=list)
    first_at: float = 0.0
    last_at: float = 0.0


class InFlightGeneration(InFlightRequest[Update | bytes]):
    def __init__(self, request_id: str, job: Job, arrived_at: float, metrics: MetricValues) -> None:
        super().__init__(request_id, job.prompt_tokens, arrived_at, metrics)
        self.job, self.num_ids, self.num_prompts = job, job.sequences, len(job.prompts)
        self.unfinished = {index: _ChoiceProgress() for index in range(job.sequences)}
        self.priority = job.priority
        self._width = search.width if (search := job.prompts[0].search) else 0

    @property
    def load(self) -> int:
        return len(self.unfinished)

    @property
    def claim(self) -> Claim:
        """A search has no output until it ends, so nothing tells when its prompt has been read."""
        return Claim(self.load, 0, self.load * self._width) if self._width else super().claim

    def needs(self, block_size: int, short_context: int | None) -> Needs:
        """Of its first prompt."""
        job, prompt = self.job, self.job.prompts[0]
        is_long = short_context is not None and len(prompt.token_ids) > short_context
        root = root_hash(job.salt, job.adapter, is_long)
        hashes = extend_prefix_hashes([], root, prompt.token_ids[:-1], prompt.images, block_size)
        return Needs(hashes, block_size, [job.adapter.digest] if job.adapter else [])

    def start(self, assignment: Assignment) -> list[int]:
        """Each unfinished sequence goes on from its last delivered token.

        A search has delivered nothing until it is over, so it starts again.
        """
        self.assignment = assignment
        n = self.job.sequences_per_prompt
        for number, prompt in enumerate(self.job.prompts):
            outputs = self._outputs(number * n) if self.attempts else None
            if outputs != {}:
                self._send_prompt(assignment, prompt, assignment.first_id + number * n, outputs)
        self._count_load(assignment, 0, len(self.unfinished))
        return [assignment.first_id + index for index in self.unfinished]

    def withdraw(self) -> list[int]:
        assignment, self.assignment = self.assignment, None
        if assignment is None or not self.unfinished:
            return []
        sequence_ids = [assignment.first_id + index for index in self.unfinished]
        assert assignment.pool is not None
        # Each follows its request down the same link, so it cannot arrive first.
        assignment.engine.send(Abort(sequence_ids))
        assignment.pool.send(Close(sequence_ids))
        self._count_load(assignment, len(sequence_ids), 0)
        return sequence_ids

    def receive(self, delta: Delta, now: float) -> None:
        assert self.assignment is not None
        index = delta.sequence_id - self.assignment.first_id
        if delta.seconds and (attempt := self.attempts[-1]).queue_s is None:
            attempt.queue_s, attempt.prefill_s = delta.seconds
        if delta.beams is None:
            self._deliver(index, self.unfinished[index], delta, now)
        else:
            self._deliver_beams(index * self.job.n, delta.beams, now)
        if delta.finish_reason:
            self._count_load(self.assignment, len(self.unfinished), len(self.unfinished) - 1)
            del self.unfinished[index]

    def receive_event(
        self, sequence_id: int, token_ids: Sequence[int], event: bytes, now: float
    ) -> None:
        """`send_events` must follow, once for all those that have come together."""
        assert self.assignment is not None
        self._count_tokens(self.unfinished[sequence_id - self.assignment.first_id], token_ids, now)
        self._inbox.items.append(event)
        self.buffered_bytes += 0 if self._reader_waits else len(event)

    def send_events(self) -> None:
        """They go straight to the client in one write, unless a delta or earlier output is due."""
        items: list[Any] = self._inbox.items
        is_next = self._reader_waits and all(type(item) is bytes for item in items)
        if is_next and self.try_write and self.try_write(b"".join(items)):
            items.clear()
        else:
            self._inbox.wake()

    def _count_load(self, assignment: Assignment, before: int, after: int) -> None:
        super()._count_load(assignment, before, after)
        assignment.engine.beams.resize(before * self._width, after * self._width)

    def _count_first_tokens(self, choices: int, now: float) -> None:
        waited_s, self.first_output_at = now - self.arrived_at, self.first_output_at or now
        self._metrics.observe("vllm:time_to_first_token_seconds", waited_s, times=choices)

    def _count_tokens(self, choice: _ChoiceProgress, token_ids: Sequence[int], now: float) -> None:
        if self._queued:
            self.stop_waiting()
        if choice.delivered:
            self._metrics.observe("vllm:inter_token_latency_seconds", now - choice.last_at)
        else:
            self._count_first_tokens(1, now)
            choice.first_at = now
        choice.last_at = now
        choice.delivered += token_ids
        self.output_tokens += len(token_ids)
        self._metrics.add("vllm:generation_tokens", len(token_ids))

    def _deliver(self, index: int, choice: _ChoiceProgress, delta: Delta, now: float) -> None:
        self._count_tokens(choice, delta.token_ids, now)
        if delta.finish_reason and self.job.item_ids_of:
            delta = delta._replace(item_ids=self.job.item_ids_of([choice.delivered])[0])
        self._inbox.items.append((index, delta))
        if self.try_write or delta.finish_reason or len(self._inbox.items) >= _DELTAS_PER_GATHERING:
            self._inbox.wake()
        if not self._reader_waits:
            self.buffered_bytes += len(delta.text) + _DELTA_BYTES
            if delta.logprobs:
                alternatives = self.job.prompts[0].sampling.logprobs or 0
                self.buffered_bytes += _DELTA_BYTES * len(delta.logprobs) * alternatives // 2
        if delta.finish_reason:
            self._count_finishes(
                index, delta.finish_reason, tokens := len(choice.delivered), 1, now
            )
            if tokens > 1:
                pace = (choice.last_at - choice.first_at) / (tokens - 1)
                self._metrics.observe("vllm:request_time_per_output_token_seconds", pace)

    def _deliver_beams(self, first_index: int, beams: list[Delta], now: float) -> None:
        """Each is a whole choice."""
        if self.job.item_ids_of:
            found = self.job.item_ids_of([beam.token_ids for beam in beams])
            beams = [beam._replace(item_ids=ids) for beam, ids in zip(beams, found, strict=True)]
        self._inbox.put(*enumerate(beams, first_index))
        if not self._reader_waits:
            self.buffered_bytes += sum(len(beam.text) + _DELTA_BYTES for beam in beams)
        self.stop_waiting()
        self._count_first_tokens(len(beams), now)
        alike = Counter((str(beam.finish_reason), beam.total_tokens) for beam in beams)
        for (reason, tokens), choices in alike.items():
            self.output_tokens += tokens * choices
            self._metrics.add("vllm:generation_tokens", tokens * choices)
            self._count_finishes(first_index, reason, tokens, choices, now)

    def _send_prompt(
        self, assignment: Assignment, prompt: Prompt, first_id: int, outputs: _Outputs | None
    ) -> None:
        job, engine, pool = self.job, assignment.engine, assignment.pool
        assert pool is not None
        scored = prompt.sampling.prompt_logprobs is not None
        first_choice = first_id - assignment.first_id
        generate = Generate(
            first_id=first_id,
            n=job.sequences_per_prompt,
            prompt=prompt.token_ids,
            sampling=prompt.sampling,
            destination=pool.address,
            outputs=outputs,
            search=prompt.search,
            images=prompt.images,
            adapter=job.adapter,
            priority=job.priority,
            salt=job.salt,
            shared_owner=assignment.first_id,
            team=self.team,
            is_timed=job.is_timed,
            waited_s=time.monotonic() - self.waiting_since,
            kv_source=assignment.source.address if assignment.source else None,
            prefill_engine=assignment.prefill.address if assignment.prefill else None,
        )
        opening = Open(
            first_id=first_id,
            n=job.sequences_per_prompt,
            prompt_tail=prompt.tail,
            text=job.text,
            engine=engine.address,
            reply_to=pool.reply_to,
            vocabulary=job.vocabulary,
            outputs=outputs,
            ranking=prompt.ranking,
            scored_prompt_start=int(prompt.token_ids[0]) if scored else None,
            event_templates=job.event_templates[first_choice : first_choice + job.n],
        )
        engine.send(generate)
        pool.send(opening)

    def _outputs(self, first: int) -> dict[int, list[int]]:
        samples = range(self.job.sequences_per_prompt)
        left = (self.unfinished.get(first + sample) for sample in samples)
        return {sample: one.delivered.copy() for sample, one in enumerate(left) if one}

    def _count_finishes(
        self, index: int, reason: str, tokens: int, choices: int, now: float
    ) -> None:
        """Of so many choices of one prompt, which have ended alike."""
        self.finish_reasons.add(reason)
        self._metrics.add("vllm:request_success", choices, reason)
        for name, value in (
            ("vllm:e2e_request_latency_seconds", now - self.arrived_at),
            ("vllm:request_prompt_tokens", len(self.job.prompts[index // self.job.n].token_ids)),
            ("vllm:request_generation_tokens", tokens),
        ):
            self._metrics.observe(name, value, times=choices)
