"""Events that the pool forms, and that the ingress writes without waking their request's task."""

import asyncio
import re
import socket

import pytest
import uvicorn
import uvloop

from deployments.api.protocols.completions.replies import CompletionReply
from deployments.api.replies.writer import ReplyWriter
from deployments.transport.failures import Failure
from postprocess.messages import Delta, Markup, Open, TextParams
from postprocess.stream import TextStream
from tests.deployments.loops import in_event_loop
from tests.deployments.test_dispatcher import Stage
from tests.reading import path_of

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
BODIES = [
    {"prompt": "a"},
    {"prompt": ["a", "b"], "n": 2, "echo": True, "stream_options": {"include_usage": True}},
    {"prompt": "a", "stop": ["e t", "zz"], "skip_special_tokens": False},
    CHAT,
    CHAT | {"n": 3, "tools": [{"type": "function", "function": {"name": "f"}}]},
]


@pytest.mark.parametrize("lose_after", [None, 7])
@pytest.mark.parametrize("body", BODIES, ids=lambda body: "+".join(body))
def test_they_are_the_bytes_that_the_ingress_would_form(pipeline, monkeypatch, body, lose_after):
    body = body | {"stream": True, "max_tokens": 40, "temperature": 2, "seed": 1}

    def stream():
        [answer] = pipeline.post_all([(path_of(body), body)], lose_after)
        same = re.sub(rb'"id":"[^"]*"|"created":\d+|"cached_tokens":\d+', b"", answer.body)
        # The choices of one step come in any order.
        return sorted(same.split(b"\n\n"), key=lambda event: re.findall(rb'"index":\d+', event))

    written, try_write = [], ReplyWriter.try_write
    monkeypatch.setattr(ReplyWriter, "try_write", lambda *a: written.append(a[1]) or try_write(*a))
    by_the_pool, count = stream(), len(written)
    monkeypatch.setattr(CompletionReply, "event_templates", lambda _: [])
    assert by_the_pool == stream()
    assert len(written) == count
    assert b"".join(written).count(b"data: {") > len(by_the_pool) / 2


@pytest.mark.parametrize("include_reasoning", [True, False])
def test_reasoning_has_a_template_of_its_own(pipeline, include_reasoning):
    body = CHAT | {"stream": True, "include_reasoning": include_reasoning}
    reply, text = pipeline.reading.read(body).reply, 'say "é\\\n'
    object.__setattr__(reply._job, "text", TextParams(markup=Markup()))
    request = Open(first_id=0, n=1, prompt_tail=[], text=TextParams(), engine=0, reply_to=0)
    stream = TextStream(pipeline.table._vocabularies[0], request, None)
    [stream.event_template], first = reply.event_templates(), Delta.empty(0)
    assert stream.as_event(first) is None
    list(reply.events([(0, first)]))
    delta = first._replace(reasoning=text, token_ids=[5])
    assert stream.as_event(delta) == (0, [5], b"".join(reply.events([(0, delta)])))
    assert stream.as_event(delta._replace(text=text)) is None


@in_event_loop
async def test_none_passes_earlier_output_and_a_stalled_client_is_cut_off():
    async with Stage(max_stream_buffer_bytes=50) as stage:
        stage.engine()
        generation, written, has_room = await stage.start(), [], True
        generation.try_write = lambda event: has_room and not written.append(event)
        reader, sequence_id = aiter(generation), generation.assignment.first_id

        async def next_after(*parcels):
            nonlocal has_room
            waiting = asyncio.ensure_future(anext(reader))
            await asyncio.sleep(0)
            for parcel in parcels:
                has_room = parcel != [b"no room"]
                rows = [(sequence_id, [7], one) if type(one) is bytes else one for one in parcel]
                stage.dispatcher._take_deltas(rows)
            return await waiting

        delta = Delta(sequence_id, "x", [7], 0, None, None)
        assert await next_after([b"a", b"b"], [b"no room"]) == [b"no room"]
        assert await next_after([b"no room"], [b"c"], [b"d", delta], [b"e"]) == [
            b"d",
            (0, delta),
            b"e",
        ]
        assert (written, generation.output_tokens) == ([b"ab", b"no roomc"], 8)
        stage.dispatcher._take_deltas([(sequence_id, [7], b"x" * 20)] * 9)
        assert len(await anext(reader)) == 3
        with pytest.raises(Failure, match="too slowly"):
            await anext(reader)


def test_a_write_that_uvicorn_has_no_room_for_is_called_off_whole():
    events = [b"%09d\n" % number * 10_000 for number in range(200)]
    refused = []

    async def app(scope, receive, send):
        writer = ReplyWriter(send)
        await writer.events(())
        for event in events:
            if not writer.try_write(event):
                refused.append(event)
                await writer.events([event])
        await writer.events((), are_last=True)

    async def read_through_uvicorn(listener):
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        incoming, outgoing = await asyncio.open_connection(*listener.getsockname())
        outgoing.write(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        received, server.should_exit = await incoming.read(), True
        outgoing.close()
        await serving
        return received

    with socket.create_server(("127.0.0.1", 0)) as listener:
        received = uvloop.run(read_through_uvicorn(listener))
    assert b"".join(re.findall(rb"\d{9}\n", received)) == b"".join(events)
    assert 0 < len(refused) < len(events)
