"""Programs that have a Ray of their own. Each says what it checks."""

import json
from pathlib import Path

import pytest

from deployments.local.environment import serve_settings
from deployments.server_folder import haproxy_paths
from harness.serving import paced
from harness.serving.programs import Program

PROGRAMS = Path(__file__).with_name("programs")


def test_a_deployment_calls_by_handle_and_its_calls_scale_the_engines(small_model):
    with Program() as program:
        program.run_in_every_process(paced)
        settings = serve_settings() | haproxy_paths(program.home)
        arguments = map(json.dumps, (settings, small_model.greedy([5, 6], 5)))
        program.start(PROGRAMS / "composed.py", small_model.name, program.port, *arguments)
        assert "All holds." in program.finish()


@pytest.mark.long
def test_a_dataset_outlives_an_engine_and_no_app_outlives_its_owner(small_model):
    with Program() as program:
        program.run_in_every_process(paced)
        program.start(PROGRAMS / "on_a_cluster.py", small_model.name)
        assert "All holds." in program.finish()
