"""What is refused of a model's weights before an engine, and so before Ray, starts."""

import logging
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from engine import progress
from engine.config import EngineConfig, StartupError
from engine.execution.startup import preflight
from engine.models.checkpoints.weights import Checkpoint
from harness.engine.driving import start
from tests import families
from tests.packing import edit_config


def check(model, **settings):
    config = EngineConfig(model=str(model), device="cpu", **settings)
    preflight.fetch_and_check_weights(config, None)


def shard(folder):
    return max(folder.glob("*.safetensors"))


def without_a_tensor(folder):
    tensors = load_file(shard(folder))
    tensors.popitem()
    save_file(tensors, shard(folder))


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family_passes_and_no_value_is_read(tiny_family, name, monkeypatch):
    model = tiny_family(name).name
    monkeypatch.delattr(Checkpoint, "read")
    check(model)
    check(model, quantization="int8")


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: shard(folder).unlink(),
        lambda folder: shard(folder).write_bytes(shard(folder).read_bytes()[:-9]),
        lambda folder: shard(folder).write_text("version https://git-lfs.github.com/spec/v1"),
        lambda folder: edit_config(folder, intermediate_size=8),
        without_a_tensor,
    ],
    ids=["no file", "cut short", "an LFS pointer", "another shape", "a missing tensor"],
)
def test_it_says_what_an_engine_would(tiny_llama, tmp_path, damage):
    damage(shutil.copytree(tiny_llama.name, tmp_path, dirs_exist_ok=True))
    with pytest.raises(StartupError) as by_the_engine:
        start(str(tmp_path))
    with pytest.raises(StartupError) as before_it:
        check(tmp_path)
    assert str(before_it.value) == str(by_the_engine.value)
    check(tmp_path, load_format="dummy")


def test_a_draft_model_is_checked_too(small_model, tmp_path):
    without_a_tensor(shutil.copytree(small_model.name, tmp_path, dirs_exist_ok=True))
    with pytest.raises(StartupError, match="lacks the tensor"):
        check(small_model.name, speculative_config={"model": str(tmp_path)})


def test_weights_that_cannot_fit_are_not_looked_for(tiny_llama, tmp_path):
    shutil.copy(f"{tiny_llama.name}/config.json", tmp_path)
    edit_config(tmp_path, intermediate_size=2**36)
    with pytest.raises(StartupError, match="too little memory: the weights take"):
        check(tmp_path)


def test_slow_loading_shows_its_progress_in_plain_lines(tiny_llama, monkeypatch, caplog, capfd):
    caplog.set_level(logging.INFO, "rayloom")
    start(tiny_llama.name)
    assert "%" not in caplog.text
    monkeypatch.setattr(progress, "_PERIOD_S", 1e-9)
    start(tiny_llama.name)
    lines = [line for line in caplog.messages if "%" in line]
    assert (len(lines) > 5, lines[-1]) == (True, "Loading the weights: 100%, 00:00 left.")
    assert "\r" not in capfd.readouterr().err


def test_on_gpus_the_weights_must_fit_the_engines_share_of_its_cards(tiny_llama, monkeypatch):
    def check_on_gpus(ranks):
        settings = {"dtype": "float32", "device": "cuda", "tensor_parallel_size": ranks}
        preflight.fetch_and_check_weights(EngineConfig(model=tiny_llama.name, **settings), None)

    card = SimpleNamespace(total_memory=tiny_llama.model.get_memory_footprint())
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)
    with pytest.raises(StartupError, match="tensor_parallel_size spreads them over more GPUs"):
        check_on_gpus(1)
    check_on_gpus(2)
