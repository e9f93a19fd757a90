"""`rayloom serve` as a user gets it: from a wheel, away from the checkout."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import openai
import pytest

from harness.serving import faulty, paced
from harness.serving.server import ROOT, Server, living, wait_until
from tests.certificates import Authority
from tests.collector import TRACEPARENT, Collector
from tests.e2e.stopping import assert_it_exits_with_one_line_at_the_death_of

# On loopback too, but not where the rest of the server listens.
HOST = "127.0.0.2"
DEPLOYMENTS = ["Engine", "Ingress", "Postprocess"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=leftovers, dirs_exist_ok=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", site, source], check=True)
    return site


def launch(server, installed, *arguments, cwd):
    paths = [installed, *filter(None, [server.environment.get("PYTHONPATH")])]
    server.environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [installed / "bin" / "rayloom", "serve", *arguments, "--port", str(server.port)]
    server.launch(*command, cwd=cwd)


def test_the_wheel_has_every_module_and_the_pages(installed):
    packages = ["bench", "deployments", "engine", "postprocess", "preprocess", "rayloom"]
    for package in packages:
        for module in (ROOT / package).rglob("*.py"):
            assert (installed / module.relative_to(ROOT)).is_file()
    for file in (ROOT / "deployments/api/static").iterdir():
        assert (installed / file.relative_to(ROOT)).is_file()
    assert not (installed / "tests").exists()


def test_check_needs_no_model_no_network_and_no_ray(installed, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [installed / "bin" / "rayloom", "check", "--max-model-len", "32", "--max-num-seqs", "5"],
        cwd=tmp_path,
        env=os.environ | offline | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{installed}"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "No faults."), result


def test_it_serves_a_folder_beside_a_users_own_engine_py_and_stops_cleanly(
    installed, small_model, tmp_path
):
    (tmp_path / "engine.py").write_text("raise SystemExit('the wrong engine was imported')")
    os.symlink(small_model.name, tmp_path / "my model")
    authority = Authority(tmp_path, HOST)
    (tmp_path / "tls.yaml").write_text(
        f"host: {HOST}\nssl-certfile: {authority.certfile.name}\nssl_keyfile: {authority.keyfile}\n"
    )
    with Server(host=HOST, tls=authority.client()) as server, Collector() as collector:
        server.run_in_every_process(paced)
        # In vLLM's spellings. The cache holds 512 tokens of the model's 16,384.
        flags = "--max_model_len auto --num-gpu-blocks-override 32 --device=cpu --dtype float "
        flags += "-tp 1 --enable-auto-tool-choice --seed 0 --max-num-batched-tokens 1k "
        flags += "--shutdown-timeout 4 --config tls.yaml --enable-log-requests "
        flags += f"--otlp-traces-endpoint {collector.endpoints['grpc']}"
        names = ["--model", "my model", "--served-model-name", "my model", "team/alias"]
        origins = ["--allowed-origins", '["*"]']
        launch(server, installed, *names, *origins, *flags.split(), cwd=tmp_path)
        server.wait_until_healthy()
        listed = [(model.id, model.max_model_len) for model in server.client.models.list().data]
        assert listed == [("my model", 512), ("team/alias", 512)]
        assert server.client.models.retrieve("team/alias").id == "team/alias"
        _, headers, _ = server.send("/v1/models", headers={"Origin": "http://app.test"})
        assert headers["access-control-allow-origin"] == "*"
        wait_until(lambda: "The context is 512 tokens" in server.log)
        assert server.complete([5, 6], 9).choices[0].token_ids == small_model.greedy([5, 6], 9)
        assert server.descendants("bin/haproxy")
        assert_only_the_clients_port_is_open(server)
        assert_no_process_is_needless(server)
        body = {"prompt": [5], "max_tokens": 3}
        _, headers, reply = server.send("/v1/completions", body, TRACEPARENT)
        [raylet] = server.descendants("raylet/raylet")
        assert os.path.exists(f"{raylet.environ()['HOME']}/ray_bootstrap_config.yaml")

        expected = small_model.greedy([5, 6], 9)
        paced.set_shortest_step(server, 0.1)
        brief, endless = (server.complete([5, 6], length, stream=True) for length in (9, 200))
        unstreamed = server.begin({"prompt": [5], "max_tokens": 200, "ignore_eos": True})
        family = server.descendants()
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.send("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.complete([5], 1)
        assert [token for chunk in brief for token in chunk.choices[0].token_ids] == expected
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert json.load(unstreamed.getresponse())["error"]["code"] == 503
        assert (server.process.wait(60), living(family)) == (0, [])
        request, stages = collector.request_and_stages()
        assert request.attributes["gen_ai.request.id"] == json.loads(reply)["id"]
        assert [stage.name for stage in stages] == ["queue", "prefill", "decode"]
        label = f"{json.loads(reply)['id']} (x-request-id {headers['x-request-id']!r})"
        assert f"Request {label}: 200 from /v1/completions" in server.log
        assert_the_log_has_only_our_lines(server)


def assert_only_the_clients_port_is_open(server):
    listening = server.listening()
    assert "haproxy" in listening.pop((HOST, server.port))
    elsewhere = [title for at, title in listening.items() if not at.ip.endswith("127.0.0.1")]
    # Serve opens one port of each replica, for its gRPC calls, and takes no address for it.
    # While a replica runs a method, Ray adds that to its title, as in "Engine.check_health".
    owners = [title.split(":")[-1].partition(".")[0].strip() for title in elsewhere]
    assert sorted(owners) == DEPLOYMENTS


def assert_no_process_is_needless(server):
    [driver] = server.descendants("bin/rayloom")
    assert not any("libtorch" in mapping.path for mapping in driver.memory_maps())
    for title in "/monitor.py", "/dashboard.py", "ray::IDLE":
        assert not server.descendants(title)
    # These are the two templates. Ray's workers use them, and have made none of their own.
    wait_until(lambda: len(server.descendants("preload.py")) == 2)


def assert_the_log_has_only_our_lines(server):
    ours = r"(INFO|WARNING|ERROR) [-\d]+ [\d:,]+ rayloom -- |  \w[\w ]{11}\S|Serving |Stopping\. "
    assert [line for line in server.log.split("\n")[:-1] if not re.match(ours, line)] == []
    progress = "Starting Ray", "Loading the weights", "Compiling"
    summary = "Device", "float32", "GiB", "enough for 1 request of 512 tokens", "Tool calls  hermes"
    in_order = *progress, *summary, f"at {server.url}/v1"
    assert re.search(".*".join(map(re.escape, in_order)), server.log, re.DOTALL)
    assert "\x1b" not in server.log


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)],
    ids=lambda one: one.name,
)
def test_nothing_outlives_a_stop_during_start_up(installed, small_model, tmp_path, number):
    with Server() as server:
        launch(server, installed, small_model.name, "--device=cpu", cwd=tmp_path)
        wait_until(
            lambda: server.descendants("bin/haproxy" if number == signal.SIGINT else "raylet/")
        )
        family = server.descendants()
        server.process.send_signal(number)
        assert server.process.wait(60) == (0 if number == signal.SIGINT else -number)
        wait_until(lambda: not living(family), 15)


@pytest.mark.long
def test_it_outlasts_the_loss_of_serves_own_parts_and_a_second_signal_stops_it_at_once(
    installed, small_model, tmp_path
):
    def answers():
        with contextlib.suppress(openai.OpenAIError):
            quick = server.client.with_options(timeout=2)
            return quick.completions.create(model="", prompt=[5], max_tokens=1)

    with Server() as server:
        server.run_in_every_process(paced)
        flags = "--device=cpu", "--shutdown-timeout=600"
        launch(server, installed, small_model.name, *flags, cwd=tmp_path)
        server.wait_until_healthy()
        for title in ("ray::ServeController", "ray::EngineActor"):
            [process] = server.descendants(title)
            process.kill()
        wait_until(answers, 120)

        [ingress] = server.descendants("rayloom:Ingress")
        ingress.suspend()
        wait_until(lambda: answers() and not living([ingress]), 120)

        stream, family = server.complete([5], 16000, stream=True), server.descendants()
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Signal again" in server.log)
        assert next(stream)
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(30), living(family)) == (0, [])


def test_it_exits_with_one_line_when_its_ray_dies_during_start_up(installed, small_model, tmp_path):
    with Server() as server:
        launch(server, installed, small_model.name, "--device=cpu", cwd=tmp_path)
        wait_until(lambda: server.descendants("ray::Serve"))
        assert_it_exits_with_one_line_at_the_death_of(server, "raylet")


@pytest.mark.long
def test_serve_run_names_the_cause_of_an_engines_failed_start(small_model):
    with Server() as server:
        cramped = {"kv_cache_memory_bytes": 100000, "max_model_len": 500}
        server.serve_run(wait=False, model=small_model.name, **cramped)
        wait_until(lambda: "The engine cannot start: too little memory" in server.log, 240)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-num-seqs=0"], "rayloom: max_num_seqs: Input should be greater than"),
        (['--hf-overrides={"intermediate_size": 8}'], "rayloom: model.layers.0.mlp."),
        pytest.param(
            ["--kv-cache-memory-bytes=100k", "--max-model-len=500"],
            "rayloom: too little memory: the KV cache holds",
            marks=pytest.mark.long,
        ),
    ],
    ids=["bad value", "weights of another model", "too little memory"],
)
def test_a_failed_start_exits_with_one_line(installed, small_model, tmp_path, arguments, message):
    with Server() as server:
        launch(server, installed, small_model.name, "--device=cpu", *arguments, cwd=tmp_path)
        assert server.process.wait(240) == 1
        assert server.log.splitlines()[-1].startswith(message)
        # Ray starts while the model is checked, but no replica starts until it has passed.
        replica_logs = list(server.home.glob("ray/session_2*/logs/serve/replica_*"))
        assert bool(replica_logs) == ("KV cache" in message), "only an engine knows that"
        assert (server.home / "ray").exists() == ("max_num_seqs" not in message)
        assert "Traceback" not in server.log


FORESEEN_BY_NOBODY = "ZeroDivisionError: nobody foresaw this"


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ("postprocess.vocabulary:Vocabulary.__init__", FORESEEN_BY_NOBODY),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                (
                    "engine.core:Engine.start",
                    f"Engine: {FORESEEN_BY_NOBODY} (at serving/faulty.py:",
                ),
                ("engine.core:Engine.start:exit", "Engine: The actor is dead"),
                ("deployments.api.app:Api.__init__", f"Ingress: {FORESEEN_BY_NOBODY}"),
                ("postprocess.table:StreamTable.__init__", f"Postprocess: {FORESEEN_BY_NOBODY}"),
            ]
        ),
    ],
    ids=["builder", "engine", "engine's death", "ingress", "pool"],
)
def test_so_does_one_that_nothing_foresaw(installed, small_model, tmp_path, fault, line):
    with Server() as server:
        server.run_in_every_process(faulty)
        server.environment["FAULTY"] = fault
        launch(server, installed, small_model.name, "--device=cpu", cwd=tmp_path)
        assert server.process.wait(240) == 1
        assert server.log.splitlines()[-1].startswith(f"rayloom: {line}")
        assert "Traceback" not in server.log
