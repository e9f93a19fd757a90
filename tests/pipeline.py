"""Bodies to replies, through the ingress's code, an engine and a pool table, with no Ray."""

import json
from collections import defaultdict
from types import SimpleNamespace

from deployments.api.reading.tasks import ReaderSetup, Task, TaskRunner
from deployments.api.replies.openai import ChatReply, CompletionReply
from deployments.config import Config
from deployments.metrics.tally import Tally
from deployments.model_card import load_preprocessing, read_model
from deployments.transport.backlog import Backlog
from deployments.transport.generation import Generation, GenerationFailed, Placement, Stuck
from engine.messages import Abort
from postprocess.messages import Open
from postprocess.table import StreamTable
from postprocess.vocabulary import Vocabulary
from tests.engine.driving import start


class Pipeline:
    def __init__(self, model, template=None, keys=None, **settings):
        """`keys` are the server's, and `settings` the engine's."""
        config = Config(model=str(model), max_model_len=1024, chat_template=template, **keys or {})
        card, tokenizer = read_model(config)
        vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str())
        token_bytes = vocabulary.for_grammars(card.vocab_size, card.eos_token_ids)
        self.engine = start(
            model,
            None,
            token_bytes,
            max_model_len=1024,
            **{"num_gpu_blocks_override": 2000} | settings,
        )
        self.table = StreamTable(vocabulary)
        self._room = (room := self.engine.snapshot.room)._replace(kv_blocks=room.kv_blocks // 2)
        encoder, family = load_preprocessing(config, tokenizer)
        setup = ReaderSetup(
            config=config, card=card, encoder=encoder, family=family, packed_tokens=b""
        )
        self._runner = TaskRunner(setup, lambda field: None)
        self.jobs = self._runner._jobs
        self._next_id = 0

    def ask(self, **body):
        return self.ask_all([body])[0]

    def ask_all(self, bodies, lose_after=None):
        """Whole replies, or lists of chunks. After so many steps, all go on from what they have."""
        flights, routes, updates = list(map(self._prepare, bodies)), {}, defaultdict(list)

        def place():
            routes.clear()
            for generation, _, _ in flights:
                generation.withdraw()
                routes.update(dict.fromkeys(generation.start(self._placement()), generation))

        place()
        steps = 0
        while not self.engine.idle:
            self._pass_on(self.engine.step())
            while self.table.describing:
                self.table.describe_some()
            outgoing = self.table.take_outgoing()
            for message in (*outgoing.survivors_by_engine[0], Abort(outgoing.aborts_by_engine[0])):
                self._pass_on(self.engine.receive(message))
            for delta in outgoing.deltas_by_ingress[0]:
                if delta.sequence_id not in routes:
                    continue
                if delta.finish_reason in ("stuck", "error"):
                    raise Stuck(delta.stop_reason)
                if delta.finish_reason == "broken":
                    raise GenerationFailed(delta.stop_reason)
                (generation := routes[delta.sequence_id]).receive(delta, 0)
                updates[generation] += generation._inbox.items
                generation._inbox.items.clear()
            if (steps := steps + 1) == lose_after:
                place()
        assert self.engine.snapshot.stats()["kv_blocks_used"] == len(self.table.streams) == 0
        return [
            (_chunks if streamed else _whole)(reply, updates[generation])
            for generation, reply, streamed in flights
        ]

    def _prepare(self, body):
        chat = "messages" in body
        route, data = "chat" if chat else "completion", json.dumps(body).encode()
        prepared = self._runner.run(Task(route, data, self._room))
        reply = (ChatReply if chat else CompletionReply)("model", prepared, "id")
        return Generation("id", prepared.job, 0, Tally()), reply, prepared.options.stream

    def _placement(self):
        def member(send):
            return SimpleNamespace(
                address=0, reply_to=0, open_sequences=0, backlog=Backlog(), send=send
            )

        self._next_id += 10**6
        engine = member(lambda message: self._pass_on(self.engine.receive(message)))
        pool = member(
            lambda one: (self.table.open if isinstance(one, Open) else self.table.close)(one)
        )
        return Placement(self._next_id, engine, pool)

    def _pass_on(self, batches):
        for batch in batches.values():
            self.table.process(batch, 0, 0)


def _whole(reply, updates):
    reply.gather(updates)
    return json.loads(b"".join(reply.whole()))


def _chunks(reply, updates):
    *events, done, _ = b"".join([*reply.events(updates), reply.closing()]).split(b"\n\n")
    assert done == b"data: [DONE]"
    return [json.loads(event.removeprefix(b"data: ")) for event in events]
