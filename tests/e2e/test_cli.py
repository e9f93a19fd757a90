"""`rayloom serve` as a user gets it: from a wheel, away from the checkout."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.e2e.server import ROOT, Server, wait_until


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=leftovers, dirs_exist_ok=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", site, source], check=True)
    return site


def launch(server, installed, *arguments, cwd):
    server.environment["PYTHONPATH"] = str(installed)
    command = [installed / "bin" / "rayloom", "serve", *arguments, "--port", str(server.port)]
    server.launch(*command, cwd=cwd)


def test_the_wheel_has_every_module(installed):
    packages = ["bench", "deployments", "engine", "postprocess", "preprocess"]
    for package in packages:
        for module in (ROOT / package).rglob("*.py"):
            assert (installed / module.relative_to(ROOT)).is_file()
    assert not (installed / "tests").exists()


def test_check_needs_no_model_no_network_and_no_ray(installed, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [installed / "bin" / "rayloom", "check", "--max-model-len", "32"],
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
    with Server() as server:
        # In vLLM's spellings. The cache holds 512 tokens of the model's 16,384.
        flags = "--max_model_len auto --num-gpu-blocks-override 32 --device=cpu --dtype float "
        flags += "-tp 1 --enable-auto-tool-choice --seed 0 --max-num-batched-tokens 1k"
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
        [raylet] = server.descendants("raylet/raylet")
        assert os.path.exists(f"{raylet.environ()['HOME']}/ray_bootstrap_config.yaml")

        assert server.stop(signal.SIGTERM, patience=60) == []
        assert server.process.returncode == 0
        assert "Traceback" not in server.log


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
        (["--max-model-len=99999"], "rayloom: max_model_len is 99999, over the model's 16384"),
        (
            ["--kv-cache-memory-bytes=100k", "--max-model-len=500"],
            "rayloom: too little memory: the KV cache holds",
        ),
    ],
    ids=["bad value", "bad for the model", "too little memory"],
)
def test_a_failed_start_exits_with_one_line(installed, small_model, tmp_path, arguments, message):
    with Server() as server:
        launch(server, installed, small_model.name, "--device=cpu", *arguments, cwd=tmp_path)
        assert server.process.wait(240) == 1
        assert server.log.splitlines()[-1].startswith(message)
        assert "Traceback" not in server.log
