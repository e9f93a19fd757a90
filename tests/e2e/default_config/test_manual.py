"""The examples and the README's requests, as they are written, on SmolLM2."""

import json
import re
import runpy
import subprocess

import pytest

from harness.serving.server import ROOT, wait_until

OUTPUTS = {
    "streamed_chat.py": r"The capital of France is Paris\.",
    "catalogue_search.py": r"-\d+\.\d\d umbrella\n(-\d+\.\d\d [a-z ]+\n){2}$",
    "structured_output.py": r"Capital\(city='Paris', continent='\w+'\)",
    "tool_calling.py": r'get_temperature\(\{"city": ?"Oslo"\}\) gave 4 degrees\n\S',
}


@pytest.mark.parametrize("file", sorted((ROOT / "examples").glob("*.py")), ids=lambda one: one.name)
def test_an_example(server, file, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    runpy.run_path(str(file))
    assert re.match(OUTPUTS[file.name], capsys.readouterr().out)


def test_the_readmes_requests(server):
    blocks = re.findall(r"```sh\n(curl .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    commands = (block.replace("http://127.0.0.1:8000", server.url) for block in blocks)
    stream, search = (subprocess.check_output(["sh", "-c", one], text=True) for one in commands)
    *chunks, done = re.findall(r"^data: (.*)", stream, re.MULTILINE)
    deltas = (json.loads(chunk)["choices"][0]["delta"] for chunk in chunks)
    assert "".join(one.get("content") or "" for one in deltas) == "The capital of France is Paris."
    assert done == "[DONE]"
    best, *others = json.loads(search)["choices"]
    assert (best["text"], len(others)) == (" umbrella", 1)


def test_the_log_has_the_summary_and_the_traffic(server):
    server.complete([5], 4)
    assert re.search(r"KV cache +[\d,]+ tokens, enough for \d+ requests? of 8,192", server.log)
    assert "DeprecationWarning" not in server.log
    wait_until(lambda: re.search(r"[1-9][\d.]* output tokens/s, \d+ running", server.log), 30)
