"""Requests and connections that must not harm others."""

import json
import socket

import openai
import pytest

from harness.inputs.deep_grammars import chained_refs
from harness.serving.server import wait_until
from tests.e2e.guarded.conftest import KEY


def test_a_grammar_that_crashes_its_compiler_leaves_the_ingress_and_its_streams(server, reference):
    [ingress] = server.descendants("rayloom:Ingress")
    stream = server.complete([5], 100, stream=True)
    with pytest.raises(openai.BadRequestError, match="structured_outputs: nests too deeply"):
        server.complete("a", 1, ignore_eos=False, structured_outputs=chained_refs(5000))
    tokens = [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert tokens == reference.greedy([5], 100)
    assert server.descendants("rayloom:Ingress") == [ingress]


@pytest.mark.parametrize("name", ["x-request-id", "x-request-timeout-seconds", "x-session-id"])
def test_a_header_in_latin_1_does_no_harm(server, name):
    assert server.send("/v1/completions", {"prompt": "a"}, {name: "caf\xe9"})[0] == 200


@pytest.mark.usefixtures("slow_steps")
def test_no_header_keeps_an_abandoned_request_running(server):
    headers = {"Authorization": f"Bearer {KEY}", "x-request-disconnect-disabled": "?1"}
    connection = server.begin({"prompt": [5], "max_tokens": 1900, "ignore_eos": True}, headers)
    wait_until(lambda: server.total("running"))
    connection.close()
    server.wait_until_idle()


def test_a_connection_that_stalls_in_its_headers_or_its_body_is_closed(server):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
    connections = []
    for sent in ("", head, head + "Content-Length: 99\r\n\r\n{"):
        connections.append(socket.create_connection(("127.0.0.1", server.port), timeout=30))
        connections[-1].sendall(sent.encode())
    for connection in connections:
        with connection:
            answer = connection.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 408")
    assert "paused for 5 s" in json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["message"]


def test_a_large_reply_arrives_whole(server):
    body = {"prompt": [[300] * 1900], "n": 4, "max_tokens": 1, "echo": True, "logprobs": 20}
    status, headers, reply = server.send("/v1/completions", body)
    assert (status, headers["transfer-encoding"]) == (200, "chunked")
    lengths = [len(one["logprobs"]["top_logprobs"]) for one in json.loads(reply)["choices"]]
    assert lengths == [1901] * 4
