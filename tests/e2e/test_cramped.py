"""Small prefill chunks, too few KV blocks and a short queue, behind Serve's default proxy."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.serving.server import Server, wait_until
from tests.bench.running import result_of
from tests.e2e.prompts import TEXTS


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        server.serve_run(
            fast_path=False,
            dtype="float32",
            max_model_len=96,
            max_num_batched_tokens=7,
            block_size=8,
            num_gpu_blocks_override=14,
            inline_batch_bytes=0,
            max_open_choices=20,
            max_body_bytes=10_000,
        )
        yield server


def test_it_says_once_how_to_turn_the_fast_path_on(server):
    wait_until(lambda: "slower path" in server.log)
    assert server.log.count("set RAY_SERVE_ENABLE_HA_PROXY=1") == 1


def test_small_prefill_chunks_equal_transformers(server, smollm):
    prompt = smollm.tokenizer.encode(TEXTS[4])
    assert len(prompt) > 7 * 7
    assert server.complete(prompt, 24).choices[0].token_ids == smollm.greedy(prompt, 24)
    assert server.total("inline_batches") == 0


def test_forced_preemption_equals_transformers(server, smollm):
    prompts = [smollm.tokenizer.encode(text) for text in TEXTS]
    with ThreadPoolExecutor(len(prompts)) as users:
        replies = list(users.map(lambda prompt: server.complete(prompt, 24), prompts))
    outputs = [reply.choices[0].token_ids for reply in replies]
    assert outputs == [smollm.greedy(prompt, 24) for prompt in prompts]
    assert server.total("preemptions") > 0
    server.wait_until_idle()


def test_a_request_may_fill_the_context_exactly(server):
    assert server.complete([7] * 90, 6).usage.total_tokens == 96
    assert server.complete([7] * 90, None).usage.total_tokens == 96


@pytest.mark.parametrize(
    "flags",
    ["--backend=openai", "--backend=openai-chat", "--random-token-ids", "--beam-width=2"],
)
def test_a_benchmark_that_fills_the_context_exactly_has_no_failure(server, tmp_path, flags):
    lengths = ["--random-prefix-len=20", "--random-input-len=72", "--random-output-len=4"]
    url = f"--base-url={server.url}/v1"
    result = result_of(tmp_path, "serve", url, "--num-prompts=3", *lengths, flags)
    assert (result["errors"], result["input_lens"]) == ([""] * 3, [92] * 3)
    assert result["output_lens"] == [8 if "beam" in flags else 4] * 3
    assert not any("counted" in warning or "usage" in warning for warning in result["warnings"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_until_its_client_leaves(server, stream):
    body = {"prompt": "Hello", "n": 500, "max_tokens": 90, "ignore_eos": True, "stream": stream}
    connection = server.begin(body)
    wait_until(lambda: server.total("waiting"))
    status, headers, reply = server.send("/v1/completions", {"prompt": "Hello", "n": 20})
    assert (status, headers["Retry-After"], json.loads(reply)["error"]["code"]) == (429, "1", 429)
    with pytest.raises(openai.RateLimitError):
        server.complete("Hello", 1, n=20, temperature=1)
    # A small request gets a place in the queue, and then blocks, ahead of the hundreds that wait.
    assert server.complete("Hello", 1).usage.completion_tokens == 1
    assert server.total("waiting") > 400
    connection.close()
    server.wait_until_idle()
    assert server.complete("Hello", 1, n=20, temperature=1).usage.completion_tokens == 20


def test_a_body_of_unknown_length_is_held_to_the_limit(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("POST", "/v1/completions", iter([b" " * 6000] * 2))
    assert connection.getresponse().status == 413
    connection.close()


def test_a_mistake_in_user_config_fails_the_deploy_by_name(server):
    """The last of this module, since its only ingress replica ends."""
    server.override("Ingress", user_config={"max_body_bytes": 1000, "max_promts": 1})
    wait_until(
        lambda: (
            "'max_promts' is not a limit" in (status := server.ask_probe("app_status"))
            and not status.startswith("RUNNING")
        ),
        120,
    )
