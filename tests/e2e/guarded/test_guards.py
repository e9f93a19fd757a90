"""Keys, CORS, limits and a fuzzer, on a server of a tiny model."""

import json
import resource
import urllib.error
import urllib.request
from itertools import product

import jsonschema
import openai
import psutil
import pytest

from harness.inputs.limits import cap_memory, over_the_limits
from tests.e2e.fuzzing import POOLING_PATHS, fuzz
from tests.e2e.guarded.conftest import KEY, ORIGIN
from tests.schemas import SCHEMAS


def test_a_key_is_needed_on_the_replicas_own_port_too(server):
    [ingress] = server.descendants("rayloom:Ingress")
    listening = {
        one.laddr.port for one in ingress.net_connections() if one.status == psutil.CONN_LISTEN
    }
    for port in (server.port, min(listening & set(server.replica_ports))):
        client = server.client.with_options(base_url=f"http://127.0.0.1:{port}/v1")
        assert client.completions.create(model="", prompt="a", max_tokens=1).choices
        for wrong in ("none", KEY[:-1], KEY + "a"):
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key=wrong).completions.create(model="", prompt="a")
    anonymous = {"Authorization": ""}
    assert [server.send(path, {}, anonymous)[0] for path in ("/tokenize", "/detokenize")] == [
        401
    ] * 2
    assert [
        server.send(path, None, anonymous)[0] for path in ("/v1/models", "/health", "/docs")
    ] == [401, 200, 200]


def test_only_a_listed_origin_may_call_from_a_page(server):
    def preflight(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        request = urllib.request.Request(
            f"{server.url}/v1/completions", None, headers, method="OPTIONS"
        )
        with urllib.request.urlopen(request) as reply:
            return reply.headers["Access-Control-Allow-Origin"]

    assert preflight(ORIGIN) == ORIGIN
    with pytest.raises(urllib.error.HTTPError, match="400"):
        preflight("http://other.test")


@pytest.fixture
def capped_ingress(server):
    [ingress] = server.descendants("rayloom:Ingress")
    usual = ingress.rlimit(resource.RLIMIT_DATA)
    cap_memory(ingress)
    yield
    ingress.rlimit(resource.RLIMIT_DATA, usual)


@pytest.mark.usefixtures("capped_ingress")
def test_each_limit_refuses_under_a_memory_cap_beside_a_stream(server, reference):
    expected = reference.greedy([5], 100)
    for name, route, body, words in over_the_limits():
        stream = server.complete([5], 100, stream=True)
        status, _, reply = server.send(route, body)
        assert (name, status) == (name, 400)
        assert words in json.loads(reply)["error"]["message"]
        assert [token for chunk in stream for token in chunk.choices[0].token_ids] == expected


def test_two_hundred_samples_of_varied_schemas_validate(server):
    for schema, seed in product(SCHEMAS, range(5)):
        fields = {"n": 4, "seed": seed, "temperature": 1, "ignore_eos": False}
        for choice in server.complete(
            "Say:", 200, structured_outputs={"json": schema}, **fields
        ).choices:
            jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize("examples", [20, pytest.param(100, marks=pytest.mark.long)])
def test_a_fuzzer_finds_no_5xx_and_no_answer_outside_the_description(server, tmp_path, examples):
    before = server.total("generated_tokens")
    fuzz(server, tmp_path, f"--max-examples={examples}", f"--exclude-path-regex={POOLING_PATHS}")
    assert server.total("generated_tokens") > before


def test_the_key_is_in_no_log(server):
    bodies = [{"prompt": "a", "max_tokens": 1}, b"{"]
    assert [server.send("/v1/completions", body)[0] for body in bodies] == [200, 400]
    logs = [file for file in server.home.glob("ray/session_latest/logs/**/*") if file.is_file()]
    assert len(logs) > 5
    assert [file.name for file in logs if KEY.encode() in file.read_bytes()] == []
    assert KEY not in server.log
