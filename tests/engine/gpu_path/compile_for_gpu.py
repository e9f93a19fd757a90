"""Compiles for one card, without running them, all the kernels that an engine launches.

Prints one line of JSON for each kernel that an engine ends up using. It is a program of its own
because Triton chooses between compiling and interpreting when it is imported.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.runtime.errors import OutOfResources

from harness.engine.meta_card import meta_card
from harness.models.adapters import save_zero_adapter
from harness.models.shapes import save_config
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


def rehearse(case, compiler):
    """A case is a shape and a dtype, and then perhaps a format, a cache's dtype, ranks and more.

    More is the highest rank of an adapter, and turns on speculation too.
    """
    name, dtype, format, cache_dtype, ranks, lora_rank = [*case.split(":"), "", "", "", ""][:6]
    with tempfile.TemporaryDirectory() as folder, meta_card(compiler) as card:
        save_config(
            name, folder, format, **{"num_hidden_layers": 1} if name in ("135m", "8b") else {}
        )
        vocabulary = AutoConfig.from_pretrained(folder).vocab_size
        settings = {"dtype": dtype, "kv_cache_dtype": cache_dtype or "auto"}
        settings["tensor_parallel_size"] = int(ranks or 1)
        adapter = None
        if lora_rank:
            settings |= {"enable_lora": True, "max_lora_rank": int(lora_rank)}
            settings["speculative_config"] = {"adaptive": False, "prompt_lookup_min": 1}
            adapter = save_zero_adapter(AutoConfig.from_pretrained(folder), Path(folder, "adapter"))
        with patch("engine.execution.graphs._sizes", lambda largest, _: [1, 17, largest]):
            engine = card.start(folder, token_bytes(vocabulary), **settings)
        assert not engine.executor.fallbacks, engine.executor.fallbacks
        warm = len(compiler.kernels)
        run_every_kind(engine, adapter, max_tokens=6 if adapter else 3)
        late = [kernel.name for kernel in compiler.kernels.values()][warm:]
        assert not late, f"{case} compiled these after the start: {late}"


if __name__ == "__main__":
    capability, shared_kib = map(int, sys.argv[1:3])
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    torch.cuda.get_device_capability = lambda: divmod(capability, 10)
    compiler = Compiler(shared_kib * 1024)
    for case in sys.argv[3:]:
        rehearse(case, compiler)
    for kernel in compiler.kernels.values():
        facts = {"name": kernel.name, "cubin": len(kernel.asm["cubin"])}
        print(json.dumps(facts | {"shared": kernel.metadata.shared}))
