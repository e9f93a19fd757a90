"""One `serve run` with a tiny model that chats, all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import psutil
import pytest

from harness.inputs.batches import assert_whole, command, mixed_batch, run_until
from harness.models.embedding import MINILM, MS_MARCO, cross_encoder, sentence_transformer, texts_of
from harness.serving import paced
from harness.serving.server import Server, wait_until
from tests.e2e.fuzzing import POOLING_PATHS, fuzz
from tests.e2e.stopping import assert_a_signal_drains

KEY, TEXTS = "secret", texts_of(8, 40)
# It keeps the engine busy for several seconds.
LONG = {"model": "embedder", "input": texts_of(8, 150, seed=1) * 40, "truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def server(small_model):
    with Server(api_key=KEY) as server:
        server.run_in_every_process(paced)
        paced.set_shortest_step(server, 0)
        models = [
            {"model": small_model.name, "served_model_name": "chat"},
            {
                "model": MINILM,
                "served_model_name": "embedder",
                "max_queue_length": 8,
                "max_num_seqs": 16,
            },
            {"model": MS_MARCO, "served_model_name": "ranker"},
        ]
        server.serve_run(
            model=None,
            models=models,
            dtype="float32",
            api_key=KEY,
            engine_cpus=0.3,
            shutdown_timeout_s=5,
        )
        wait_until(lambda: all(map(server.is_healthy, ("chat", "embedder", "ranker"))), 300)
        # The two engines without a KV cache are told apart by which of them this reaches.
        assert server.send("/classify", {"input": "a"})[0] == 200
        [server.ranker_pid] = [one["pid"] for one in server.engines() if one["embedded_inputs"]]
        yield server


def embed(server, texts):
    return np.array(
        [
            one.embedding
            for one in server.client.embeddings.create(model="embedder", input=texts).data
        ]
    )


def embedder(server):
    [stats] = [
        one for one in server.engines() if not one["kv_blocks"] and one["pid"] != server.ranker_pid
    ]
    return stats


def test_both_answer_at_once_and_each_has_its_own_metrics(server, small_model):
    def counts():
        names = "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
        return np.ravel([server.metrics(*names, model_name=one) for one in ("chat", "embedder")])

    assert [model.id for model in server.client.models.list()] == ["chat", "embedder", "ranker"]
    before, library = counts(), sentence_transformer(MINILM)
    with ThreadPoolExecutor(8) as users:
        vectors = [users.submit(embed, server, some) for some in (TEXTS[:3], TEXTS[3:])]
        completion = users.submit(server.complete, [5, 6], 20)
    assert completion.result().choices[0].token_ids == small_model.greedy([5, 6], 20)
    found = np.concatenate([one.result() for one in vectors])
    np.testing.assert_allclose(found, library.encode(TEXTS), atol=1e-4)
    embedded = sum(map(len, library.tokenizer(TEXTS).input_ids))
    assert (counts() - before).tolist() == [2, 20, embedded, 0]


def test_coheres_clients_get_the_scores_of_sentence_transformers(server):
    query, library = "What does a loom weave?", cross_encoder(MS_MARCO)
    documents = [*TEXTS, "A loom weaves cloth.", "Many threads. " * 300]
    expected = library.predict([(query, text) for text in documents])
    before = server.metric("vllm:prompt_tokens_total", model_name="ranker")
    for client in (cohere.Client, cohere.ClientV2):
        reply = client(KEY, base_url=server.url).rerank(
            model="ranker", query=query, documents=documents
        )
        order = [one.index for one in reply.results]
        assert order == np.argsort(-expected).tolist()
        found = [one.relevance_score for one in reply.results]
        np.testing.assert_allclose(found, expected[order], atol=1e-4)
    counted = server.metric("vllm:prompt_tokens_total", model_name="ranker") - before
    assert counted == 2 * reply.meta.tokens.input_tokens
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2("wrong", base_url=server.url).rerank(model="", query="a", documents=["b"])


def test_a_batch_reranks_and_scores(server, tmp_path):
    body = {"query": "loom", "queries": "loom", "documents": ["A spindle", "A loom"]}
    paths = "/v1/rerank", "/score"
    lines = (json.dumps({"custom_id": path, "url": path, "body": body}) for path in paths)
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    output = tmp_path / "out.jsonl"
    subprocess.run(command(source, output, "--url", server.url, "--api-key", KEY), check=True)
    results = map(json.loads, output.read_text().splitlines())
    ranking, scores = map({one["custom_id"]: one["response"]["body"] for one in results}.get, paths)
    assert [one["index"] for one in ranking["results"]] == [1, 0]
    assert ranking["results"][0]["relevance_score"] == pytest.approx(scores["data"][1]["score"])


def test_an_overloaded_model_refuses_alone_and_disconnects_free_it(server):
    key = {"Authorization": f"Bearer {KEY}"}
    connection = server.begin(LONG | {"input": LONG["input"] * 5}, key, "/v1/embeddings")
    wait_until(lambda: embedder(server)["waiting"])
    assert server.send("/v1/embeddings", LONG)[0] == 429
    assert server.complete([5], 4).usage.completion_tokens == 4
    assert len(embed(server, ["A small request has its turn."])) == 1
    assert embedder(server)["waiting"] > 1000
    before = embedder(server)["embedded_inputs"]
    connection.close()
    server.wait_until_idle()
    assert embedder(server)["embedded_inputs"] - before < 1000


def test_a_killed_engine_delays_only_its_own_model_and_loses_no_vector(server):
    inputs = LONG["input"][:120]
    expected = np.tile(embed(server, inputs[:8]), (15, 1))
    before = embedder(server)
    with ThreadPoolExecutor(1) as user:
        vectors = user.submit(embed, server, inputs)
        engine = psutil.Process(before["pid"])
        wait_until(lambda: embedder(server)["embedded_inputs"] > before["embedded_inputs"])
        engine.kill()
        wait_until(lambda: not server.is_healthy("embedder"))
        assert server.is_healthy()
        assert server.complete([5], 4).usage.completion_tokens == 4
        assert not vectors.done()
    np.testing.assert_allclose(vectors.result(), expected, atol=1e-5)
    assert server.metric("rayloom:recoveries_total", model_name="embedder") == 1


def test_a_changed_limit_restarts_nothing(server):
    def statuses():
        bodies = {"input": ["a"] * 3}, {"input": "a", "ignored": "x" * 5000}
        return [server.send("/v1/embeddings", body)[0] for body in bodies]

    def processes():
        return {*server.each("pid"), *(one.pid for one in server.descendants("rayloom:Ingress"))}

    before, limits = processes(), {"models": {"embedder": {"max_embedding_inputs": 2}}}
    server.override("Ingress", user_config=limits | {"max_body_bytes": 1000})
    wait_until(lambda: statuses() == [400, 413])
    server.override("Ingress")
    wait_until(lambda: statuses() == [200, 200])
    assert processes() == before


def test_a_fuzzer_finds_no_fault_in_embeddings(server, tmp_path):
    before = embedder(server)["embedded_inputs"]
    fuzz(server, tmp_path, "--max-examples=100", "--include-path=/v1/embeddings")
    assert embedder(server)["embedded_inputs"] > before


@pytest.mark.long
def test_a_fuzzer_finds_no_fault_in_scores(server, tmp_path):
    fuzz(server, tmp_path, "--max-examples=100", f"--include-path-regex={POOLING_PATHS}")


def test_a_batch_that_is_killed_twice_has_each_id_once(server, small_model, tmp_path):
    mixed_batch(source := tmp_path / "in.jsonl", 1500)
    output = tmp_path / "out.jsonl"
    arguments = command(
        source, output, "--url", server.url, "--api-key", KEY, "--max-concurrency=64"
    )
    for results in (100, 700):
        assert run_until(arguments, output, results, signal.SIGKILL)[0] == -signal.SIGKILL
    subprocess.run(arguments, check=True)
    assert_whole(output, 1500, small_model)
    server.wait_until_idle()


def test_sigterm_to_serve_run_drains_it(server):
    """The last of this module, since it ends the server."""
    assert_a_signal_drains(server, signal.SIGTERM)
