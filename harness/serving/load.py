"""Many users at once, for tests and benchmarks. It speaks plain HTTP to a loopback server."""

import asyncio
import contextlib
import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile

import aiohttp


@dataclass
class Outcome:
    body: dict
    began: float = field(default_factory=time.monotonic)
    first_at: float | None = None
    ended: float | None = None
    status: int | None = None
    # The server's own error, or else what broke the connection.
    error: str | None = None
    broken: bool = False
    hung_up: bool = False
    texts: dict = field(default_factory=lambda: defaultdict(str))
    token_ids: dict = field(default_factory=lambda: defaultdict(list))
    finishes: list = field(default_factory=list)
    tokens: int = 0
    # The attempts at other nodes that broke before this one.
    earlier: list = field(default_factory=list)

    @property
    def answer(self):
        return dict(self.texts), dict(self.token_ids), sorted(self.finishes), self.tokens

    def take(self, chunk):
        self.first_at = self.first_at or time.monotonic()
        if "error" in chunk:
            self.error = chunk["error"]["message"]
        if chunk.get("usage"):
            self.tokens = chunk["usage"]["completion_tokens"]
        for choice in chunk.get("choices", ()):
            self.texts[choice["index"]] += choice["text"]
            self.token_ids[choice["index"]] += choice.get("token_ids", ())
            if choice["finish_reason"]:
                self.finishes.append((choice["index"], choice["finish_reason"]))


def completion(prompt, max_tokens, **fields):
    """Streamed, greedy and through EOS unless the fields say otherwise.

    Some fields are for the client: `api_key`, `hang_up_after` chunks, and `upload_s` for the body.
    """
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True} | fields
    return body | ({"stream_options": {"include_usage": True}} if body["stream"] else {})


async def _slowly(data, seconds):
    yield data[:1]
    await asyncio.sleep(seconds)
    yield data[1:]


async def send(session, url, outcome):
    body = outcome.body.copy()
    headers = {"x-api-key": body.pop("api_key", "none")}
    data = json.dumps(body).encode()
    if "upload_s" in body:
        data = _slowly(data, body["upload_s"])
    try:
        async with session.post(f"{url}/v1/completions", data=data, headers=headers) as reply:
            outcome.status = reply.status
            if reply.content_type == "application/json":
                outcome.take(await reply.json())
            elif reply.status == 200:
                await _read_stream(reply, outcome)
            else:
                raise aiohttp.ClientError(f"the proxy answered {reply.status}")
    except (aiohttp.ClientError, TimeoutError) as error:
        outcome.error, outcome.broken = repr(error), True
    outcome.ended = time.monotonic()


async def _read_stream(reply, outcome):
    chunks = 0
    async for line in reply.content:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            outcome.take(json.loads(line[6:]))
            if (chunks := chunks + 1) == outcome.body.get("hang_up_after"):
                outcome.hung_up = True
                return
    raise aiohttp.ClientError("the stream ended without [DONE]")


def run_users(url, bodies, users, outcomes=None, pause_s=0, refused_wait_s=0):
    """Each user sends the next body when its last is answered. `outcomes` fills as they go.

    With a list of URLs, requests take them in turn, and one that breaks is sent to the next.
    """
    urls = [url] if isinstance(url, str) else url
    bodies, outcomes = iter(bodies), [] if outcomes is None else outcomes

    async def user(session):
        for body in bodies:
            place, first = len(outcomes), len(outcomes) % len(urls)
            outcomes.append(outcome := Outcome(body))
            for node in urls[first:] + urls[:first]:
                if outcome.broken:
                    outcomes[place] = outcome = Outcome(body, earlier=[*outcome.earlier, outcome])
                await send(session, node, outcome)
                if not outcome.broken:
                    break
            wait_s = refused_wait_s if outcome.status == 429 else pause_s
            await asyncio.sleep(0.5 if outcome.broken else wait_s)

    async def everyone():
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(total=400)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            await asyncio.gather(*(user(session) for _ in range(users)))

    asyncio.run(everyone())
    return outcomes


@contextlib.contextmanager
def in_background(url, bodies, users, **pauses):
    """Gives the outcomes so far. Leaving the block waits for the requests in flight."""
    done, outcomes = threading.Event(), []
    bodies = takewhile(lambda _: not done.is_set(), bodies)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_users, url, bodies, users, outcomes, **pauses)
        try:
            yield outcomes
        finally:
            done.set()
        running.result()
