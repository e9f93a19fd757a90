"""The sender, on an app that is busy, answers out of order and loses connections."""

import asyncio
import json
import os
import random
import socket
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.server_folder import private_folder
from rayloom import AppError, sender
from rayloom.sender import Request, Sender, wait_for
from rayloom.transports import BySocket


class Moody:
    """It gives each body back, in two pieces."""

    def __init__(self, seed, trouble):
        self._random, self._trouble = random.Random(seed), trouble
        self.open = self.most_open = 0

    async def call(self, path, bodies, key):
        waiting = self._random.sample(list(enumerate(bodies)), len(bodies))
        self.open += len(waiting)
        self.most_open = max(self.most_open, self.open)
        try:
            while waiting:
                index, body = waiting[-1]
                await asyncio.sleep(0)
                if is_taken := self._random.random() >= self._trouble:
                    yield [(index, 200, body[:3], False)]
                if self._random.random() < self._trouble / 4:
                    raise ConnectionError("lost")
                waiting.pop()
                self.open -= 1
                yield [(index, 200, body[3:], True) if is_taken else (index, 429, b"full", True)]
        finally:
            self.open -= len(waiting)


def ask_all(app, count, window):
    answers, client = [], Sender(lambda: app, "", window)
    requests = [Request({"number": number}) for number in range(count)]
    wait_for(client.ask_all("/", count, requests.__getitem__, lambda *one: answers.append(one)))
    assert client._own()[1]._used == 0
    return answers


@settings(max_examples=30)
@given(st.integers(), st.integers(0, 300), st.integers(1, 300), st.sampled_from([0, 0.3]))
def test_each_request_gets_its_own_answer_once_within_the_window(seed, count, window, trouble):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sender, "_FIRST_PAUSE_S", 0)
        answers = ask_all(app := Moody(seed, trouble), count, window)
    assert Counter(index for index, _ in answers) == Counter(range(count))
    assert all(answer == {"number": index} for index, answer in answers)
    assert app.most_open <= window


def test_it_gives_up_on_an_app_that_takes_nothing(monkeypatch):
    monkeypatch.setattr(sender, "PATIENCE_S", 0.05)
    with pytest.raises(AppError, match=r"taken no request for 0\.05 s: (full|lost)"):
        ask_all(Moody(0, 1), 3, 8)


def test_a_stream_that_breaks_off_is_not_sent_again():
    class Breaking:
        async def call(self, path, bodies, key):
            yield [(0, 200, b': keep-alive\n\ndata: {"a"', False), (0, 200, b":1}\n\n", False)]
            raise ConnectionError("lost")

    events = []

    async def read():
        async for event in Sender(Breaking, "", 1).stream("/", {"stream": True}):
            events.append(json.dumps(event))

    with pytest.raises(AppError, match="broke off: lost"):
        asyncio.run(read())
    assert events == ['{"a": 1}']


def test_nothing_goes_to_a_socket_in_another_users_folder(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda own=os.getuid: own() + 1)
    with (
        private_folder() as folder,
        socket.create_server(f"{folder}/relay", family=socket.AF_UNIX) as listener,
    ):
        with pytest.raises(AppError, match="has ended"):
            ask_all(BySocket(f"{folder}/relay"), 1, 1)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
