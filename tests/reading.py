"""Reads request bodies as an ingress does, with no engine behind it."""

import json

from deployments.api.reading.tasks import ModelSetup, Outlook, Task, TaskRunner
from deployments.model_card import load_preprocessing, read_model
from engine.snapshot import Room

ROOM = Room(max_model_len=32000, max_beams=1024, kv_blocks=2000)


def setup_of(config, **changes):
    card, tokenizer = read_model(config)
    config = config.model_copy(update={"runner": "pooling" if card.embedding else "generate"})
    encoder, family = load_preprocessing(config, tokenizer)
    parts = {"config": config, "card": card, "encoder": encoder, "family": family}
    return ModelSetup(**parts | changes)


def path_of(body):
    """Of the two routes that most tests use."""
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


class Reading:
    def __init__(self, setup, room=ROOM):
        self.setup, self._room = setup, room
        self._runner = TaskRunner([setup], lambda field: None)
        [self.builder] = self._runner.builders

    def read(self, body, path=None, image_sizes=None):
        data = json.dumps(body).encode()
        task = Task(path or path_of(body), data, [Outlook(self._room)], "id", image_sizes)
        outcome = self._runner.run(task).outcome
        return json.loads(outcome) if isinstance(outcome, bytes) else outcome

    def job(self, body, path=None):
        return self.read(body, path).job

    def tokenize(self, body):
        return self.read(body, "/tokenize")["tokens"]

    def detokenize(self, tokens):
        return self.read({"tokens": list(map(int, tokens))}, "/detokenize")["prompt"]
