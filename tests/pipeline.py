"""Bodies to replies, through the ingress's code, an engine and a pool table, with no Ray."""

import json
from collections import defaultdict
from types import SimpleNamespace

from deployments.api.jobs.builder import JobBuilder
from deployments.api.replies import ChatReply, CompletionReply
from deployments.config import Config
from deployments.metrics.tally import Tally
from deployments.model_card import load_preprocessing, read_model
from deployments.transport.generation import Generation, Placement, Stuck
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
        blocks = self.engine.scheduler.kv.capacity // 2
        self.jobs = JobBuilder(config, card, *load_preprocessing(config, tokenizer), lambda: blocks)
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
            outgoing = self.table.take_outgoing()
            for message in (*outgoing.survivors_by_engine[0], Abort(outgoing.aborts_by_engine[0])):
                self._pass_on(self.engine.receive(message))
            for delta in outgoing.deltas_by_ingress[0]:
                if delta.sequence_id not in routes:
                    continue
                if delta.finish_reason in ("stuck", "error"):
                    raise Stuck(delta.stop_reason)
                (generation := routes[delta.sequence_id]).receive(delta, 0)
                updates[generation] += generation._inbox.items
                generation._inbox.items.clear()
            if (steps := steps + 1) == lose_after:
                place()
        assert self.engine.snapshot.stats()["kv_blocks_used"] == len(self.table.streams) == 0
        return [
            _chunks(reply, updates[generation])
            if streamed
            else json.loads(json.dumps(reply.whole(updates[generation])))
            for generation, reply, streamed in flights
        ]

    def _prepare(self, body):
        chat = "messages" in body
        request, job = (self.jobs.chat if chat else self.jobs.completion)(json.dumps(body).encode())
        reply = (ChatReply if chat else CompletionReply)("model", request, job, "id")
        return Generation("id", job, 0, Tally()), reply, request.stream

    def _placement(self):
        def member(send):
            return SimpleNamespace(address=0, reply_to=0, open_sequences=0, send=send)

        self._next_id += 10**6
        engine = member(lambda message: self._pass_on(self.engine.receive(message)))
        pool = member(
            lambda one: (self.table.open if isinstance(one, Open) else self.table.close)(one)
        )
        return Placement(self._next_id, engine, pool)

    def _pass_on(self, batches):
        for batch in batches.values():
            self.table.process(batch, 0, 0)


def _chunks(reply, updates):
    *events, done, _ = (b"".join(reply.events([one]) for one in updates) + reply.closing()).split(
        b"\n\n"
    )
    assert done == b"data: [DONE]"
    return [json.loads(event.removeprefix(b"data: ")) for event in events]
