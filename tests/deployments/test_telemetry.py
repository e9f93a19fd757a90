"""Request lines, traces and an engine's own lines, through the app in one process."""

import asyncio
import re
import time
from dataclasses import replace
from unittest.mock import patch

import pytest

from deployments.api.tracing import Tracing
from deployments.config import Config
from deployments.engines.log_lines import ModelLabel, summary_lines, traffic_line
from engine.config import StartupError
from harness.engine.driving import generate, start
from harness.engine.footprint import bytes_held
from harness.models.embedding import save_embedder
from tests.collector import TRACE, TRACEPARENT, Collector
from tests.pipeline import Pipeline, app_of, call

SECRET = "words that stay out of the log"
COMPLETE = "/v1/completions"
BODY = {"prompt": SECRET, "max_tokens": 6, "ignore_eos": True, "temperature": 0}
STAGES = ["queue", "prefill", "decode"]


@pytest.fixture(scope="module")
def running_collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def collector(running_collector):
    """Each span has arrived by the time that its request has returned."""
    trace = Tracing.trace
    running_collector.spans.clear()
    with patch.object(Tracing, "trace", lambda self, record: (trace(self, record), self.flush())):
        yield running_collector


def observed_pipeline(model, endpoint, **settings):
    keys = {"served_model_name": "m", "enable_log_requests": True, "otlp_traces_endpoint": endpoint}
    return Pipeline(model, keys=keys, **settings)


@pytest.fixture(scope="module")
def observed(small_model, running_collector):
    return observed_pipeline(small_model.name, running_collector.endpoints["grpc"], max_num_seqs=1)


def request_lines(caplog):
    return [one.message for one in caplog.records if re.match(r"Request \S+: ", one.message)]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_trace_is_under_the_callers_span(small_model, collector, protocol, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    pipeline, began = (
        observed_pipeline(small_model.name, collector.endpoints[protocol]),
        time.time(),
    )
    reply = pipeline.post(COMPLETE, BODY, TRACEPARENT).json()
    request, stages = collector.request_and_stages()
    assert [stage.name for stage in stages] == STAGES
    assert began < request.began < request.ended < time.time()
    expected = {
        "service.name": "rayloom",
        "gen_ai.request.id": reply["id"],
        "gen_ai.response.model": "m",
        "gen_ai.usage.prompt_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.completion_tokens": 6,
        "gen_ai.request.max_tokens": 6,
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.latency.time_in_queue": pytest.approx(stages[0].ended - stages[0].began, abs=1e-5),
    }
    assert {name: request.attributes[name] for name in expected} == expected
    assert SECRET not in str(collector.spans)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETE, BODY | {"stream": True, "logprobs": 1, "echo": True}),
        (COMPLETE, BODY | {"prompt": ["a", "b"], "n": 2, "temperature": 1}),
        (COMPLETE, BODY | {"use_beam_search": True, "n": 3}),
        (COMPLETE, BODY | {"stop": list("aeiou")}),
        ("/v1/messages", {"max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/responses", {"max_output_tokens": 4, "input": "Hi", "stream": True}),
    ],
)
def test_every_kind_of_request_has_its_three_stages(observed, collector, path, body):
    assert observed.post(path, body, TRACEPARENT).status == 200
    assert [stage.name for stage in collector.request_and_stages()[1]] == STAGES


def test_a_clients_id_is_in_every_span(observed, collector):
    observed.post(COMPLETE, BODY, {"x-request-id": "abc"})
    ids = [span.attributes["http.request.header.x-request-id"] for span in collector.spans]
    assert ids == [["abc"]] * 4


def test_tracing_changes_no_answer(observed, pipeline, collector):
    body = BODY | {"prompt": [7] * 40, "logprobs": 2, "n": 2, "temperature": 1, "seed": 3}
    for _ in range(2):  # The second time, its prefix is cached.
        ours, plain = observed.ask(**body), pipeline.ask(**body)
        assert (ours["choices"], ours["usage"]) == (plain["choices"], plain["usage"])


def test_a_wait_for_the_one_slot_is_in_the_queues_span(observed, collector):
    other = {"traceparent": TRACEPARENT["traceparent"].replace(TRACE, "1" * 32)}
    observed.post_all([(COMPLETE, BODY | {"max_tokens": 40}, other), (COMPLETE, BODY, TRACEPARENT)])
    *_, decode_of_first = collector.request_and_stages("1" * 32)[1]
    queue_of_second, *_ = collector.request_and_stages()[1]
    assert queue_of_second.ended > (decode_of_first.began + decode_of_first.ended) / 2


