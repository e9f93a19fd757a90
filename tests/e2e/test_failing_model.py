"""An app in which one model's engine cannot start."""

import pytest

from harness.serving.server import Server, wait_until


@pytest.mark.long
def test_the_other_model_answers_also_once_serve_has_given_up(small_model):
    broken = {"served_model_name": "broken", "max_model_len": 999, "num_gpu_blocks_override": 2}
    models = [{"model": small_model.name} | broken, small_model.name]
    with Server() as server:
        server.serve_run(model=None, models=models, engine_cpus=0.5, recovery_timeout_s=1)
        wait_until(lambda: "Engine-broken: " in server.log)
        wait_until(lambda: server.ask_probe("deployments")["Engine-broken"] == "DEPLOY_FAILED", 300)
        body = {"prompt": "a", "max_tokens": 1}
        statuses = [
            server.send("/v1/completions", body | {"model": name})[0]
            for name in ("broken", small_model.name)
        ]
        assert statuses == [503, 200]
        assert (server.is_healthy(), server.is_healthy("broken")) == (True, False)
