"""All the streams of one pool actor: token batches in, deltas and aborts out."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from engine.messages import BeamStep, BeamSteps, Finish, Survivors, TokenBatch
from postprocess.messages import Close, Delta, FormedEvent, Open
from postprocess.scores import ScoreRow
from postprocess.search import TextSearch
from postprocess.stops import Stops
from postprocess.stream import TextStream
from postprocess.vocabulary import Vocabulary

_log = logging.getLogger("rayloom")

Row = tuple[int, int, int]
_Stream = TextStream | TextSearch


@dataclass
class Outgoing:
    deltas_by_ingress: dict[int, list[Delta | FormedEvent]] = field(
        default_factory=lambda: defaultdict(list)
    )
    aborts_by_engine: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    survivors_by_engine: dict[int, list[Survivors]] = field(
        default_factory=lambda: defaultdict(list)
    )


@dataclass
class _Unclaimed:
    engine: int
    since: float
    rows: list[Row] = field(default_factory=list)
    steps: list[BeamStep] = field(default_factory=list)
    scores: list[ScoreRow] = field(default_factory=list)


class StreamTable:
    """The ingress writes to the pool and the engine at once, so tokens can outrun their `Open`.

    Tokens for an unknown sequence are therefore set aside. Those that came after its end rather
    than before its start are dropped when the engine confirms the abort, or else by `expire`.
    """

    def __init__(self, *vocabularies: Vocabulary) -> None:
        self._vocabularies = vocabularies
        self.streams: dict[int, _Stream] = {}
        self.unclaimed: dict[int, _Unclaimed] = {}
        # The ids of the searches that are over, and wait for `describe_some`.
        self.describing: deque[int] = deque()
        self.dropped_tokens = 0
        self._outgoing = Outgoing()

    def open(self, request: Open) -> None:
        vocabulary = self._vocabularies[request.vocabulary]
        if request.ranking:
            self._register(request.first_id, TextSearch(vocabulary, request, request.ranking))
            return
        stops = Stops(request.text)
        outputs = request.outputs or dict.fromkeys(range(request.n), ())
        for sample, delivered in outputs.items():
            scores_prompt = request.scored_prompt_start is not None and not (sample or delivered)
            stream = TextStream(vocabulary, request, stops, scores_prompt)
            if request.event_templates:
                stream.event_template = request.event_templates[sample]
            if delivered:
                stream.replay(delivered)
            self._register(request.first_id + sample, stream)

    def close(self, message: Close) -> None:
        for sequence_id in message.sequence_ids:
            if stream := self.streams.pop(sequence_id, None):
                self._outgoing.aborts_by_engine[stream.request.engine].append(sequence_id)

    def process(self, batch: TokenBatch, engine: int, now: float) -> None:
        if batch.scores is not None:
            for sequence_id, scores in groupby(batch.scores.tolist(), itemgetter(0)):
                if stream := self.streams.get(sequence_id):
                    stream.note(scores)
                else:
                    self.unclaimed.setdefault(sequence_id, _Unclaimed(engine, now)).scores += scores
        self._advance_searches(batch.beams or (), engine, now)
        columns = batch.sequence_ids.tolist(), batch.token_ids.tolist(), batch.finishes.tolist()
        self._advance(zip(*columns, strict=True), engine, now)

    def describe_some(self) -> None:
        """Do a few milliseconds of work for the next search in `describing`."""
        sequence_id = self.describing.popleft()
        if isinstance(search := self.streams.get(sequence_id), TextSearch):
            try:
                search.describe_some()
            except Exception:
                _log.exception("Could not describe the beams of sequence %d", sequence_id)
                search.fail("The beams could not be detokenized.")
            if search.finish_reason:
                self._report({sequence_id: search}, ended_in_engine={sequence_id})
            else:
                self.describing.append(sequence_id)

    def fail_where(self, affected: Callable[[Open], bool], cause: str) -> None:
        failed = {key: stream for key, stream in self.streams.items() if affected(stream.request)}
        for stream in failed.values():
            stream.fail(cause)
        self._report(failed, ended_in_engine=set())

    def expire(self, before: float) -> None:
        for sequence_id in [key for key, one in self.unclaimed.items() if one.since < before]:
            engine = self.unclaimed[sequence_id].engine
            self._outgoing.aborts_by_engine[engine].append(sequence_id)
            self._drop_unclaimed(sequence_id)

    def take_outgoing(self) -> Outgoing:
        outgoing, self._outgoing = self._outgoing, Outgoing()
        return outgoing

    def _register(self, sequence_id: int, stream: _Stream) -> None:
        self.streams[sequence_id] = stream
        if early := self.unclaimed.pop(sequence_id, None):
            if early.scores:
                stream.note(early.scores)
            self._advance_searches(early.steps, early.engine, early.since)
            self._advance(early.rows, early.engine, early.since)

    def _advance(self, rows: Iterable[Row], engine: int, now: float) -> None:
        touched: dict[int, _Stream] = {}
        ended_in_engine: set[int] = set()
        for row in rows:
            sequence_id, token_id, finish = row
            last = touched.get(sequence_id)
            if last and last.request.text.delta_per_token and not last.finish_reason:
                self._report({sequence_id: touched.pop(sequence_id)}, ended_in_engine)
            if (stream := self.streams.get(sequence_id)) is None:
                self._set_aside(row, engine, now)
                continue
            if finish and isinstance(stream, TextSearch) and stream.undescribed:
                continue  # The engine confirms the abort of a search that is over.
            touched[sequence_id] = stream
            if finish:
                ended_in_engine.add(sequence_id)
            if stream.finish_reason:
                self.dropped_tokens += finish < Finish.ABORTED
                continue
            try:
                stream.push(token_id, finish)
            except Exception:  # tokenizers raises plain Exceptions. One must not end all streams.
                _log.exception("Could not detokenize sequence %d", sequence_id)
                stream.fail("The output could not be detokenized.")
        self._report(touched, ended_in_engine)

    def _advance_searches(self, steps: Iterable[BeamStep], engine: int, now: float) -> None:
        for step in steps:
            if not isinstance(search := self.streams.get(step.sequence_id), TextSearch):
                early = self.unclaimed.setdefault(step.sequence_id, _Unclaimed(engine, now))
                # It is packed anew, so that it keeps no batch in the object store.
                early.steps += BeamSteps.pack([step]) or ()
                continue
            if search.undescribed:
                continue
            try:
                if survivors := search.advance(step):
                    self._outgoing.survivors_by_engine[engine].append(survivors)
            except Exception:
                _log.exception("Could not rank the beams of sequence %d", step.sequence_id)
                search.fail("The beams could not be ranked.")
            if search.finish_reason:
                over = {step.sequence_id} if step.candidates["finish"].all() else set()
                self._report({step.sequence_id: search}, ended_in_engine=over)
            elif search.undescribed:
                self.describing.append(step.sequence_id)
                self._outgoing.aborts_by_engine[engine].append(step.sequence_id)

    def _set_aside(self, row: Row, engine: int, now: float) -> None:
        sequence_id, _, finish = row
        if finish == Finish.ABORTED:
            self._drop_unclaimed(sequence_id)
        else:
            self.unclaimed.setdefault(sequence_id, _Unclaimed(engine, now)).rows.append(row)

    def _drop_unclaimed(self, sequence_id: int) -> None:
        if unclaimed := self.unclaimed.pop(sequence_id, None):
            self.dropped_tokens += len(unclaimed.rows)

    def _report(self, streams: dict[int, _Stream], ended_in_engine: set[int]) -> None:
        outgoing = self._outgoing
        for sequence_id, stream in streams.items():
            try:
                delta = stream.take_delta(sequence_id)
            except Exception:  # This parses the model's output, which a client can steer.
                _log.exception("Could not parse the output of sequence %d", sequence_id)
                stream.finish_reason = "broken"
                delta = Delta.empty(sequence_id, "broken")._replace(
                    stop_reason="The output could not be parsed."
                )
            event = stream.as_event(delta) if isinstance(stream, TextStream) else None
            outgoing.deltas_by_ingress[stream.request.reply_to].append(event or delta)
            if stream.finish_reason:
                del self.streams[sequence_id]
                if sequence_id not in ended_in_engine:
                    outgoing.aborts_by_engine[stream.request.engine].append(sequence_id)
