"""One server with three engines of one model: with n-grams, a draft model and an EAGLE-3 head."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.models.adapters import save_adapter
from harness.models.heads import Eagle3
from harness.serving import paced
from harness.serving.load import completion, in_background, run_users
from harness.serving.server import Server, wait_until
from tests.e2e.stopping import assert_a_signal_drains
from tests.pipeline import Pipeline

METHODS = "ngram", "draft", "eagle3"
FEW, SEEDED = {"allowed_token_ids": [70, 71, 72, 73]}, {"temperature": 0.9, "seed": 7}
KINDS = [
    {},
    FEW,
    SEEDED | {"n": 2, "top_p": 0.9},
    FEW | SEEDED | {"frequency_penalty": 0.01, "stop": ["VVWXY"], "min_tokens": 150},
    SEEDED | {"structured_outputs": {"regex": "(V[WX]Y?){150}"}, "ignore_eos": False},
]
BODIES = [completion([5, 6, 7], 200, return_token_ids=True, **kind) for kind in KINDS]


@pytest.fixture(scope="module")
def tuned(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    options = {"r": 16}, {"use_rslora": True}, {"rank_pattern": {"v_proj": 9}}, {}
    return [save_adapter(small_model, folder / str(n), n, **one) for n, one in enumerate(options)]


@pytest.fixture(scope="module")
def server(small_model, tuned, tmp_path_factory):
    draft, lora_dir = tmp_path_factory.mktemp("draft"), tmp_path_factory.mktemp("lora_dir")
    merged = save_adapter(small_model, draft / "adapter", strength=0.02).model.merge_and_unload()
    merged.save_pretrained(draft)
    adapters = {
        "lora_modules": [f"{one.adapter.name}={one.adapter.path}" for one in tuned[:3]],
        "lora_dir": str(lora_dir),
        "allow_runtime_lora_updating": True,
        "max_loras": 3,
    }
    head = Eagle3(small_model.model.config, torch.arange(60, 90), layer_ids=[1, 1, 2]).shaken()
    methods = [adapters | {"spec_method": "ngram"}, {"spec_model": str(draft)}]
    methods.append({"spec_method": "eagle3", "spec_model": head.save(draft / "head")})
    with Server() as server:
        server.run_in_every_process(paced)
        server.lora_dir = lora_dir
        server.serve_run(
            model=None,
            models=[
                {"model": small_model.name, "served_model_name": name} | method
                for name, method in zip(METHODS, methods, strict=True)
            ],
            speculative_config={"adaptive": False},
            dtype="float32",
            engine_cpus=0.25,
            engine_threads=1,
            max_model_len=256,
            num_gpu_blocks_override=30,
            shutdown_timeout_s=3,
        )
        wait_until(lambda: all(map(server.is_healthy, METHODS)), 180)
        yield server


@pytest.fixture(scope="module")
def without(small_model):
    whole = {"stream": False, "stream_options": None}
    replies = Pipeline(small_model.name).ask_all([body | whole for body in BODIES])
    return [
        [(choice["text"], choice["token_ids"]) for choice in reply["choices"]] for reply in replies
    ]


def choices_of(outcomes):
    assert [one.error for one in outcomes] == [None] * len(outcomes)
    return [[(one.texts[at], one.token_ids[at]) for at in sorted(one.texts)] for one in outcomes]


def greedy(server, model):
    fields = {"ignore_eos": True, "return_token_ids": True}
    reply = server.client.completions.create(
        model=model, prompt=[5, 6, 7], max_tokens=40, temperature=0, extra_body=fields
    )
    return reply.choices[0].token_ids


@pytest.mark.parametrize("method", METHODS)
def test_output_is_unchanged_alone_and_in_a_crowd_that_is_preempted(server, without, method):
    bodies = [body | {"model": method} for body in BODIES]
    # A random head is seldom right, so it takes many more steps than the others.
    for users in [len(bodies)] if method == "eagle3" else [1, len(bodies)]:
        assert choices_of(run_users(server.url, bodies, users)) == without
    wait_until(lambda: server.metric("vllm:num_preemptions_total", model_name=method), 10)
    kinds = "drafts", "draft_tokens", "accepted_tokens"
    names = [f"vllm:spec_decode_num_{kind}_total" for kind in kinds]
    drafts, drafted, accepted = server.metrics(*names, model_name=method)
    assert 100 < accepted < drafted <= 5 * drafts


def test_three_adapters_and_their_base_in_one_batch_equal_peft(server, small_model, tuned):
    with ThreadPoolExecutor(4) as users:
        found = list(users.map(lambda model: greedy(server, model), ["0", "1", "2", "ngram"]))
    assert found == [one.greedy([5, 6, 7], 40) for one in (*tuned[:3], small_model)]


@pytest.mark.long
def test_nothing_changes_when_the_engines_die_and_the_next_have_a_new_adapter(
    server, without, tuned
):
    shutil.copytree(tuned[3].adapter.path, server.lora_dir / "runs" / "latest")
    added = {"lora_name": "new", "lora_path": "runs/latest"}
    assert server.send("/v1/load_lora_adapter", added)[0] == 200
    assert greedy(server, "new") == tuned[3].greedy([5, 6, 7], 40)

    bodies = [body | {"model": method} for method in METHODS for body in BODIES]
    bodies.append(BODIES[0] | {"model": "new"})
    paced.set_shortest_step(server, 0.1)
    with in_background(server.url, bodies, len(bodies)) as outcomes:
        wait_until(lambda: sum(len(one.token_ids.get(0, ())) > 10 for one in outcomes) == 16)
        for engine in server.descendants("ray::EngineActor"):
            engine.kill()
        paced.set_shortest_step(server, 0)
    *found, [(_, of_adapter)] = choices_of(outcomes)
    assert found == 3 * without
    assert of_adapter == tuned[3].greedy([5, 6, 7], 200)
    wait_until(lambda: server.metric("rayloom:recoveries_total") == len(bodies), 10)

    assert server.send("/v1/unload_lora_adapter", {"lora_name": "new"})[0] == 200
    assert server.send("/v1/completions", bodies[-1])[0] == 404


def test_ctrl_c_to_serve_run_drains_it(server):
    """The last of this module, since it ends the server."""
    assert_a_signal_drains(server, signal.SIGINT)
