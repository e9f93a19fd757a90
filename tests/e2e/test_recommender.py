"""The example of a recommender, as a newcomer runs it."""

import re
import shlex
import subprocess
import sys

import pytest

from harness.serving.server import BIN, ROOT, Server

pytestmark = pytest.mark.long


def run(script, folder, server):
    command = [sys.executable, ROOT / "examples" / "recommender" / script, folder]
    environment = server.environment | {"OPENAI_BASE_URL": f"{server.url}/v1"}
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, check=True, text=True
    ).stdout


def test_it_trains_serves_and_has_the_recall_of_transformers(tmp_path):
    with Server() as server:
        _, *flags = shlex.split(run("train.py", tmp_path, server).splitlines()[-1])
        server.launch(BIN / "rayloom", *flags, "--port", str(server.port), "--device", "cpu")
        server.wait_until_healthy()
        print(output := run("recommend.py", tmp_path, server))
    top, without = (re.search(f"{one}: (.*)", output)[1].split() for one in ("items", r"t sku-\d+"))
    assert without[:4] == top[1:]
    ours, theirs = map(float, re.findall(r"beams: (.*)", output))
    assert ours == theirs > 0.5
