"""Under load, the traffic moves between two tiny models and towards a broken one."""

import contextlib
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from engine.container import usable_cores
from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving import paced
from harness.serving.cluster import TITLES
from harness.serving.server import BIN, Server, living, wait_until

PROMPTS = random_prompts([3, 9, 20, 5], vocabulary=SERVABLE_VOCABULARY)
LENGTH = 16
CONVERSATIONS = [f"conversation {number}" for number in range(40)]


@pytest.fixture(scope="module")
def broken_model(small_model, tmp_path_factory):
    """Only its weights are damaged, so the app can be built and its engine cannot start."""
    folder = shutil.copytree(small_model.name, tmp_path_factory.mktemp("broken") / "model")
    for file in folder.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:100])
    return str(folder)


def entry(version, model, **keys):
    return {"model": model, "served_model_name": "chat", "model_version": version, **keys}


class Load:
    """Users who stream again and again. Each answer must be that of the version that it names."""

    def __init__(self, server, references):
        self._server, self._done = server, threading.Event()
        self._expected = {
            version: [reference.greedy(prompt, LENGTH) for prompt in PROMPTS]
            for version, reference in references.items()
        }
        self.versions, self._users = [], []

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            self._users = [threads.submit(self._ask, number) for number in range(len(PROMPTS))]
            try:
                yield self
            finally:
                self._done.set()
        for user in self._users:
            user.result()

    def next_answers(self, number=12):
        """Counts the versions of so many answers that were asked for after this call."""
        start = len(self.versions) + len(PROMPTS)
        wait_until(lambda: self._have_answered(start + number), 300)
        return Counter(self.versions[start : start + number])

    def wait_for_only(self, version):
        wait_until(lambda: self.next_answers().keys() == {version}, 300)

    def _have_answered(self, number):
        for user in self._users:
            assert not user.done(), user.result()
        return len(self.versions) >= number

    def _ask(self, number):
        for conversation in cycle(CONVERSATIONS[number :: len(PROMPTS)]):
            chunks = list(
                self._server.complete(PROMPTS[number], LENGTH, stream=True, user=conversation)
            )
            [version] = {chunk.system_fingerprint for chunk in chunks}
            tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
            assert tokens == self._expected[version][number]
            self.versions.append(version)
            if self._done.wait(0.2):
                return


def set_shares(server, **shares):
    assert server.send("/v1/shares", {"model": "chat", "shares": shares})[0] == 200


def wait_for_shares(server, expected):
    """The proxy spreads these requests over the ingress replicas."""

    def shares():
        return {one["id"]: one["share"] for one in server.client.models.retrieve("chat").versions}

    wait_until(lambda: all(shares() == expected for _ in range(20)))


def version_of_each(server):
    bodies = ({"prompt": [5], "max_tokens": 1, "user": one} for one in CONVERSATIONS)
    return [server.send("/v1/completions", body)[1]["x-rayloom-version"] for body in bodies]


def pids(server, title):
    return {one.pid for one in server.descendants(TITLES[title])}


@pytest.fixture(scope="module")
def server(small_model, retrained_model, broken_model):
    folders = {"v1": small_model.name, "v2": retrained_model.name, "bad": broken_model}
    with Server() as server:
        server.run_in_every_process(paced)
        server.launch(
            *(BIN / "rayloom", "serve", f"--port={server.port}", "--device=cpu", "--dtype=float32"),
            *("--ingress-replicas=2", "--engine-threads=1", "--enable-log-requests"),
            f"--models={json.dumps([entry(*one) for one in folders.items()])}",
        )
        wait_until(lambda: server.is_healthy() and "Serving chat at" in server.log, 300)
        yield server


@pytest.fixture
def load(server, small_model, retrained_model):
    assert small_model.greedy(PROMPTS[0], LENGTH) != retrained_model.greedy(PROMPTS[0], LENGTH)
    with Load(server, {"v1": small_model, "v2": retrained_model}).running() as load:
        yield load
        set_shares(server)


def test_a_rollout_goes_to_a_tenth_to_all_and_back_and_restarts_nothing(server, load):
    before = pids(server, "engine actor"), pids(server, "ingress")
    assert load.next_answers().keys() == {"v1"}
    set_shares(server, v2=10)
    versions = version_of_each(server)
    assert 1 <= versions.count("v2") <= 9
    assert version_of_each(server) == versions
    wait_until(lambda: load.next_answers()["v2"])
    set_shares(server, v2=100)
    assert load.next_answers().keys() == {"v2"}
    set_shares(server, v2=0)
    assert load.next_answers().keys() == {"v1"}
    assert (pids(server, "engine actor"), pids(server, "ingress")) == before
    assert server.metric("rayloom:version_request_success_total", version="v2") >= 12
    assert "model 'chat', version v2," in server.log


def test_a_rollout_to_a_broken_checkpoint_leaves_the_old_version_serving(server, load):
    for share in (10, 100, 0):
        set_shares(server, bad=share)
        assert load.next_answers().keys() == {"v1"}
    status, _, body = server.send("/v1/completions", {"prompt": [5]}, {"x-rayloom-version": "bad"})
    assert (status, b"`bad` of `chat` is not ready" in body) == (503, True)


@pytest.mark.long
def test_shares_outlive_the_ledger_and_then_every_ingress_replica(server):
    expected = {"v1": 25, "v2": 75, "bad": 0}
    set_shares(server, v2=75)
    for title in ("ledger", "ingress"):
        victims = server.descendants(TITLES[title])
        for victim in victims:
            victim.kill()
        wait_until(lambda: len(pids(server, title) - {one.pid for one in victims}) == len(victims))  # noqa: B023
        wait_until(lambda: server.is_healthy() and server.replicas()["Ingress"] == 2, 180)
        wait_for_shares(server, expected)
    set_shares(server)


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


ROOMY = {"engine_cpus": 0.05, "ingress_cpus": 0.05, "postprocess_cpus": 0.05}


@pytest.mark.long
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


@pytest.mark.long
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
        with Load(server, {"v1": small_model, "v2": retrained_model}).running() as load:
            server.redeploy(**entry("v2", retrained_model.name))
            load.wait_for_only("v2")
        wait_until_replaced(server, old)
        assert "finds no room" in server.log


@pytest.mark.long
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
