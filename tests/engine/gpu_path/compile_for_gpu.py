"""Compiles for one card, without running them, all the kernels that an engine launches.

Prints one line of JSON for each kernel that an engine ends up using. It is a program of its own
because Triton chooses between compiling and interpreting when it is imported.
"""

import json
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.runtime.errors import OutOfResources

from engine.execution.startup.kernels import observe
from engine.kernels.gpu import tuning
from engine.kernels.twins import trials
from engine.kernels.twins.workload import Rotation
from tests.engine.gpu_path.meta_card import meta_card
from tests.engine.gpu_path.shapes import save_config
from tests.engine.gpu_path.traffic import run_every_kind, token_bytes

_run = JITFunction.run


class Compiler:
    def __init__(self, shared_bytes):
        self._shared_bytes = shared_bytes
        self.kernels = {}

    def __call__(self, function, *args, **kwargs):
        kernel = _run(function, *args, warmup=True, **kwargs)
        if kernel.metadata.shared > self._shared_bytes:
            raise OutOfResources(kernel.metadata.shared, self._shared_bytes, "shared memory")
        self.kernels[kernel.hash] = kernel


def first_that_fits(tiles, milliseconds):
    """In place of timing them all, which would take most of the time and tell nothing."""
    for tile in tiles:
        if (fitting := _fastest((tile,), milliseconds)) == tile:
            return fitting
    return tuning.SMALLEST_TILE


def like_gemma(engine):
    """Its class rotates heads of 256 by itself, and caps its scores."""
    runner = engine.executor.runner
    workload = observe(runner.model, runner.kernels, 16)
    triton = runner.kernels.paged_attention.__self__
    workload = replace(
        workload,
        num_heads=8,
        cache=replace(workload.cache, num_kv_heads=4, head_dim=256),
        rotations=(Rotation(None, None),),
        attention_specs=(replace(workload.attention_specs[0], softcap=50.0, window=4096),),
    )
    triton.tune(workload)
    for kernel in ("rotate_and_store", "paged_attention"):
        trials._TRIALS[kernel](triton, workload)


def rehearse(case, compiler):
    name, dtype, *variant = case.split(":")
    with tempfile.TemporaryDirectory() as folder, meta_card(compiler) as card:
        save_config(name, folder, num_hidden_layers=1)
        vocabulary = AutoConfig.from_pretrained(folder).vocab_size
        with patch("engine.execution.graphs._sizes", lambda largest, _: [1, 17, largest]):
            engine = card.start(folder, token_bytes(vocabulary), dtype=dtype)
        assert not engine.executor.fallbacks, engine.executor.fallbacks
        warm = len(compiler.kernels)
        run_every_kind(engine)
        assert len(compiler.kernels) == warm, "a step caused a compilation after the start"
        if variant:
            with torch.inference_mode():
                like_gemma(engine)


if __name__ == "__main__":
    capability, shared_kib = map(int, sys.argv[1:3])
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    _fastest, tuning._fastest = tuning._fastest, first_that_fits
    tuning.time_launch = lambda launch: launch() is None
    # Never a stored choice, so that each run compiles what it then reports.
    tuning.get_cache_manager = lambda _: SimpleNamespace(
        get_file=lambda _: None, put=lambda *_, **__: None
    )
    torch.cuda.get_device_name = str
    torch.cuda.get_device_capability = lambda: divmod(capability, 10)
    compiler = Compiler(shared_kib * 1024)
    for case in sys.argv[3:]:
        rehearse(case, compiler)
    for kernel in compiler.kernels.values():
        facts = {"name": kernel.name, "cubin": len(kernel.asm["cubin"])}
        print(json.dumps(facts | {"shared": kernel.metadata.shared}))
