"""Load on a model whose versions change, and the calls that change them."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving.server import wait_until

PROMPTS = random_prompts([3, 9, 20, 5], vocabulary=SERVABLE_VOCABULARY)
LENGTH = 16
CONVERSATIONS = [f"conversation {number}" for number in range(40)]


def entry(version, model, **keys):
    return {"model": model, "served_model_name": "chat", "model_version": version, **keys}


class Load:
    """Users who stream again and again. Each answer must be that of the version that it names."""

    def __init__(self, server, references):
        self._server, self._done = server, threading.Event()
        self._expected = {
            version: [reference.greedy(prompt, LENGTH) for prompt in PROMPTS]
            for version, reference in references.items()
        }
        self.versions, self._users = [], []

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            self._users = [threads.submit(self._ask, number) for number in range(len(PROMPTS))]
            try:
                yield self
            finally:
                self._done.set()
        for user in self._users:
            user.result()

    def next_answers(self, number=12):
        """Counts the versions of so many answers that were asked for after this call."""
        start = len(self.versions) + len(PROMPTS)
        wait_until(lambda: self._have_answered(start + number), 300)
        return Counter(self.versions[start : start + number])

    def wait_for_only(self, version):
        wait_until(lambda: self.next_answers().keys() == {version}, 300)

    def _have_answered(self, number):
        for user in self._users:
            assert not user.done(), user.result()
        return len(self.versions) >= number

    def _ask(self, number):
        for conversation in cycle(CONVERSATIONS[number :: len(PROMPTS)]):
            chunks = list(
                self._server.complete(PROMPTS[number], LENGTH, stream=True, user=conversation)
            )
            [version] = {chunk.system_fingerprint for chunk in chunks}
            tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
            assert tokens == self._expected[version][number]
            self.versions.append(version)
            if self._done.wait(0.5):
                return


def set_shares(server, **shares):
    assert server.send("/v1/shares", {"model": "chat", "shares": shares})[0] == 200


def wait_for_shares(server, expected):
    """The proxy spreads these requests over the ingress replicas."""

    def shares():
        return {one["id"]: one["share"] for one in server.client.models.retrieve("chat").versions}

    wait_until(lambda: all(shares() == expected for _ in range(20)))
