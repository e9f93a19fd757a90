"""Compiles for one card, without running them, all the kernels that an engine launches.

Prints as JSON what was compiled, and the flaws in its machine code. It is a program of its own
because Triton chooses between compiling and interpreting when it is imported.
"""

import json
import tempfile
from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.runtime.errors import OutOfResources

from engine.kernels.gpu import tuning
from harness.engine.meta_card import meta_card
from harness.models.adapters import save_zero_adapter
from harness.models.shapes import save_config
from tests.engine.gpu_path.machine_code import flaws
from tests.engine.gpu_path.traffic import run_every_kind, token_bytes

_run = JITFunction.run
_OPTIONS = "num_warps", "num_stages"


class Compiler:
    def __init__(self, shared_bytes, every_candidate):
        self._shared_bytes, self._every_candidate = shared_bytes, every_candidate
        # The constants and options of each kernel.
        self.kernels = {}
        # Those that are launched outside of tuning.
        self.used = set()
        # The flaws of each candidate, for each job that it fits.
        self.candidates = defaultdict(list)
        # A start would pass over these with a warning.
        self.errors = []
        self._launched = self.used

    def __call__(self, function, *args, **kwargs):
        try:
            kernel = _run(function, *args, warmup=True, **kwargs)
        except Exception as error:
            self.errors.append(f"{function.__name__}: {error}")
            raise
        if kernel.metadata.shared > self._shared_bytes:
            raise OutOfResources(kernel.metadata.shared, self._shared_bytes, "shared memory")
        named = dict(zip(function.arg_names, args, strict=False)) | kwargs
        self.kernels[kernel] = " ".join(
            f"{name}={value}" for name, value in named.items() if name.isupper() or name in _OPTIONS
        )
        self._launched.add(kernel)

    def fastest(self, job, candidates, trial):
        """With no times to go by, it is the first without flaws, or else the first that fits."""
        found = {}
        for candidate in candidates:
            self._launched = set()
            if launch := tuning.judged(candidate, trial):
                self._launched = set()
                launch()
                found[candidate] = [flaw for one in self._launched for flaw in flaws(one) or ()]
                self.candidates[repr(candidate)].append(found[candidate])
                if not found[candidate] and not self._every_candidate:
                    break
        self._launched = self.used
        return min(found, key=lambda candidate: bool(found[candidate]), default=None)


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
        with (
            patch("engine.execution.graphs._sizes", lambda largest, _: [1, 17, largest]),
            patch.object(tuning, "fastest", compiler.fastest),
        ):
            engine = card.start(folder, token_bytes(vocabulary), **settings)
        assert not engine.executor.fallbacks, engine.executor.fallbacks
        warm = len(compiler.kernels)
        run_every_kind(engine, adapter, max_tokens=6 if adapter else 3)
        late = [kernel.name for kernel in compiler.kernels][warm:]
        assert not late, f"{case} compiled these after the start: {late}"


def act_as_card(capability):
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    torch.cuda.get_device_capability = lambda *_: divmod(capability, 10)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int)
    parser.add_argument("shared_kib", type=int)
    parser.add_argument("cases", nargs="+", help=rehearse.__doc__)
    parser.add_argument("--every-candidate", action="store_true", help="tune as a card would")
    options = parser.parse_args()
    act_as_card(options.capability)
    compiler = Compiler(options.shared_kib * 1024, options.every_candidate)
    for case in options.cases:
        rehearse(case, compiler)
    assert not compiler.errors, compiler.errors
    used = [
        {"name": kernel.name, "settings": settings, "flaws": flaws(kernel)}
        for kernel, settings in compiler.kernels.items()
        if kernel in compiler.used
    ]
    compiled = sorted({kernel.name for kernel in compiler.kernels})
    print(json.dumps({"compiled": compiled, "used": used, "candidates": compiler.candidates}))


if __name__ == "__main__":
    main()
