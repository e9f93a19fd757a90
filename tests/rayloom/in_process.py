"""An `LLM` on the app of `tests/pipeline.py`. Its calls come as they would by handle."""

import asyncio
from concurrent.futures import Future
from contextlib import contextmanager

from deployments.api.calls import answer_call
from rayloom import LLM
from rayloom.client import Client
from rayloom.sender import Sender, submit
from tests.pipeline import app_of


class Direct:
    def __init__(self, api):
        self._api = api

    def call(self, path, bodies, key):
        return answer_call(self._api.app, path, bodies, key)

    async def close(self):
        pass


def llm_on(transport, key="", max_concurrency=1024, adapter_folder=None):
    return LLM._of(Client(Sender(lambda: transport, key, max_concurrency), adapter_folder), None)


@contextmanager
def llm_of(pipeline, **options):
    """At the end, the engine and the pool must hold nothing of any request."""
    started, is_over = Future(), False

    async def run():
        async with app_of([pipeline]) as (api, [actors]):
            started.set_result(api)
            while not is_over:
                await actors.step()
                await asyncio.sleep(0 if actors._actor.has_work else 0.002)

    app = submit(run())
    app.add_done_callback(lambda _: started.done() or started.set_exception(app.exception()))
    try:
        with llm_on(Direct(started.result()), **options) as llm:
            yield llm
    finally:
        is_over = True
        app.result()
