"""The examples and the README's requests, as they are written, on SmolLM2."""

import asyncio
import json
import re
import runpy
import subprocess

import pytest

import rayloom
from harness.serving.server import ROOT, free_port, wait_until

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


def test_connect_gives_the_python_interface_by_url(server):
    params = rayloom.SamplingParams(temperature=0, max_tokens=7)
    chat = [{"role": "user", "content": "What is the capital of France?"}]

    async def stream():
        return [one async for one in llm.aio.stream(chat, params)][-1]

    with rayloom.connect(f"{server.url}/v1") as llm:
        whole, error = llm.chat([chat, []], params, return_exceptions=True)
        for output in whole, asyncio.run(stream()):
            assert output.outputs[0].text == "The capital of France is Paris."
    assert (error.index, error.param) == (1, "messages")
    with pytest.raises(rayloom.AppError, match="Cannot connect"):
        rayloom.connect(f"http://127.0.0.1:{free_port()}")
