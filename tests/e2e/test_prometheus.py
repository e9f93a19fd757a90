"""The files of monitoring/ in a real Prometheus, which scrapes a server that has seen it all."""

import json
import math
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import suppress

import psutil
import pytest
import yaml

from harness.engine.driving import random_prompts
from harness.models.text import SERVABLE_VOCABULARY
from harness.serving import paced
from harness.serving.server import ROOT, Server, free_port, wait_until

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on the PATH"),
]
KEY, MONITORING = "secret", ROOT / "monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]


@pytest.fixture(scope="module")
def server(small_model):
    with Server(api_key=KEY) as server:
        server.run_in_every_process(paced)
        versions = [
            {"model_version": "old"},
            {"model_version": "new", "traffic_share": 0, "engine_replicas": 0},
        ]
        server.serve_run(
            model=None,
            models=[{"model": small_model.name, **version} for version in versions],
            served_model_name="chat",
            api_key=KEY,
            dtype="float32",
            engine_cpus=0.25,
            engine_max_replicas=1,
            num_gpu_blocks_override=400,
            kv_offloading_size=2**-7,
        )
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """Gives a function that calls its API."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0] |= {
        "static_configs": [{"targets": [f"{server.host}:{server.port}"]}],
        "authorization": {"credentials": KEY},
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def ask(route, **fields):
        url = f"http://{address}/api/v1/{route}?{urllib.parse.urlencode(fields)}"
        with urllib.request.urlopen(url) as reply:
            return json.load(reply)["data"]

    def has_scraped():
        with suppress(OSError):
            return ask("query", query="up == 1")["result"]

    with subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            wait_until(has_scraped)
            yield ask
        finally:
            process.kill()


@pytest.fixture(scope="module")
def began_at(server, prometheus):
    """Since then there have been errors, a wake, hits in host memory, and one lost engine."""
    began_at = time.time()
    prompts = random_prompts([320] * 32, SERVABLE_VOCABULARY, seed=0)
    for _ in range(3):
        for first in range(0, len(prompts), 8):
            server.complete(prompts[first : first + 8], 8)
        assert server.send("/v1/completions", {"prompt": [10**6]})[0] == 400
        time.sleep(2)
    [engine], stream = server.engines(), server.complete([5], 1000, stream=True)
    next(stream)
    psutil.Process(engine["pid"]).kill()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert server.send("/v1/completions", {"prompt": "a"}, {"x-rayloom-version": "new"})[0] == 200
    wait_until(lambda: server.metric("rayloom:restarts_total"))
    time.sleep(5)
    return began_at


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_each_query_gives_data_and_each_panel_moves(panel, prometheus, began_at):
    for target in panel["targets"]:
        query = target["expr"].replace("$model", ".*").replace("$__rate_interval", "10s")
        series = prometheus("query_range", query=query, start=began_at, end=time.time(), step=1)
        values = [float(value) for one in series["result"] for _, value in one["values"]]
        assert any(map(math.isfinite, values)), query
        # Nothing has been preempted, and nothing need have waited.
        if not re.search("preemptions|waiting", query):
            assert any(value > 0 for value in values), query
        named = set(re.findall(r"\{\{(\w+)", target["legendFormat"]))
        assert all(named <= one["metric"].keys() for one in series["result"]), query


@pytest.mark.usefixtures("began_at")
def test_every_alert_rule_runs(prometheus):
    [group] = prometheus("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
