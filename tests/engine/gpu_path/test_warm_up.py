"""Nothing compiles once an engine is ready, where a request or a watchdog would wait for it."""

from functools import cache

import pytest
import torch
from transformers import AutoConfig

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from harness.engine.driving import random_prompts, request
from harness.engine.meta_card import meta_card
from harness.models.adapters import save_zero_adapter
from harness.models.shapes import save_config
from tests.engine.gpu_path.traffic import run_every_kind, token_bytes

# Triton compiles anew for a number that is 1 or a multiple of 16, and products go by rows.
ROWS = 2, 16, 17, 33, 64, 65, 129, 257, 512, 1025, 4097
EAGER = {"enforce_eager": True}
MTP = {"speculative_config": {"method": "mtp", "adaptive": False}}
DRAFTS_AND_ADAPTERS = {"enable_lora": True}
DRAFTS_AND_ADAPTERS["speculative_config"] = {"adaptive": False, "prompt_lookup_min": 1}


@cache
def binder_of(kernel):
    """Triton's own way from a launch's arguments to what it looks up a compiled kernel by."""
    jit = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(jit.signature, jit.params, backend)


def run_every_size(engine):
    """As one prompt, and as a crowd that decodes."""
    for rows in ROWS:
        for length, n in ((rows, 1), (1, min(rows, 512))):
            engine.receive(request(random_prompts([length])[0], 2, n=n, temperature=1))
            while not engine.idle:
                engine.step()


@pytest.mark.parametrize(
    ("shape", "format", "settings"),
    [
        ("1b", "fp8", EAGER),
        ("1b", "awq", EAGER | {"tensor_parallel_size": 2}),
        ("1b", "fp8-block", {"tensor_parallel_size": 2, "rank": 1}),
        ("gpt-oss-20b", "mxfp4", EAGER | DRAFTS_AND_ADAPTERS),
        ("qwen3.5-35b", "fp8-block", EAGER | {"hf_overrides": {"num_experts": 16}} | MTP),
    ],
    ids=str,
)
def test_no_request_compiles_a_kernel(tmp_path, few_graphs, monkeypatch, shape, format, settings):
    compiled = set()

    def compile_kernel(kernel, *arguments, grid, **keywords):
        _, specialization, options = binder_of(kernel)(*arguments, **keywords)
        compiled.add((kernel.fn.__name__, repr(specialization), repr(options)))

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    folder = save_config(
        shape, tmp_path, format, **{"num_hidden_layers": 1} if shape == "1b" else {}
    )
    config = AutoConfig.from_pretrained(folder)
    adapter = save_zero_adapter(config, tmp_path / "adapter") if "enable_lora" in settings else None
    with meta_card(compile_kernel) as card:
        engine = card.start(folder, token_bytes(config.vocab_size), **settings)
        at_start = compiled.copy()
        run_every_kind(engine, adapter, max_tokens=6 if adapter else 3)
        run_every_size(engine)
    assert len(at_start) > 8
    assert sorted(compiled - at_start) == []
