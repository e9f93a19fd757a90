"""A start on an unfamiliar machine works, or says why not."""

import logging
import os
import threading
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from deployments.app import with_device_chosen
from deployments.config import Config
from engine.config import EngineConfig, StartupError
from engine.execution.startup.device import choose_device, choose_dtype
from engine.execution.startup.kernels import load_triton
from engine.execution.startup.observing import observe
from engine.kernels.gpu import tuning
from engine.kernels.gpu.attention import tuning as attention_tuning
from engine.kernels.gpu.attention.flash import PagedAttention
from engine.kernels.gpu.attention.tiles import Tile, TileChoice
from engine.kernels.reference.backend import TorchKernels
from engine.models.checkpoints.weights import ShapesOnly
from engine.sharding.ranks import NcclGroup
from engine.sharding.shard import Shard
from harness.engine.driving import start
from harness.engine.meta_card import GIB, meta_card
from harness.models.shapes import save_config
from tests.engine.gpu_path.traffic import run_every_kind, token_bytes

CUDA = torch.device("cuda")


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """The driver lists a card, and a CUDA build of torch refuses it."""

    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 535.54'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)


def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause(old_driver, caplog):
    cause = "(Tesla T4, driver 535.54): it is built for CUDA 13.0, and says: The NVIDIA driver"
    assert with_device_chosen(Config(model="m")).device == "cpu"
    assert cause in caplog.text
    with pytest.raises(StartupError) as refusal:
        choose_device(EngineConfig(model="m", device="cuda"))
    assert cause in str(refusal.value)


def test_so_is_a_driver_that_does_not_work(old_driver, tmp_path, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Driver/library mismatch'; exit 18\n")
    assert choose_device(EngineConfig(model="m")).type == "cpu"
    assert "nvidia-smi says: Driver/library mismatch" in caplog.text


def test_a_cpu_that_was_asked_for_gets_no_warning(old_driver, caplog, monkeypatch):
    assert choose_device(EngineConfig(model="m", device="cpu")).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(EngineConfig(model="m")).type == "cpu"
    assert not caplog.text


def test_a_missing_compiler_is_named(monkeypatch):
    class WithoutCompiler:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("triton.runtime.driver", WithoutCompiler())
    with pytest.raises(StartupError, match="needs a C compiler and Python's headers"):
        load_triton(CUDA, torch.float16)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [("llama", torch.float16), ("gemma3_text", torch.float32), ("glm4", torch.float32)],
)
def test_without_bfloat16_no_model_gets_a_dtype_that_it_overflows(
    model_type, expected, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert choose_dtype(EngineConfig(model="m"), CUDA, model_type) == expected
    assert choose_dtype(EngineConfig(model="m", dtype="float16"), CUDA, model_type) == torch.float16
    assert ("overflows in float16" in caplog.text) == (expected == torch.float32)


def _refuse(_):
    raise torch.distributed.DistBackendError("NCCL error\nLast error:\nDuplicate GPU detected")


@pytest.mark.parametrize(
    ("call", "fault", "cause"),
    [
        ("init_process_group", threading.Event.wait, "has not joined .* NCCL_P2P_DISABLE=1"),
        ("all_reduce", threading.Event.wait, "has not joined .* NCCL_DEBUG=INFO"),
        ("init_process_group", _refuse, "cannot join .* Last error: Duplicate GPU detected"),
    ],
    ids=["its start hangs", "its first sum hangs", "it refuses"],
)
def test_a_join_of_nccl_that_fails_ends_with_its_cause(
    tmp_path, monkeypatch, caplog, call, fault, cause
):
    test_is_over, ones = threading.Event(), torch.ones
    if fault is threading.Event.wait:
        monkeypatch.setattr("engine.sharding.ranks._NCCL_JOIN_S", 0.2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "ones", lambda size, device: ones(size))
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.distributed, call, lambda *_, **__: fault(test_is_over))
    caplog.set_level(logging.INFO, "rayloom")
    with pytest.raises(StartupError, match=f"NCCL {cause}"):
        NcclGroup(Shard(0, 1), tmp_path / "meeting")
    test_is_over.set()
    assert "through NCCL" in caplog.text


