"""Under load, `serve run` gets configs with other weights, broken ones, and other versions."""

import contextlib

import pytest

from engine.container import usable_cores
from harness.serving import paced
from harness.serving.cluster import TITLES
from harness.serving.server import Server, living, wait_until
from tests.e2e.rolling_out import (
    Load,
    entry,
    set_shares,
    wait_for_shares,
)

pytestmark = pytest.mark.long


@contextlib.contextmanager
def deployed(model, **args):
    with Server() as server:
        server.run_in_every_process(paced)
        server.serve_run(dtype="float32", engine_threads=1, **entry("v1", model.name) | args)
        yield server


def wait_until_replaced(server, processes):
    wait_until(lambda: not living(processes), 300)
    wait_until(lambda: server.ask_probe("deployments")["Ingress"] == "HEALTHY", 300)


def everything_of(server):
    return [
        one for title in ("engine actor", "ingress") for one in server.descendants(TITLES[title])
    ]


ROOMY = {"engine_cpus": 0.05, "ingress_cpus": 0.05, "postprocess_cpus": 0.05, "room_timeout_s": 600}


@pytest.mark.parametrize("engines", [1, 2])
def test_a_redeploy_of_other_weights_waits_for_them_and_a_broken_one_changes_nothing(
    small_model, retrained_model, broken_model, engines
):
    references = {"v1": small_model, "v2": retrained_model}
    with (
        deployed(small_model, engine_replicas=engines, **ROOMY) as server,
        Load(server, references).running() as load,
    ):
        wait_until(lambda: server.ask_probe("app_status").startswith("RUNNING"))
        old = everything_of(server)
        server.redeploy(**entry("bad", broken_model))
        wait_until(lambda: server.ask_probe("deployments").get("Ingress") == "DEPLOY_FAILED", 300)
        assert load.next_answers().keys() == {"v1"}
        assert len(living(old)) == len(old)

        if engines == 2:
            server.redeploy(**entry("v1", small_model.name))
            wait_until(lambda: server.ask_probe("app_status").startswith("RUNNING"), 300)
            old = everything_of(server)

        server.redeploy(**entry("v2", retrained_model.name))
        # Each is asked of an ingress replica that has an engine at that very moment.
        while "v2" not in load.versions:
            assert server.is_healthy()
            load.next_answers(1)
        load.wait_for_only("v2")
        wait_until_replaced(server, old)
        assert "finds no room" not in server.log


@pytest.mark.parametrize(
    ("engines", "shares_of_the_cpus"),
    [(1, (0.6, 0.05)), (2, (0.35, 0.05)), (1, (0.6, 0.2))],
    ids=["one engine", "two engines", "nor for an ingress"],
)
def test_without_room_the_old_replicas_go_first_and_requests_wait(
    small_model, retrained_model, engines, shares_of_the_cpus
):
    engine, other = (share * usable_cores() for share in shares_of_the_cpus)
    cpus = {"engine_cpus": engine, "ingress_cpus": other, "postprocess_cpus": other}
    with deployed(small_model, engine_replicas=engines, room_timeout_s=10, **cpus) as server:
        wait_until(lambda: server.ask_probe("app_status").startswith("RUNNING"))
        old = everything_of(server)
        if engines * engine + 3 * other > usable_cores():
            # The old ingress answers 503 while it makes room, which the client tries again.
            server.client = server.client.with_options(max_retries=30)
        with Load(server, {"v1": small_model, "v2": retrained_model}).running() as load:
            server.redeploy(**entry("v2", retrained_model.name))
            load.wait_for_only("v2")
        wait_until_replaced(server, old)
        assert "finds no room" in server.log


def test_versions_come_and_go_by_redeploys_and_the_latest_shares_win(
    small_model, retrained_model, broken_model
):
    v1, v2 = entry("v1", small_model.name), entry("v2", retrained_model.name)
    references = {"v1": small_model, "v2": retrained_model}
    with deployed(small_model, **ROOMY) as server, Load(server, references).running() as load:
        old, unset = everything_of(server), dict.fromkeys(v1)
        asleep = {"engine_replicas": 0, "engine_max_replicas": 1, "downscale_delay_s": 5}
        server.redeploy(**unset, models=[v1, v2 | asleep, entry("bad", broken_model)])
        wait_until_replaced(server, old)
        assert len(server.engines()) == 1

        set_shares(server, v2=100)
        load.wait_for_only("v2")
        server.override("Ingress", user_config={"models": {"chat": {"shares": {"v2": 50}}}})
        wait_for_shares(server, {"v1": 50, "v2": 50, "bad": 0})
        server.override("Ingress")
        wait_for_shares(server, {"v1": 100, "v2": 0, "bad": 0})
        wait_until(lambda: len(server.engines()) == 1)

        old = everything_of(server)
        server.redeploy(models=[v2])
        load.wait_for_only("v2")
        wait_until_replaced(server, old)