def test_a_request_that_loses_its_engine_has_stages_for_each(observed, collector):
    observed.post_all([(COMPLETE, BODY | {"max_tokens": 20}, TRACEPARENT)], lose_after=8)
    request, stages = collector.request_and_stages()
    assert [stage.name for stage in stages] == STAGES * 2
    assert request.attributes["gen_ai.usage.completion_tokens"] == 20


def test_the_caller_decides_on_sampling_and_a_broken_header_starts_a_trace(observed, collector):
    observed.post(COMPLETE, BODY, {"traceparent": TRACEPARENT["traceparent"][:-1] + "0"})
    assert collector.spans == []
    observed.post(COMPLETE, BODY, {"traceparent": "nonsense"})
    assert [span.parent for span in collector.spans if span.name == "llm_request"] == [""]


def test_embeddings_have_no_decode(tmp_path, collector, caplog):
    model = save_embedder(tmp_path, "bert", {"pooling_mode": "mean"})
    pipeline = observed_pipeline(model, collector.endpoints["grpc"])
    before = pipeline.engine.snapshot
    reply = pipeline.post("/v1/embeddings", {"input": ["a", "b c"]}, TRACEPARENT).json()
    assert [stage.name for stage in collector.request_and_stages()[1]] == STAGES[:2]
    assert f"{reply['usage']['prompt_tokens']} tokens in" in request_lines(caplog)[0]
    assert traffic_line(before, pipeline.engine.snapshot, 2) == "1.0 inputs/s, 0 running, 0 waiting"


def test_each_request_has_one_line_without_its_text(observed, pipeline, collector, caplog):
    reply = observed.post(COMPLETE, BODY).json()
    observed.post(COMPLETE, BODY | {"model": f"{SECRET}\nINFO forged"})
    observed.post("/v1/models", None)
    pipeline.post(COMPLETE, BODY)
    answered, refused = request_lines(caplog)
    assert re.fullmatch(
        rf"Request {reply['id']}: 200 from {COMPLETE} in [\d.]+ s, model 'm', "
        rf"version {reply['system_fingerprint']}, "
        rf"{reply['usage']['prompt_tokens']} tokens in, 6 out, first after [\d.]+ s, "
        r"finished by length\.",
        answered,
    )
    assert re.fullmatch(rf"Request cmpl-\w+: 404 from {COMPLETE} in [\d.]+ s\.", refused)


def test_a_client_that_leaves_in_the_queue_has_a_line_and_a_trace(observed, collector, caplog):
    async def leave():
        async with app_of([observed]) as (api, _):
            request = asyncio.create_task(call(api, COMPLETE, BODY, TRACEPARENT))
            await asyncio.sleep(0.01)
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)

    asyncio.run(leave())
    request, stages = collector.request_and_stages()
    assert ([stage.name for stage in stages], request.is_error) == (["queue"], False)
    assert ": 499 from" in request_lines(caplog)[0]


@pytest.mark.parametrize(
    ("protocol", "endpoint", "words"),
    [
        ("grpc", "http://127.0.0.1:4318/v1/traces", "must look like grpc://"),
        ("http/protobuf", "grpc://127.0.0.1:4317", "must look like http://"),
        ("http/json", "http://127.0.0.1:4318/v1/traces", "use grpc or http/protobuf"),
    ],
)
def test_an_endpoint_of_the_wrong_protocol_is_refused(protocol, endpoint, words, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with pytest.raises(StartupError, match=f"otlp_traces_endpoint: .*{words}"):
        Config.parse({"model": "m", "otlp_traces_endpoint": endpoint})


def test_an_engines_summary_and_traffic(small_model):
    engine = start(small_model.name, max_model_len=100, block_size=16, num_gpu_blocks_override=30)
    summary = engine.summary
    assert summary.weight_bytes == pytest.approx(bytes_held(engine.executor.runner.model), rel=0.05)
    summary = replace(summary, weight_bytes=2**29, host_tier_bytes=2**31)
    assert summary_lines(ModelLabel("m", "hermes"), 7, summary, 2) == (
        "Engine 7 of m is ready after 2 s.\n"
        f"  Device      {summary.device}\n"
        "  dtype       float32\n"
        "  Weights     0.5 GiB\n"
        "  Context     100 tokens\n"
        "  KV cache    480 tokens, enough for 4 requests of 100 tokens\n"
        "  KV on host  2 GiB\n"
        "  Tool calls  hermes"
    )
    before = engine.snapshot
    assert traffic_line(before, before, 10) is None
    for _ in range(2):
        generate(engine, [{"prompt": list(range(5, 45)), "max_tokens": 10}])
    assert traffic_line(before, engine.snapshot, 10) == (
        "4.8 prompt tokens/s, 2.0 output tokens/s, 0 running, 0 waiting, KV cache 0.0% used, "
        "prefix cache hits 40.0%"
    )