def kv_gib(engine):
    return engine.snapshot.kv_blocks * engine.executor.runner.cache_layout.block_bytes / GIB


def start_with_memory(folder, monkeypatch, free_at_first, free_once_loaded, **settings):
    """The engine's own tensors take 3 GiB. The rest of the difference is other processes'."""
    with meta_card() as card:
        card.free = free_at_first * GIB

        def load(*_):
            card.free, card.reserved = free_once_loaded * GIB, 3 * GIB
            return ShapesOnly()

        with monkeypatch.context() as patches:
            patches.setattr("engine.models.loading.open_weights", load)
            return card.start(save_config("1b", folder, num_hidden_layers=2), **settings)


def test_an_engine_is_not_charged_for_one_that_starts_beside_it(tmp_path, monkeypatch, few_graphs):
    alone, beside = (
        kv_gib(start_with_memory(tmp_path, monkeypatch, 80, free, gpu_memory_utilization=0.45))
        for free in (77, 41)
    )
    assert 31 < alone == beside < 36 - 3


def test_a_partly_used_card_keeps_a_margin(tmp_path, monkeypatch, few_graphs):
    assert 15 < kv_gib(start_with_memory(tmp_path, monkeypatch, 20, 17)) < 16.5


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.9),
        ({"engine_gpus": 0.5}, 0.45),
        ({"engine_gpus": 0.5, "gpu_memory_utilization": 0.4}, 0.4),
    ],
)
def test_engines_that_share_a_card_share_its_memory(settings, share):
    config = Config.parse({"model": "m"} | settings).with_key_from_environment()
    assert config.with_gpu_memory_shared().gpu_memory_utilization == share


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_the_engine_goes_on_after_a_failed_capture(tmp_path, monkeypatch, caplog, error):
    def fail(*_):
        raise error("CUDA said no")

    with meta_card() as card, monkeypatch.context() as patches:
        patches.setattr("engine.execution.graphs.capture", fail)
        engine = card.start(save_config("tiny", tmp_path), token_bytes(211))
        assert run_every_kind(engine) > 20
    assert engine.executor.fallbacks == ("graphs",)
    assert "CUDA graphs cannot be captured: CUDA said no" in caplog.text


def test_the_fastest_tiles_that_are_right_are_chosen_once(tiny_llama, tmp_path, monkeypatch):
    runner, launched, timed = start(tiny_llama.name, dtype="bfloat16").executor.runner, [], []
    too_large, failing, wrong, slow, fast = (Tile(16, 128, 4, stages) for stages in range(1, 6))

    def attend(self, queries, *_):
        launched.append(tile := self._row_tile)
        if tile == too_large:
            raise OutOfResources(98304, 65536, "shared memory")
        if tile == failing:
            raise RuntimeError("PassManager::run failed")
        reference = TorchKernels(queries.device, queries.dtype)
        attend = reference.paged_attention(self._layout, workload.attentions[0].cache)
        return attend(queries, *_) + (tile == wrong)

    def milliseconds(launch):
        launch()
        timed.append(launched[-1])
        return {wrong: 1.0, fast: 2.0}.get(launched[-1], 3.0)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(PagedAttention, "__call__", attend)
    monkeypatch.setattr(tuning, "time_launch", milliseconds)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    monkeypatch.setattr(attention_tuning, "FEW_ROWS_TILES", (too_large, failing, wrong, slow, fast))
    monkeypatch.setattr(attention_tuning, "MANY_ROWS_TILES", (slow, wrong))
    monkeypatch.setattr(attention_tuning, "_LONG_CONTEXT", 512)
    monkeypatch.setattr(attention_tuning, "BLOCK_TILES", (slow,))
    monkeypatch.setattr(attention_tuning, "_DECODE_BYTES", 1)
    workload = replace(observe(runner.model, runner.kernels, 16), dtype=torch.bfloat16)
    for card, rounds in (("one card", 1), ("one card", 1), ("another", 2)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda card=card: card)
        assert attention_tuning.choose_tiles(workload) == TileChoice(fast, slow, slow)
        assert timed == [slow, fast, slow, fast] * rounds
