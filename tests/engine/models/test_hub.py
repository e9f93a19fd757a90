"""Models by name, from a hub of the test's own on loopback."""

import hashlib
import json
import logging
import re
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file
from transformers.utils.hub import hf_api

from deployments.app import _read_pinned
from deployments.config import Config
from deployments.model_card import pinned, read_model
from deployments.preprocessing import load_tokenizer
from engine import progress
from engine.config import StartupError
from engine.models.checkpoints.files import read_json
from harness.engine.driving import generate, start
from harness.models.adapters import save_adapter

# transformers keeps one for good, so it is made before any test changes the address.
transformers_client = hf_api()
NAME, COMMIT = "someone/tiny", "c0ffee" + "0" * 34
LATER = "beef" + "0" * 36
GENERATION = "generation_config.json"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Answer)
        self.folder = folder
        # The folder of each commit that was pushed after that one. The last is `main`.
        self.pushed = {}
        self.tokens = set()
        # The status of every answer, in an outage.
        self.failure = None
        # A mirror's 404 says neither what is missing nor at which commit.
        self.is_mirror = False


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        commits = {COMMIT: hub.folder} | hub.pushed
        commit = next((one for one in commits if one in path), list(commits)[-1])
        files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
        hub.tokens.add(self.headers["Authorization"])
        if hub.failure:
            self.reply(hub.failure)
        elif path.endswith(("/tree/main", f"/tree/{commit}")):
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(listing).encode())
        elif path.startswith("/api/") and "/tree/" not in path:
            self.reply(200, json.dumps({"id": NAME, "sha": commit}).encode())
        elif data := files.get(Path(path).name):
            self.reply(200, data, {"ETag": digest(data), "X-Repo-Commit": commit})
        else:
            details = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            self.reply(404, headers={} if hub.is_mirror else details)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def point_at(port, monkeypatch):
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    monkeypatch.setattr(transformers_client, "endpoint", url)


@pytest.fixture
def hub(small_model, tmp_path, monkeypatch):
    """Its model has one file of weights, and so no index."""
    folder = shutil.copytree(small_model.name, tmp_path / "hub")
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    for file in folder.glob("model*"):
        file.unlink()
    shutil.move(tmp_path / "model.safetensors", folder)
    (folder / GENERATION).write_text('{"temperature": 0.25}')

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    # The client waits for seconds between its attempts.
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    with Hub(folder) as server:
        point_at(server.server_port, monkeypatch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=[503, 429, "no connection"])
def break_the_hub(request, hub, monkeypatch):
    # Bound, so that nothing else can have the port, and never listening.
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if isinstance(request.param, int):
            yield lambda: setattr(hub, "failure", request.param)
        else:
            yield lambda: point_at(deaf.getsockname()[1], monkeypatch)


def test_an_adapter_comes_from_the_hub_by_name_and_a_push_changes_nothing(
    hub, small_model, tmp_path
):
    tuned = save_adapter(small_model, folder := tmp_path / "adapter")
    hub.folder, job = folder, {"prompt": [5, 6], "max_tokens": 9}
    card, _ = read_model(pinned(Config(model=small_model.name, lora_modules=[f"tuned={NAME}"])))
    hub.pushed[LATER] = Path(save_adapter(small_model, tmp_path / "later", seed=1).adapter.path)
    engine = start(small_model.name, enable_lora=True, max_model_len=64)
    assert generate(engine, [job | {"adapter": card.adapters["tuned"]}]) == [tuned.greedy(**job)]


@pytest.mark.parametrize("tokenizer", [None, NAME])
def test_a_replica_that_starts_after_a_push_loads_what_the_others_did(
    hub, small_model, tmp_path, tokenizer
):
    given = Config(model=NAME, tokenizer=tokenizer, speculative_config={"model": NAME})
    built, card, _ = _read_pinned(given)
    later = hub.pushed[LATER] = shutil.copytree(hub.folder, tmp_path / "later")
    weights = load_file(hub.folder / "model.safetensors")
    save_file({name: -one for name, one in weights.items()}, later / "model.safetensors")
    (later / "chat_template.jinja").write_text("{{ messages[0].content }} pushed")

    on_a_new_node = built.model_copy(update={"download_dir": str(tmp_path / "new")})
    assert "pushed" not in load_tokenizer(on_a_new_node).chat_template
    engine = start(NAME, revision=built.revision, max_model_len=64, enforce_eager=True)
    assert generate(engine, [{"prompt": [5, 6], "max_tokens": 9}]) == [
        small_model.greedy([5, 6], 9)
    ]
    assert built.speculative_config.revision == COMMIT
    assert read_model(pinned(given))[0].model_id != card.model_id


@pytest.mark.parametrize(("hf_token", "sent"), [(True, "Bearer made-up"), (False, None)])
def test_the_token_is_sent_unless_that_is_turned_off(hub, monkeypatch, hf_token, sent):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    served(hf_token=hf_token)
    assert hub.tokens == {sent}


def served(**settings):
    """The default temperature, and some tokens."""
    card, _ = read_model(config := pinned(Config(model=NAME, **settings)))
    engine = start(NAME, revision=config.revision, max_model_len=64, enforce_eager=True, **settings)
    return card.defaults.temperature, *generate(engine, [{"prompt": [5, 6], "max_tokens": 9}])


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_every_file_goes_to_the_download_dir(hub, small_model, tmp_path, model_impl):
    found = served(download_dir=str(tmp_path / "mine"), model_impl=model_impl)
    assert found == (0.25, small_model.greedy([5, 6], 9))
    kept = {file.name for file in tmp_path.glob(f"mine/*/snapshots/{COMMIT}/*")}
    assert kept == {file.name for file in hub.folder.iterdir()}
    assert not (tmp_path / "default cache").exists()


def test_an_outage_is_not_taken_for_a_missing_file(break_the_hub):
    config = Config(model=NAME)
    read_json(config, "config.json")
    break_the_hub()
    named = f"did not give its {GENERATION}: .*(503|429|refused).*set HF_HUB_OFFLINE=1"
    with pytest.raises(StartupError, match=named):
        read_json(config, GENERATION, required=False)


@pytest.mark.parametrize("filled_by", ["a start", "a start behind a mirror", "hf download"])
def test_a_cached_model_that_lacks_files_starts_in_an_outage(
    hub, break_the_hub, small_model, filled_by
):
    (hub.folder / GENERATION).unlink()
    hub.is_mirror = "mirror" in filled_by
    expected = 1, small_model.greedy([5, 6], 9)
    if filled_by == "hf download":
        snapshot_download(NAME)
    else:
        assert served() == expected
    break_the_hub()
    assert served() == expected


def test_offline_a_cache_with_no_notes_stands_for_the_repository(hub, tmp_path, monkeypatch):
    (hub.folder / GENERATION).unlink()
    expected = served()
    for notes in (*tmp_path.glob("*/*/.no_exist"), *tmp_path.glob("*/*/trees")):
        shutil.rmtree(notes)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert served() == expected


def test_offline_a_file_that_was_left_out_of_the_download_is_an_error(hub, monkeypatch):
    snapshot_download(NAME, ignore_patterns=GENERATION)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=f"did not give its {GENERATION}"):
        read_model(Config(model=NAME))


def test_a_slow_download_shows_its_progress(hub, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_PERIOD_S", 1e-9)
    caplog.set_level(logging.INFO, "rayloom")
    start(NAME)
    assert re.search(r"Downloading model\.safetensors \([\d.]+ GiB\): 100%", caplog.text)
